"""Our layers, put together from the parts of a model's."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from fuser_dist.alphafold.attention import AttentionPairBias, TriangleAttention
from fuser_dist.alphafold.transition import Transition
from fuser_dist.alphafold.triangle import TriangleMultiplication

Layer = TypeVar("Layer", bound=nn.Module)


def assembled(kind: type[Layer], **parts: Any) -> Layer:
    """A layer whose attributes are `parts`, in place of those that it would make."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name, part in parts.items():
        setattr(layer, name, part)
    return layer


class Norm(nn.Module):
    """A layer norm with another's parameters. Some of the models' own cannot be traced."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.source: Any = source

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (
            w if w is None else w.to(wide) for w in (self.source.weight, self.source.bias)
        )
        return nn.functional.layer_norm(x.to(wide), x.shape[-1:], weight, bias, self.source.eps).to(
            x.dtype
        )


class SideBySide(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def openfold_product(layer: Any, direction: str) -> TriangleMultiplication:
    """Of OpenFold3 or Protenix."""

    def both(kind: str) -> nn.Module:
        fused: nn.Module | None = getattr(layer, f"linear_ab_{kind}", None)
        return fused or SideBySide(getattr(layer, f"linear_{side}_{kind}") for side in "ab")

    return assembled(
        TriangleMultiplication,
        direction=direction,
        norm_in=Norm(layer.layer_norm_in),
        p_in=both("p"),
        g_in=both("g"),
        norm_out=Norm(layer.layer_norm_out),
        p_out=layer.linear_z,
        g_out=layer.linear_g,
    )


def triangle_attention(
    layer: Any, bias: nn.Module, node: str, reversed_bias: bool = False
) -> TriangleAttention:
    names = [f"linear_{letter}" for letter in "qkvgo"]
    return assembled(
        TriangleAttention,
        heads=layer.no_heads,
        node=node,
        reversed_bias=reversed_bias,
        penalty=layer.inf,
        layer_norm=Norm(layer.layer_norm),
        linear=bias,
        mha=nn.ModuleDict({name: getattr(layer.mha, name) for name in names}),
    )


def single_attention(
    layer: Any, prefix: str, norm: nn.Module, bias: nn.Module, heads: int, penalty: float
) -> AttentionPairBias:
    projections = {f"proj_{letter}": getattr(layer, f"{prefix}_{letter}") for letter in "qkvgo"}
    pairs = nn.Sequential(Norm(norm), bias)
    return assembled(AttentionPairBias, heads=heads, penalty=penalty, proj_z=pairs, **projections)


def transition(norm: nn.Module, gate: nn.Module, value: nn.Module, out: nn.Module) -> Transition:
    return assembled(Transition, norm=Norm(norm), fc1=gate, fc2=value, fc3=out)
