"""Finds one triangle update in a state dict or checkpoint of Boltz, OpenFold3 or Protenix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from fuser_dist.alphafold import TriangleMultiplication
from fuser_dist.cli.files import read_tensors
from fuser_dist.errors import FuserError

_OPENFOLD = {
    "norm_in": ("layer_norm_in",),
    "p_in": ("linear_a_p", "linear_b_p"),
    "g_in": ("linear_a_g", "linear_b_g"),
    "norm_out": ("layer_norm_out",),
    "p_out": ("linear_z",),
    "g_out": ("linear_g",),
}
# For each of our submodules, the ones of theirs that it stacks: Boltz, then OpenFold3 and
# Protenix, then OpenFold3 with fused projections.
_NAMINGS: tuple[Mapping[str, tuple[str, ...]], ...] = (
    {name: (name,) for name in _OPENFOLD},
    _OPENFOLD,
    {**_OPENFOLD, "p_in": ("linear_ab_p",), "g_in": ("linear_ab_g",)},
)
_LAYER = re.compile(r"(.*\.|)([pg]_in|linear_(?:a|b|ab)_[pg])\.weight")
_DIRECTIONS = {"tri_mul_out": "outgoing", "tri_mul_in": "incoming"}


@dataclass(frozen=True)
class Layer:
    name: str
    module: TriangleMultiplication


def read_layer(path: Path, name: str | None, direction: str | None) -> Layer:
    """The one layer whose path contains `name` and whose own name does not deny `direction`."""
    # cuEquivariance spells p_in.weight as p_in_weight.
    tensors = {re.sub(r"_(weight|bias)$", r".\1", k): t for k, t in read_tensors(path).items()}
    prefix = _choose(path, tensors, name, direction)
    own = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
    present = {key.rpartition(".")[0] for key in own}
    naming = max(_NAMINGS, key=lambda naming: len(present & set(sum(naming.values(), ()))))

    def take(key: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        if key not in own:
            raise FuserError(f"{path} lacks {prefix}{key}")
        if not own[key].is_floating_point():
            raise FuserError(f"{prefix}{key} in {path} is {own[key].dtype}, not floating point")
        if shape is not None and own[key].shape != shape:
            raise FuserError(
                f"{prefix}{key} in {path} has the shape {list(own[key].shape)}, "
                f"but the layer's norms call for {list(shape)}"
            )
        return own[key]

    channels, hidden = (take(f"{naming[n][0]}.weight").numel() for n in ("norm_in", "norm_out"))
    direction = direction or _direction(prefix) or "outgoing"
    module = TriangleMultiplication(channels, hidden, direction).double()
    for key, parameter in module.state_dict().items():
        submodule, kind = key.split(".")
        parts = naming[submodule]
        for part, target in zip(parts, parameter.chunk(len(parts)), strict=True):
            target.copy_(take(f"{part}.{kind}", target.shape))
            del own[f"{part}.{kind}"]
    if unused := [key for key in own if key.partition(".")[0] in sum(naming.values(), ())]:
        raise FuserError(f"{path} has {prefix}{unused[0]}, for which the update has no place")
    return Layer(prefix.rstrip("."), module)


def _choose(
    path: Path, tensors: Mapping[str, torch.Tensor], name: str | None, direction: str | None
) -> str:
    layers = list(dict.fromkeys(match[1] for match in map(_LAYER.fullmatch, tensors) if match))
    if not layers:
        raise FuserError(
            f"{path} holds no triangle update: no key ends in p_in.weight or linear_a_p.weight"
        )
    example = layers[0].rstrip(".") or "at the top level"
    if name is not None:
        wanted = name.strip(".") + "."
        layers = [wanted] if wanted in layers else [p for p in layers if f".{wanted}" in f".{p}"]
        if not layers:
            raise FuserError(f"{path} has no triangle update at {name}; its first is {example}")
    if direction is not None:
        first = layers[0]
        layers = [prefix for prefix in layers if _direction(prefix) in (direction, None)]
        if not layers:
            raise FuserError(f"{first[:-1]} in {path} is {_direction(first)}, not {direction}")
    if len(layers) > 1:
        raise FuserError(
            f"{path} holds {len(layers)} triangle updates that fit, from {layers[0][:-1]} "
            f"to {layers[-1][:-1]}; choose one with --layer"
        )
    return layers[0]


def _direction(prefix: str) -> str | None:
    return _DIRECTIONS.get(prefix.rstrip(".").rpartition(".")[2])
