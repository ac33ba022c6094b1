"""One call of a model, as the first rank sends it to the others."""

from __future__ import annotations

import io
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fuser_dist import environment
from fuser_dist.alphafold.folding.commands import Command
from fuser_dist.alphafold.models import inputs
from fuser_dist.errors import FuserError


@dataclass(frozen=True)
class Modes:
    """What a command has set, and a prediction depends on."""

    generators: tuple[Any, ...]
    autocast: torch.dtype | None
    products: tuple[str, bool]
    is_deterministic: bool
    variables: dict[str, str]

    @staticmethod
    def now(device: torch.device) -> Modes:
        on_gpu = torch.cuda.get_rng_state().numpy() if device.type == "cuda" else None
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), on_gpu
        is_mixed = torch.is_autocast_enabled(device.type)
        return Modes(
            generators,
            torch.get_autocast_dtype(device.type) if is_mixed else None,
            (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
            torch.are_deterministic_algorithms_enabled(),
            environment.cublas_settings(),
        )

    @contextmanager
    def entered(self, device: torch.device) -> Iterator[None]:
        """DTensors do not work in inference mode, so this is `no_grad` in its place."""
        python, numpy, on_cpu, on_gpu = self.generators
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(on_cpu))
        if on_gpu is not None:
            torch.cuda.set_rng_state(torch.from_numpy(on_gpu))
        torch.set_float32_matmul_precision(self.products[0])
        torch.backends.cudnn.allow_tf32 = self.products[1]
        torch.use_deterministic_algorithms(self.is_deterministic)
        # With that, torch would also fill every buffer before our kernels write it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        environment.set_defaults(self.variables)
        with torch.no_grad(), torch.autocast(device.type, self.autocast, bool(self.autocast)):
            yield


@dataclass(frozen=True)
class Slot:
    """A tensor of a call, whose elements travel apart from it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    dims: inputs.Dims | None
    """Along which it is tiled."""
    is_parameter: bool
    stays_on_host: bool
    """Whether the model holds it there, as it does a generator's state."""

    def device(self, of_rank: torch.device) -> torch.device:
        return torch.device("cpu") if self.stays_on_host else of_rank


@dataclass(frozen=True)
class Call:
    """The model and its arguments are pickled, with a number in place of each tensor."""

    pickled: bytes
    weights: tuple[Slot, ...]
    features: tuple[Slot, ...]
    modes: Modes
    tokens: int

    def opened(self, tensors: Sequence[torch.Tensor]) -> tuple[nn.Module, Any, Any]:
        """A model of its own, with its arguments and keywords. `tensors` are for all the slots."""
        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.tensors = tensors
        model, (arguments, keywords) = unpickler.load(), unpickler.load()
        return model, arguments, keywords


def pack(
    command: Command, model: nn.Module, arguments: Any, keywords: Any, device: torch.device
) -> tuple[Call, list[torch.Tensor], list[torch.Tensor]]:
    """Also gives the call's weights and its features, which are whole."""
    weights = [*model.parameters(), *model.buffers()]
    if weights[0].device.type != device.type:
        where = weights[0].device.type
        raise FuserError(f"the command runs its model on {where}: give fold --device {where} too")
    given = (*arguments, *keywords.values())
    features = next(x for x in given if isinstance(x, dict))
    for name in command.unread_features:
        features.pop(name, None)
    is_known = inputs.are_features(features, command.family)
    quadratic = inputs.quadratic_features(features, command.family) if is_known else []
    tiled = {id(each.tensor): each.dims for each in quadratic}
    pickler = _Pickler(file := io.BytesIO(), weights)
    pickler.dump(model)
    on_host = {id(x) for x in pickler.tensors if x.is_cpu}
    pickler.dump((arguments, keywords))
    slots = tuple(
        Slot(
            tuple(x.shape), x.dtype, tiled.get(id(x)), isinstance(x, nn.Parameter), id(x) in on_host
        )
        for x in pickler.tensors
    )
    count, tokens = len(weights), features[command.family.tokens].shape[-1] if is_known else 0
    call = Call(file.getvalue(), slots[:count], slots[count:], Modes.now(device), tokens)
    return call, weights, pickler.tensors[count:]


def filled(slots: Sequence[Slot], make: Callable[[int], torch.Tensor]) -> list[torch.Tensor]:
    """`make` gives the tensor for a slot's number."""
    made = map(make, range(len(slots)))
    return [
        nn.Parameter(x, requires_grad=False) if slot.is_parameter else x
        for x, slot in zip(made, slots, strict=True)
    ]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, weights: Sequence[torch.Tensor]) -> None:
        super().__init__(file)
        self.tensors = list(weights)
        self._numbers = {id(x): number for number, x in enumerate(weights)}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]

    def reducer_override(self, value: Any) -> Any:
        """Each rank has its own GPU in place of the first rank's."""
        if isinstance(value, torch.device) and value.type == "cuda":
            return _own_gpu, ()
        return NotImplemented


def _own_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]
