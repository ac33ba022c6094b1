"""Finds one triangle update in a state dict or checkpoint of Boltz, OpenFold3, Protenix or ours."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from fuser_dist.alphafold import TriangleMultiplication
from fuser_dist.cli.chains import UPDATE_DIRECTIONS
from fuser_dist.cli.files import checkpoint, reading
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
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""What torch.compile, activation checkpointing and FSDP put into the keys, at any depth."""
_CONTAINERS = {"", "module", "model", "state_dict", "model_state_dict", "weights", "params", "ema"}
"""A layer whose path has only these was saved on its own."""
_DIRECTION = re.compile(r"tri_?mul[a-z]*_(in|out)(?![a-z])|(in)coming|(out)going")


@dataclass(frozen=True)
class Layer:
    name: str
    module: TriangleMultiplication
    is_assumed: bool
    """Whether it is outgoing only by default: it was saved on its own, and nobody said."""


def read_layer(path: Path, name: str | None, direction: str | None) -> Layer:
    """The one layer whose path contains `name` and whose own name does not deny `direction`."""
    tensors = {_plain(key): tensor for key, tensor in reading.read_tensors(path).items()}
    is_ours = checkpoint.is_checkpoint(path)
    if is_ours:  # The optimizer's moments have the names of the weights too.
        tensors = {key: tensor for key, tensor in tensors.items() if key.startswith("model.")}
    prefixes = (match[1] for match in map(_LAYER.fullmatch, tensors) if match)
    directions = {prefix: _direction(prefix, is_ours) for prefix in prefixes}
    prefix = _choose(path, directions, name, direction)
    direction = direction or directions[prefix]
    if direction is None and not _CONTAINERS.issuperset(prefix.split(".")):
        raise FuserError(
            f"the name of {prefix[:-1]} in {path} does not say whether it is outgoing or "
            "incoming: give --direction"
        )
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
        return reading.dense(own[key], f"{prefix}{key} in {path}")

    channels, hidden = (take(f"{naming[n][0]}.weight").numel() for n in ("norm_in", "norm_out"))
    module = TriangleMultiplication(channels, hidden, direction or "outgoing").double()
    for key, parameter in module.state_dict().items():
        submodule, kind = key.split(".")
        parts = naming[submodule]
        for part, target in zip(parts, parameter.chunk(len(parts)), strict=True):
            target.copy_(take(f"{part}.{kind}", target.shape))
            del own[f"{part}.{kind}"]
    if unused := [key for key in own if key.partition(".")[0] in sum(naming.values(), ())]:
        raise FuserError(f"{path} has {prefix}{unused[0]}, for which the update has no place")
    return Layer(prefix.rstrip("."), module, is_assumed=direction is None)


def _choose(
    path: Path, directions: Mapping[str, str | None], name: str | None, direction: str | None
) -> str:
    layers = list(directions)
    if not layers:
        raise FuserError(
            f"{path} holds no triangle update: no key ends in p_in.weight or linear_a_p.weight"
        )
    example = layers[0].rstrip(".") or "at the top level"
    if name is not None:
        # As typed in Python or in a path: layers[0].tri_mul_in, layers/0/tri_mul_in.
        wanted = _WRAPPER.sub("", "".join(f"{part}." for part in re.findall(r"[^][./\s]+", name)))
        layers = [wanted] if wanted in layers else [p for p in layers if f".{wanted}" in f".{p}"]
        if not layers:
            raise FuserError(f"{path} has no triangle update at {name}; its first is {example}")
    if direction is not None:
        first = layers[0]
        layers = [prefix for prefix in layers if directions[prefix] in (direction, None)]
        if not layers:
            raise FuserError(f"{first[:-1]} in {path} is {directions[first]}, not {direction}")
    if len(layers) > 1:
        raise FuserError(
            f"{path} holds {len(layers)} triangle updates that fit, from {layers[0][:-1]} "
            f"to {layers[-1][:-1]}; choose one with --layer"
        )
    return layers[0]


def _plain(key: str) -> str:
    """cuEquivariance spells p_in.weight as p_in_weight."""
    return re.sub(r"_(weight|bias)$", r".\1", _WRAPPER.sub("", key))


def _direction(prefix: str, is_ours: bool) -> str | None:
    if is_ours and (update := re.fullmatch(r"model\.updates\.(\d+)\.", prefix)):
        return UPDATE_DIRECTIONS[int(update[1]) % len(UPDATE_DIRECTIONS)]
    if not (found := _DIRECTION.findall(prefix.lower())):
        return None
    return "incoming" if "in" in found[-1] else "outgoing"
