"""The triangle update as a function, with cuEquivariance's signature."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import fuser_dist
from fuser_dist.alphafold.triangle import PRODUCTS

Weight = torch.Tensor | None


def triangle_multiplicative_update(
    x: torch.Tensor,
    direction: str = "outgoing",
    mask: torch.Tensor | None = None,
    norm_in_weight: Weight = None,
    norm_in_bias: Weight = None,
    p_in_weight: Weight = None,
    p_in_bias: Weight = None,
    g_in_weight: Weight = None,
    g_in_bias: Weight = None,
    norm_out_weight: Weight = None,
    norm_out_bias: Weight = None,
    p_out_weight: Weight = None,
    p_out_bias: Weight = None,
    g_out_weight: Weight = None,
    g_out_bias: Weight = None,
    eps: float = 1e-5,
    precision: object = None,
) -> torch.Tensor:
    """The compiled update of `x`, a tensor or DTensor of [..., N, N, C].

    `p_in_weight` and `g_in_weight` are [2H, C], `p_out_weight` [C, H] and `g_out_weight` [C, C].
    `precision` is None, which follows torch's autocast and TF32 settings, "bfloat16", or "IEEE".
    """
    if direction not in PRODUCTS:
        raise ValueError(f"direction must be 'outgoing' or 'incoming', not {direction!r}")
    if x.ndim < 3 or x.shape[-2] != x.shape[-3]:
        raise ValueError(f"x must be [..., N, N, C], not {list(x.shape)}")
    layers = {
        "norm_in": (norm_in_weight, norm_in_bias),
        "p_in": (p_in_weight, p_in_bias),
        "g_in": (g_in_weight, g_in_bias),
        "norm_out": (norm_out_weight, norm_out_bias),
        "p_out": (p_out_weight, p_out_bias),
        "g_out": (g_out_weight, g_out_bias),
    }
    for name, (weight, _) in layers.items():
        if weight is None and not name.startswith("norm"):
            raise ValueError(f"{name}_weight is missing")
    asked = str(getattr(precision, "name", precision)).lower()
    if asked not in ("none", "default", "bfloat16", "ieee"):
        raise ValueError(f"precision must be None, 'bfloat16' or 'IEEE', not {precision!r}")
    if asked == "ieee" and torch.get_float32_matmul_precision() != "highest":
        raise ValueError("precision IEEE needs torch.set_float32_matmul_precision('highest')")
    dtype = torch.bfloat16 if asked == "bfloat16" else None
    update: torch.Tensor = _update(x, mask, layers, direction, eps, dtype)
    return update


@fuser_dist.compile
def _update(
    z: torch.Tensor,
    mask: torch.Tensor | None,
    layers: dict[str, tuple[torch.Tensor, Weight]],
    direction: str,
    eps: float,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    def layer(name: str, x: torch.Tensor) -> torch.Tensor:
        is_norm = name.startswith("norm")
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (
            w if w is None else w.to(dtype or w.dtype).to(wide if is_norm else x.dtype)
            for w in layers[name]
        )
        if is_norm:
            return F.layer_norm(x.to(wide), x.shape[-1:], weight, bias, eps).to(x.dtype)
        assert weight is not None
        return F.linear(x, weight, bias)

    x = layer("norm_in", z.to(dtype or z.dtype))
    edges = layer("p_in", x) * layer("g_in", x).sigmoid()
    if mask is not None:
        edges = edges * mask.unsqueeze(-1).to(edges.dtype)
    product = torch.einsum(PRODUCTS[direction], *edges.chunk(2, dim=-1))
    return layer("p_out", layer("norm_out", product)) * layer("g_out", x).sigmoid()
