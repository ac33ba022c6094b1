"""A compilation on one rank: local tensors in and out, and its node in autograd's graph."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fuser_dist.cache import remembered
from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.frontend import dynamo
from fuser_dist.ir.printer import format_node
from fuser_dist.pipeline import Compilation
from fuser_dist.problem import Machine, Problem
from fuser_dist.runtime import prediction, tile_memory
from fuser_dist.runtime.blueprint import backward_of, blueprint_of
from fuser_dist.runtime.chained import chains_among, linked
from fuser_dist.runtime.copies import Copies, take_first
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.launch import Team
from fuser_dist.sharding.local_shards import dtensors_among
from fuser_dist.sharding.placements import to_placements
from fuser_dist.sharding.sharding import Sharding
from host_ir import Evaluator


@dataclass
class _Tiled:
    """How a tile is handed to the user."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    whole: torch.Tensor
    spec: Any = None
    """Kept from the first result, since `from_local` takes longer than a small kernel."""

    def wrap(self, tile: torch.Tensor) -> DTensor:
        if self.spec is None:
            layout: Any = {"shape": self.whole.shape, "stride": self.whole.stride()}
            self.spec = DTensor.from_local(tile, self.mesh, self.placements, **layout)._spec
        return DTensor(tile, self.spec, requires_grad=False)  # type: ignore[call-arg, arg-type]

    def unwrap(self, gradient: torch.Tensor) -> torch.Tensor:
        """A gradient may arrive with any placements."""
        if not isinstance(gradient, DTensor):
            gradient = DTensor.from_local(gradient, self.mesh)
        if gradient.placements != self.placements:
            gradient = gradient.redistribute(placements=self.placements)
        return gradient.to_local()


class _Backward(NamedTuple):
    evaluator: Evaluator
    kept: Sequence[int]
    """Which of the joint graph's gradients it returns."""
    copies: Copies | None


class Executable:
    def __init__(
        self,
        problem: Problem,
        machine: Machine,
        team: Team,
        mesh: DeviceMesh | None,
        tiled: Sequence[bool],
    ) -> None:
        """`tiled` says which inputs are DTensors. With a `mesh`, all results are."""
        self.problem, self.machine, self.team = problem, machine, team
        blueprint = remembered((problem, machine), lambda: blueprint_of(self.compilation))
        self.blueprint, self.peak_memory = blueprint, blueprint.peak_memory

        def wrapper(sharding: Sharding, is_tiled: bool) -> _Tiled | None:
            if mesh is None or not is_tiled:
                return None
            whole = torch.empty(sharding.shape, device="meta")
            return _Tiled(mesh, to_placements(sharding, machine.mesh), whole)

        returned = blueprint.outputs[: problem.returned]
        outputs = [bool(sharding.axes) or not problem.tiling for sharding in returned]
        if problem.has_local_shards:
            dtensors = dtensors_among(problem.graph, tiled)
            outputs = [x in dtensors for x in problem.graph.outputs[: problem.returned]]
        outputs += [tiled[index] for index in problem.mutated]
        self._inputs = list(map(wrapper, problem.shardings, tiled))
        self._outputs = list(map(wrapper, blueprint.outputs, outputs))
        self._tiled = [index for index, is_tiled in enumerate(tiled) if is_tiled]
        self._chains = chains_among(problem.graph, blueprint.differentiable)
        self._forward = Evaluator(blueprint.forward, team.communicator, team.device)
        self._backwards: dict[tuple[tuple[bool, ...], bool], _Backward] = {}
        self._is_permuted = any(list(order) != sorted(order) for order in problem.orders)
        self._shapes = self._forward.shapes
        self._copies = self._copies_of_inputs() if len(team.ranks) > 1 else None
        self._copies_of_data: dict[tuple[int, ...], Copies] = {}
        """By the places of the weights, which they leave out."""
        wrappers = self._outputs + [self._inputs[index] for index in blueprint.gradients]
        self._spread = {
            place: axes
            for place, axes in enumerate(blueprint.spread)
            if axes and self._copies and self._is_shared(wrappers[place])
        }
        self._is_local = not (self._tiled or self._copies or any(self._outputs))
        """Whether its tiles are the tensors themselves, and no other rank has a copy."""

    @property
    def compilation(self) -> Compilation:
        """Once there is a blueprint, only `explain` and an unusual backward call need it."""
        return _compilation_of(self)

    @cached_property
    def description(self) -> str:
        """All on which ranks must agree, the likeliest differences first."""
        problem, machine = self.problem, self.machine
        inputs = enumerate(zip(problem.graph.inputs, problem.shardings, strict=True))
        return "\n".join(
            [
                *(
                    f"{x!r}: {x.type} as {sharding}{', trained' * (index in problem.trained)}"
                    for index, (x, sharding) in inputs
                ),
                f"strategy={problem.strategy}, memory_limit={problem.memory_limit}",
                f"the mesh {machine.mesh.shape} over {machine.transport}",
                *map(format_node, problem.graph.nodes),
                f"the results {problem.graph.outputs}",
                f"{machine.backend.target}, scratch={self.blueprint.scratch}",
            ]
        )

    @cached_property
    def digest(self) -> int:
        return digest_of(self.description)

    def agree(self, given: Sequence[torch.Tensor | float]) -> None:
        """Raises on every rank unless all are here, with the same floats and tiles that fit."""
        floats = misfits = ""
        inputs = self.problem.graph.inputs
        for value, x, shape in zip(inputs, given, self._shapes, strict=False):
            if isinstance(x, float):
                floats += f"{value.name} = {x!r}\n"
            elif (own := (x._local_tensor if isinstance(x, DTensor) else x).shape) != shape:
                misfits += (
                    f"a tile of {value.name} of shape {list(own)}, where its share of "
                    f"{list(value.shape)} is {list(shape)}: split it as torch.chunk does\n"
                )
        self.team.agree(
            self.digest ^ digest_of(misfits) if misfits else self.digest,
            lambda: f"{misfits or 'tiles that fit'}\n{floats}{self.description}",
            details=digest_of(floats) if floats else 0,
        )
        if misfits:
            raise FuserError(f"every rank has {misfits.strip()}")

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.blueprint.backward:
            results: Sequence[torch.Tensor] = _Step.apply(self, *tensors)
            return linked(results, self._chains) if self._chains else results
        # `no_grad` would take a tenth of a small call.
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            return self._forward(tensors) if self._is_local else self.forward(tensors)[0]
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def forward(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[tuple[torch.Tensor, ...], list[torch.Tensor]]:
        """The outputs, and what backward needs."""
        tiles = list(tensors)
        for index in self._tiled:
            tiles[index] = tiles[index].to_local()  # type: ignore[attr-defined]
        tiles = self._forward.conform(tiles)
        if self._copies:
            self._copies_to_check(self._copies, tensors).check(tiles, tensors)
        results = self._forward.run(tiles.copy())
        if self._spread:
            self._unify(results, range(len(self._outputs)))
        outputs = tuple(map(_wrap, self._outputs, results))
        return outputs, list(map((tiles + results).__getitem__, self.blueprint.saved))

    def backward(
        self, saved: list[torch.Tensor], cotangents: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """Each input's gradient. Empties `saved`, so that each can be freed at its last use."""
        present = tuple(cotangents[index] is not None for index in self.blueprint.differentiable)
        digest = self.digest ^ hash(present) % (1 << 62) if self._copies else 0
        self.team.agree(
            digest, lambda: f"a backward call with gradients for {present}\n{self.description}"
        )
        key = present, self._is_permuted and all(x is None or x.is_contiguous() for x in cotangents)
        if key not in self._backwards:
            self._backwards[key] = self._prepare_backward(*key, digest)
        evaluator, kept, copies = self._backwards[key]
        for index in self.blueprint.differentiable:
            if (cotangent := cotangents[index]) is not None:
                tiled = self._outputs[index]
                saved.append(tiled.unwrap(cotangent) if tiled else cotangent)
        tile_memory.make_ready(saved)
        saved[:] = evaluator.conform(saved)
        if copies:
            copies.check(saved, saved)
        tiles = evaluator.run(saved)
        if self._spread:
            self._unify(tiles, [len(self._outputs) + place for place in kept])
        gradients: list[torch.Tensor | None] = [None] * len(self._inputs)
        for place, tile in zip(kept, tiles, strict=True):
            index = self.blueprint.gradients[place]
            gradients[index] = _wrap(self._inputs[index], tile)
        if self.blueprint.passed:
            known = [*cotangents, *gradients]
            for index, place in self.blueprint.passed:
                gradients[index] = known[place]
        return gradients

    def _is_shared(self, tiled: _Tiled | None) -> bool:
        """Whether the ranks' copies of an argument or a result are meant to be the same."""
        return tiled is not None or not self.problem.has_local_shards

    def _copies_to_check(self, of_all: Copies, tensors: Sequence[torch.Tensor]) -> Copies:
        under_way = prediction.current.get()
        if under_way is None or not under_way.has_compared(tensors):
            return of_all
        weights = tuple(index for index, x in enumerate(tensors) if type(x) is nn.Parameter)
        if weights not in self._copies_of_data:
            self._copies_of_data[weights] = self._copies_of_inputs(but=weights)
        return self._copies_of_data[weights]

    def _copies_of_inputs(self, but: tuple[int, ...] = ()) -> Copies:
        problem = self.problem
        graph = problem.graph
        read = set(graph.cone(graph.outputs + graph.assertions).inputs)
        read.difference_update(graph.inputs[index] for index in but)
        inputs = zip(graph.inputs, problem.shardings, self._inputs, strict=True)
        shardings = [own if x in read and self._is_shared(how) else None for x, own, how in inputs]
        program = self.digest ^ digest_of(repr(but)) if but else self.digest
        return Copies(self.team, program, [x.name for x in graph.inputs], shardings)

    def _prepare_backward(
        self, present: tuple[bool, ...], are_contiguous: bool, digest: int
    ) -> _Backward:
        backward = self.blueprint.backward
        if backward is None or not all(present) or are_contiguous:
            backward = backward_of(self.compilation, present, are_contiguous)
        evaluator = Evaluator(backward.program, self.team.communicator, self.team.device)
        if not self._copies:
            return _Backward(evaluator, backward.kept, None)
        outputs = list(itertools.compress(self.blueprint.differentiable, present))
        saved = len(self.blueprint.saved)
        names = [""] * saved + [f"the gradient of result {index}" for index in outputs]
        shardings: list[Sharding | None] = [None] * saved
        for index in outputs:
            is_shared = self._is_shared(self._outputs[index])
            shardings.append(self.blueprint.outputs[index] if is_shared else None)
        return _Backward(evaluator, backward.kept, Copies(self.team, digest, names, shardings))

    def _unify(self, tiles: list[torch.Tensor], places: Sequence[int]) -> None:
        for index, place in enumerate(places):
            if place in self._spread:
                tiles[index] = tiles[index].contiguous()
                take_first(tiles[index], self._spread[place], self.team)


@lru_cache(8)
def _compilation_of(executable: Executable) -> Compilation:
    """Few are kept, since all its stages take as much memory as the trace and the program."""
    return fit(executable.problem, executable.machine)


def random_key(device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that a CUDA graph draws a new one in each replay."""
    return torch.empty((), dtype=torch.int64, device=device).random_()


def digest_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def _wrap(tiled: _Tiled | None, tile: torch.Tensor) -> torch.Tensor:
    return tiled.wrap(tile) if tiled else tile


def _dense(cotangent: torch.Tensor | None) -> torch.Tensor | None:
    if cotangent is None or torch._C._has_storage(cotangent):
        return cotangent
    if cotangent.layout is torch.strided:
        raise Unsupported(
            "a compiled function's backward takes one gradient at a time: call it without "
            "is_grads_batched or vectorize"
        )
    return cotangent.to_dense()


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executable: Executable, *tensors: torch.Tensor) -> Any:
        outputs, saved = executable.forward(tensors)
        differentiable = executable.blueprint.differentiable
        ctx.executable = executable
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in differentiable))
        return outputs

    @staticmethod
    @dynamo.untraced
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise Unsupported(
                "a compiled function cannot be differentiated twice: call backward without "
                "create_graph=True, or leave this part of the model uncompiled"
            )
        saved = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        # A compiled function may call backward, and Dynamo must not trace us then.
        callback = dynamo.set_callback(None)
        try:
            return None, *ctx.executable.backward(saved, list(map(_dense, cotangents)))
        finally:
            dynamo.set_callback(callback)
