"""A training run as one safetensors file. Weights are replicated, so it knows no mesh."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from fuser_dist.cli.files import drafts, reading
from fuser_dist.cli.ranks import is_first, shared_errors
from fuser_dist.errors import FuserError

VERSION = "1"
_VERSION_KEY = "fuser_dist_checkpoint"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Settings:
    """What a resumed run must share with the first, to continue its curve."""

    tokens: int = 32
    channels: int = 32
    blocks: int = 1
    batch: int = 2
    learning_rate: float = 3e-3
    seed: int = 0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Settings
    tensors: dict[str, torch.Tensor]

    def restore(self, model: nn.Module, optimizer: torch.optim.AdamW) -> list[float]:
        """Returns the loss of each step so far."""
        steps = self.tensors["losses"].numel() if "losses" in self.tensors else 0
        shapes: dict[str, tuple[int, ...]] = {"losses": (steps,)}
        for name, parameter in model.named_parameters():
            shapes[f"step.{name}"] = ()
            shapes |= {f"{key}.{name}": parameter.shape for key in ("model", *_MOMENTS[1:])}
        for key, shape in shapes.items():
            if key not in self.tensors:
                raise FuserError(f"{self.path} does not fit the model: it lacks {key}")
            if self.tensors[key].shape != shape:
                raise FuserError(
                    f"{self.path} does not fit the model: {key} has the shape "
                    f"{list(self.tensors[key].shape)}, not {list(shape)}"
                )
        names = [name for name, _ in model.named_parameters()]
        model.load_state_dict({name: self.tensors[f"model.{name}"] for name in names})
        state = {
            index: {key: self.tensors[f"{key}.{name}"].clone() for key in _MOMENTS}
            for index, name in enumerate(names)
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return self.tensors["losses"].tolist()


def is_checkpoint(path: Path) -> bool:
    return _VERSION_KEY in reading.read_metadata(path)


def load(path: Path) -> Checkpoint:
    metadata = reading.read_metadata(path)
    if _VERSION_KEY not in metadata:
        raise FuserError(
            f"{path} is not a checkpoint of fuser-dist train, and is not overwritten: "
            "name another, or remove it"
        )
    if (version := metadata[_VERSION_KEY]) != VERSION:
        raise FuserError(f"{path} has format {version}, but this release reads {VERSION}")
    return Checkpoint(
        path, _settings(path, metadata.get("settings", "")), reading.read_tensors(path)
    )


def _settings(path: Path, text: str) -> Settings:
    try:
        settings = Settings(**json.loads(text))
        sizes = settings.tokens, settings.channels, settings.blocks, settings.batch
        are_whole = all(isinstance(number, int) for number in (*sizes, settings.seed))
        if are_whole and min(sizes) > 0 and 0 < settings.learning_rate < math.inf:
            return settings
    except (TypeError, ValueError):
        pass
    raise FuserError(f"{path} has damaged settings: {text[:200]!r}")


def save(
    path: Path,
    settings: Settings,
    model: nn.Module,
    optimizer: torch.optim.AdamW,
    losses: list[float],
) -> None:
    """All ranks call this. A run that is killed meanwhile leaves the last checkpoint whole."""
    tensors = {"losses": torch.tensor(losses, dtype=torch.float64)}
    for name, parameter in model.named_parameters():
        tensors[f"model.{name}"] = parameter.detach()
        tensors |= {f"{key}.{name}": optimizer.state[parameter][key] for key in _MOMENTS}
    metadata = {_VERSION_KEY: VERSION, "settings": json.dumps(dataclasses.asdict(settings))}
    with shared_errors():
        if is_first():
            with drafts.replacing(path) as draft:
                safetensors.torch.save_file(tensors, draft, metadata)
