"""Whether a prediction fits a mesh, from a run in which nothing large is computed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fuser_dist.alphafold.folding.calls import Call, filled, pack
from fuser_dist.alphafold.folding.commands import Command
from fuser_dist.alphafold.models import bytes_of_weights, install, stage_of
from fuser_dist.alphafold.models.inputs import placements_for
from fuser_dist.errors import DoesNotFit
from fuser_dist.explain.units import format_bytes, format_fields, format_mesh
from fuser_dist.problem import Machine, cluster, squarest
from fuser_dist.runtime.executables import machine_of
from fuser_dist.runtime.forecast import Forecast, blank
from fuser_dist.runtime.launch import init_mesh, team_of
from fuser_dist.runtime.launch.seats import memory_of
from fuser_dist.runtime.tracing import Options

_MOST_BYTES_OF_A_PAIR = 16_000
"""No model needs more. An input that would fit even so is not looked into."""
_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Verdict:
    tokens: int
    forecast: Forecast
    weights: int
    """Bytes."""
    machine: Machine

    def room(self, shape: tuple[int, ...]) -> int:
        """For tiles, on another mesh of such GPUs."""
        is_own = shape == self.machine.mesh.shape
        machine = self.machine if is_own else replace(self.machine, topology=cluster(shape))
        return machine.room - self.weights

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.forecast.fits(shape, self.room(shape))

    def on_host(self, shape: tuple[int, ...]) -> int:
        """The bytes of idle tiles for which a rank's GPU has no room."""
        return max(max(self.forecast.peaks(shape).values()) - self.room(shape), 0)

    def smallest(self) -> str:
        if shape := next(filter(self.fits, map(squarest, _RANKS)), None):
            return f"The smallest mesh that would do is {format_mesh(shape[1:])}."
        return f"No mesh of up to {_RANKS[-1]} such GPUs would do."

    def __str__(self) -> str:
        shape, memory = self.machine.mesh.shape, self.machine.memory
        needs, room = self.forecast.peaks(shape, with_idle=False), self.room(shape)
        stages = {
            stage: format_bytes(self.weights + max(needs[stage], min(peak, room)))
            for stage, peak in self.forecast.peaks(shape).items()
        }
        lines = [
            f"{self.tokens:,} tokens {'fit' if self.fits(shape) else 'do not fit'} the mesh "
            f"{format_mesh(shape[1:])} ({math.prod(shape)} of {format_bytes(memory)}, of which a "
            f"rank may fill {format_bytes(max(self.machine.room, 0))}). The predicted peak of a "
            "rank, in the leanest plans:",
            format_fields(stages, "  "),
        ]
        if self.fits(shape) and (moved := self.on_host(shape)):
            lines.append(f"At least {format_bytes(moved)} a rank must wait in the host's memory.")
        slow = (str(each) for each in self.forecast.breaks if "in Python" in each.what)
        return "\n".join([*lines, self.smallest(), *slow])


def explain(command: Command, shape: tuple[int, ...], memory: int) -> int:
    """Prints the verdict on the command's first input. Returns 0 if that fits."""
    cpu = torch.device("cpu")

    def step(model: nn.Module, arguments: Any, keywords: Any) -> Verdict:
        init_mesh(device=cpu)
        call, weights, features = pack(command, model.cpu(), arguments, keywords, cpu)
        machine = Machine(cluster(shape), memory=memory)
        return verdict_on(command, call, weights + features, cpu, machine)

    with gpu_code_on_the_cpu():
        print(verdict := command.on_first_input(step))
    return 0 if verdict.fits(shape) else 2


def refuse_if_too_large(
    command: Command, call: Call, tensors: Sequence[torch.Tensor], mesh: DeviceMesh
) -> None:
    team = team_of(mesh)
    if _MOST_BYTES_OF_A_PAIR * call.tokens**2 <= team.memory * mesh.size():
        return
    machine = machine_of(team)
    verdict, shape = verdict_on(command, call, tensors, team.device, machine), machine.mesh.shape
    if not verdict.fits(shape):
        raise DoesNotFit(str(verdict))
    features = sum(x.nbytes for x in tensors if x.is_cpu)
    needed = features + verdict.on_host(shape) * machine.topology.hosts.count(0)
    if needed > (memory := memory_of(torch.device("cpu"))):
        raise DoesNotFit(
            f"this host needs {format_bytes(needed)} for the features and its ranks' idle tiles, "
            f"and has {format_bytes(memory)}.\n{verdict}"
        )


def verdict_on(
    command: Command,
    call: Call,
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    machine: Machine,
) -> Verdict:
    slots, forecast = call.weights + call.features, Forecast()
    alone = DeviceMesh(device.type, [[[0]]], _init_backend=False)
    alone._dim_group_names = []  # Dynamo reads it.

    def stand_in(number: int) -> torch.Tensor:
        slot, tensor = slots[number], tensors[number].detach()
        if slot.dims:
            return blank(slot.shape, slot.dtype, alone, placements_for(slot.dims, alone.ndim))
        is_copied = tensor.is_inference() or number >= len(call.weights)
        return tensor.to(slot.device(device), copy=is_copied)

    model, arguments, keywords = call.opened(filled(slots, stand_in))
    options = Options(in_parts=True, mesh=alone, in_bfloat16=command.in_bfloat16, forecast=forecast)
    report = install(model, options, gather=False)
    for name in report.blocks + report.parts:
        model.get_submodule(name).register_forward_pre_hook(partial(forecast.begin, stage_of(name)))
    with call.modes.entered(device):
        getattr(model, command.method)(*arguments, **keywords)
    return Verdict(call.tokens, forecast, bytes_of_weights(model), machine)


@contextmanager
def gpu_code_on_the_cpu() -> Iterator[None]:
    """The models switch autocast off by the name cuda, and Lightning would ask for a GPU."""
    make_autocast = torch.autocast.__init__

    @wraps(make_autocast)
    def autocast(self: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        make_autocast(self, "cpu", *arguments, **keywords)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch.autocast, "__init__", autocast))
        if find_spec("pytorch_lightning"):
            from pytorch_lightning import Trainer

            make_trainer: Any = Trainer.__init__

            def trainer(self: Any, **keywords: Any) -> None:
                make_trainer(self, **keywords | {"accelerator": "cpu"})

            patches.enter_context(mock.patch.object(Trainer, "__init__", trainer))
        yield
