"""One signature of a compiled function, ready to be called."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.codegen import GeneratedKernel
from fuser_dist.dump import dump
from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.fitting import fit
from fuser_dist.launch import Team, lone_team, team_of
from fuser_dist.lower.kernels import Backend
from fuser_dist.problem import Machine
from fuser_dist.runtime.executable import Executable, digest_of, random_key
from fuser_dist.runtime.signature import common_device, common_mesh
from fuser_dist.runtime.tracing import Invocation, Options, plain_placements, pose
from fuser_dist.sharding.placements import from_placements


def machine_of(team: Team) -> Machine:
    communicator = team.communicator
    deterministic = torch.are_deterministic_algorithms_enabled()
    target = replace(team.target, deterministic=deterministic)
    backend = Backend(target, GeneratedKernel if team.device.type == "cuda" else None)
    return Machine(team.topology, backend, communicator.transport, team.memory)


class Bound:
    """Holds none of the call's tensors, so that like modules can share it."""

    def __init__(self, invocation: Invocation, options: Options) -> None:
        tensors = invocation.tensors
        # A tensor that the function merely could have seen must not decide where it runs.
        mesh = common_mesh(invocation.given.tensors)
        device = torch.device(mesh.device_type) if mesh else common_device(tensors)
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"tensors on {device} cannot be compiled for: use cpu or cuda")
        capture = invocation.trace(device)
        graph, known = capture.graph, [*tensors, *capture.constants]
        needed = set(graph.cone(graph.outputs).inputs)
        read = [x for x, value in zip(known, graph.inputs, strict=False) if value in needed]
        mesh = common_mesh([*invocation.given.tensors, *read])
        team = team_of(mesh, options.transport == "symmetric") if mesh else lone_team(device)

        placements = {id(x): plain_placements(x) for x in known if isinstance(x, DTensor)}
        grid = team.communicator.mesh
        shardings = {
            id(x): from_placements(tuple(x.shape), placements[id(x)], grid)
            for x in known
            if id(x) in placements
        }
        self._traced = pose(capture, tensors, shardings, grid, options)
        problem, used = self._traced.problem, [known[index] for index in self._traced.used]
        for value, x in zip(problem.graph.inputs, used, strict=False):
            if x.device != team.device and (x.ndim or x.device.type != "cpu"):
                raise FuserError(
                    f"{value.name} is on {x.device}, but the call runs on {team.device}"
                )
        self._converted = [
            index
            for index, x in enumerate(used)
            if x.device != team.device
            or (isinstance(x, DTensor) and x.placements != placements[id(x)])
        ]
        compilation = fit(problem, machine_of(team))
        dump(compilation, team.ranks[team.communicator.rank])
        tiled = [isinstance(x, DTensor) for x in used] + [False] * capture.random
        self.executable = Executable(compilation, team, mesh, tiled)

    def __call__(self, invocation: Invocation, is_first: bool) -> Any:
        traced, executable, team = self._traced, self.executable, self.executable.team
        known = [*invocation.tensors, *traced.capture.constants]
        given = [known[index] for index in traced.used]
        if len(team.ranks) > 1 and team.agree(
            executable.digest, lambda: executable.description, is_first
        ):
            self._compare_weights(invocation, given)
        inputs = given.copy()
        for index in self._converted:
            inputs[index] = _converted(inputs[index], team.device)
        if traced.capture.random:
            inputs.append(random_key(team.device))
        problem = traced.problem
        for index in problem.mutated:
            _refuse_overlap(given, index, problem.graph.inputs[index].name)
        outputs = executable(inputs)
        for index, contents in zip(problem.mutated, outputs[problem.returned :], strict=True):
            target = given[index]
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and not (target.is_leaf and target.requires_grad)
            ):
                target.copy_(contents)
        return traced.capture.unflatten(outputs[: problem.returned])

    def _compare_weights(self, invocation: Invocation, given: Sequence[torch.Tensor]) -> None:
        data = {id(x) for x in invocation.given.tensors if not isinstance(x, torch.nn.Parameter)}
        sums = "\n".join(
            f"the checksum {_checksum(x):08x} of {value.name}, which must be the same on all ranks "
            "(seed them alike, or load one checkpoint)"
            for value, x in zip(self._traced.problem.graph.inputs, given, strict=False)
            if id(x) not in data and not isinstance(x, DTensor)
        )
        self.executable.team.agree(digest_of(sums), lambda: sums)


def _converted(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return tensor.redistribute(placements=plain_placements(tensor))
    return tensor.to(device)


def _checksum(tensor: torch.Tensor) -> int:
    plain = tensor.detach().resolve_conj().resolve_neg().cpu()
    return zlib.crc32(plain.flatten().contiguous().view(torch.uint8).numpy().data)


def _refuse_overlap(tensors: Sequence[torch.Tensor], index: int, name: str) -> None:
    """A graph's inputs are values of their own: a write to one would not show in another."""
    spans = [_addresses(x.to_local() if isinstance(x, DTensor) else x) for x in tensors]
    own = spans.pop(index)
    if any(max(own.start, other.start) < min(own.stop, other.stop) for other in spans):
        raise Unsupported(
            f"{name} is updated in place, and shares memory with another argument: pass a clone"
        )


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)
