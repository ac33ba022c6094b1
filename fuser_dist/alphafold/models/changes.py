"""Refuses a block that was changed in a way that its twin would not follow."""

from __future__ import annotations

from torch import nn

from fuser_dist.alphafold.models.twins import Norm
from fuser_dist.errors import Unsupported

_STOCK = (
    "Dropout",
    "LayerNorm",
    "ModuleList",
    "Rearrange",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
)


class Changes:
    def __init__(self, block: nn.Module, twin: nn.Module) -> None:
        self._block = block
        self._children = [(name, x, dict(x._modules)) for name, x in block.named_modules()]
        called = set(twin.modules()) - {x.source for x in twin.modules() if isinstance(x, Norm)}
        self._bypassed = [
            (name, x) for name, x in block.named_modules() if name and x not in called
        ]

    def refuse(self) -> None:
        for name, module, children in self._children:
            if module._modules != children:
                raise self._error(f"a layer of {name or 'it'} was replaced after parallelize")
        for name, layer in self._bypassed:
            hooks = layer._forward_hooks, layer._forward_pre_hooks
            if any((*hooks, layer._backward_hooks, layer._backward_pre_hooks)):
                raise self._error(f"{name} has a hook")
            if not self._is_stock(layer):
                raise self._error(f"{name} is not the model's own layer")

    def _is_stock(self, layer: nn.Module) -> bool:
        package, own = (type(x).__module__.partition(".")[0] for x in (layer, self._block))
        is_known = package in ("torch", "einops") and type(layer).__name__ in _STOCK
        # A block within a block has been patched too.
        forward = type(vars(layer).get("forward")).__module__
        is_replaced = "forward" in vars(layer) and not forward.startswith("fuser_dist.")
        return (package == own or is_known) and not is_replaced

    def _error(self, change: str) -> Unsupported:
        return Unsupported(
            f"{type(self._block).__name__} is changed: {change}. A patched block would ignore that."
        )
