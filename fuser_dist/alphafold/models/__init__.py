"""Patches the pair blocks and stacks of Boltz-2, OpenFold3 and Protenix."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fuser_dist.alphafold.models import boltz, openfold3, protenix
from fuser_dist.alphafold.models.patch import Patch, Placer
from fuser_dist.errors import Unsupported
from fuser_dist.runtime.tracing import Options

_PACKAGES = {"boltz": boltz, "openfold3": openfold3, "protenix": protenix}
_ON_PAIRS = ("Triangle", "OuterProduct", "PairWeighted", "PairAveraging", "PairBias", "Pairwise")


@dataclass(frozen=True)
class Report:
    """Modules, by their names in the model. `str()` gives a summary."""

    stacks: tuple[str, ...]
    blocks: tuple[str, ...]
    whole: tuple[str, ...]
    """The layers outside those that read or write a whole pair tensor."""

    def __str__(self) -> str:
        def within(stack: str) -> list[str]:
            return [name for name in self.blocks if _is_within(name, stack)]

        lone = [name for name in self.blocks if not any(name in within(s) for s in self.stacks)]
        parts = sorted({name.partition(".")[0] for name in self.whole})
        return "\n".join(
            [
                *(
                    f"tiled: {name or 'the model'}, {len(within(name))} blocks"
                    for name in self.stacks
                ),
                *(f"tiled: {name or 'the model'}, one block" for name in lone),
                *(f"whole: the pair layers of {name} that are in no block" for name in parts),
                "whole: the weights, s, and z between the stacks",
            ]
        )


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh | None,
    *,
    strategy: str = "auto",
    memory_limit: int | None = None,
) -> Report:
    """Patches, in place, every pair block and stack in `model`. Without a `mesh` they are only
    compiled. Raises `Unsupported`, and changes nothing, if it meets one that it does not know."""
    placer = Placer(mesh, Options(strategy, memory_limit))
    modules = dict(model.named_modules())
    patches = {name: kind(x, placer) for name, x in modules.items() if (kind := _patch_for(x))}
    if not patches:
        raise Unsupported(
            f"{type(model).__name__} has no pair block of Boltz, OpenFold3 or Protenix"
        )
    for patch in patches.values():
        patch.install()
    blocks = [name for name, patch in patches.items() if not patch.is_stack]
    blocks = [a for a in blocks if not any(a != b and _is_within(a, b) for b in blocks)]
    whole = (
        name
        for name, module in modules.items()
        if any(word in type(module).__name__ for word in _ON_PAIRS)
        and not any(_is_within(name, block) for block in blocks)
    )
    stacks = (name for name, patch in patches.items() if patch.is_stack)
    return Report(tuple(stacks), tuple(blocks), tuple(whole))


def _patch_for(module: nn.Module) -> type[Patch] | None:
    for kind in type(module).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _PACKAGES and kind.__name__ in _PACKAGES[package].PATCHES:
            known, found = _PACKAGES[package].VERSION, importlib.metadata.version(package)
            if found != known:
                raise Unsupported(f"{package} {found} is installed, and only {known} is known")
            replaced = vars(module).get("forward")
            if kind is not type(module) or not isinstance(replaced, Patch | None):
                raise Unsupported(
                    f"{type(module).__name__} changes {kind.__name__} in unknown ways"
                )
            patch: type[Patch] = _PACKAGES[package].PATCHES[kind.__name__]
            return patch
    return None


def _is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")
