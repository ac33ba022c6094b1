"""A training run as one safetensors file. Weights are replicated, so it knows no mesh."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from fuser_dist.cli.files import replacing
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
        names = [name for name, _ in model.named_parameters()]
        try:
            model.load_state_dict({name: self.tensors[f"model.{name}"] for name in names})
            state = {
                index: {key: self.tensors[f"{key}.{name}"].clone() for key in _MOMENTS}
                for index, name in enumerate(names)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            return self.tensors["losses"].tolist()
        except (KeyError, RuntimeError) as error:
            raise FuserError(f"{self.path} does not fit the model: {error!r}") from error


def load(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if (version := metadata[_VERSION_KEY]) != VERSION:
            raise FuserError(f"{path} has format {version}, but this release reads {VERSION}")
        settings = Settings(**json.loads(metadata["settings"]))
        return Checkpoint(path, settings, safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FuserError(f"{path} is damaged, unreadable, or not a checkpoint") from error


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
            with replacing(path) as draft:
                safetensors.torch.save_file(tensors, draft, metadata)
