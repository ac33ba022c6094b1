"""`FusionExecutorCache`: compiles a fusion for each signature of its inputs, and runs it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from fuser_dist.codegen.targets import settings
from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.explain import Explanation
from fuser_dist.frontend.trace import modes
from fuser_dist.ir.builder import rounded
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.enums import CommunicatorBackend, ParallelType
from fuser_dist.nvfuser.fusion import Fusion, evaluate, in_order
from fuser_dist.nvfuser.mesh import DeviceMesh
from fuser_dist.nvfuser.replay import Replayed, replay
from fuser_dist.nvfuser.tensor_view import TensorView, Val
from fuser_dist.runtime.executable import Executable, random_key
from fuser_dist.runtime.executables import MOST_COMPILATIONS, executable_for
from fuser_dist.runtime.launch import lone_team, team_among
from fuser_dist.runtime.signature import TensorSignature, common_device, common_mesh, signature_of
from fuser_dist.sharding.placements import to_placements
from host_ir import Likeness

Device = torch.device | str | int | None

EMPTY = "the fusion is empty: give it an output with add_output"


@dataclass(frozen=True)
class Sharding:
    """Of an output, in nvFuser's terms."""

    mesh: DeviceMesh
    dims: Sequence[int]
    """For each axis of the mesh, the dimension that it divides, or -1."""

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        axis = parallel_type.value
        return self.dims[axis] if -len(self.dims) <= axis < 0 else -1


class Compiled(NamedTuple):
    replayed: Replayed
    executable: Executable
    mesh: DeviceMesh | None
    settings: Hashable
    likeness: Likeness | None
    """Of its inputs, if all are tensors that it takes as they are."""

    def takes(self, inputs: Sequence[Any]) -> bool:
        """A quick yes, where a call is like the one that it was compiled for."""
        is_alike = self.likeness is not None and self.likeness.matches(inputs)
        return is_alike and self.settings == (modes(), settings())


class _Key(NamedTuple):
    device: torch.device
    mesh: Any
    """Torch's, of the DTensors among the inputs."""
    settings: Hashable
    tensors: tuple[TensorSignature, ...]
    numbers: str
    """As text, in which the two zeros differ and a NaN equals another."""


class FusionExecutorCache:
    """Annotations are read when it first runs on inputs of some shape."""

    def __init__(
        self,
        fusion: Fusion,
        fusion_id: int = 0,
        auto_schedule: bool = True,
        *,
        backend: CommunicatorBackend | None = None,
    ) -> None:
        """`fusion_id` only names nvFuser's kernels."""
        if not fusion.results:
            raise NotImplementedError(EMPTY)
        if not auto_schedule:
            raise Unsupported("kernels cannot be scheduled by hand: leave auto_schedule on")
        self._fusion, self._backend = fusion, backend or fusion.backend
        self._scalars = fusion.run_time_scalars()
        needed = set(in_order([*fusion.results, *fusion.run_time_sizes()], set(self._scalars)))
        self._compiled_for = [x for x in fusion.given if x.is_scalar() and x in needed]
        self._compiled: OrderedDict[_Key, Compiled] = OrderedDict()
        self._latest: Compiled | None = None

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. The options tune nvFuser, and change no result."""
        items, latest = list(inputs), self._latest
        if latest and device is None and latest.takes(items):
            return self._run(latest, items, items.copy(), [])
        given = self.bind(items)
        compiled = self._latest = self.compiled(given, device)
        place = compiled.executable.team.device
        originals = [given[view] for view in self._fusion.shapes]
        scalars = self._scalar_tensors({**given, **compiled.replayed.sizes}, place)
        return self._run(compiled, originals, [_on(place, x) for x in originals], scalars)

    def _run(
        self,
        compiled: Compiled,
        originals: Sequence[torch.Tensor],
        tensors: list[torch.Tensor],
        scalars: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        replayed, executable = compiled.replayed, compiled.executable
        traced, team = replayed.traced, executable.team
        known = [*tensors, *scalars, *traced.capture.constants]
        arguments = list(map(known.__getitem__, traced.used))
        if len(team.ranks) > 1:
            executable.agree(arguments)
        if traced.capture.random:
            arguments.append(random_key(team.device))
        results, count = executable(arguments), traced.problem.returned
        for index, contents in zip(traced.capture.mutated, results[count:], strict=True):
            tensors[index] = originals[index].detach().copy_(contents)
        found = [*tensors, *results[:count]]
        outputs = zip(self._fusion.returned, replayed.outputs, strict=True)
        return [as_returned(view, output.among(found)) for view, output in outputs]

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        return Explanation(self.compiled(self.bind(inputs), None).executable.compilation)

    def is_compiled(self, inputs: Iterable[Any], device: Device = None) -> bool:
        return self._key(self.bind(inputs), device) in self._compiled

    def get_output_shardings(self) -> list[Sharding]:
        """Of the latest run. A fusion with no mesh has none."""
        if self._latest is None:
            raise FuserError("the outputs have shardings only once the fusion has run")
        replayed, executable, mesh, *_ = self._latest
        if mesh is None:
            return []
        shardings = [*replayed.shardings, *executable.blueprint.outputs]
        found = []
        for output in replayed.outputs:
            placements = to_placements(shardings[output.result.place], mesh.grid)
            dims = [getattr(placement, "dim", -1) for placement in placements]
            if order := output.dims:
                dims = [order.index(dim) if dim >= 0 else dim for dim in dims]
            found.append(Sharding(mesh, dims))
        return found

    def bind(self, inputs: Iterable[Any]) -> dict[Val, Any]:
        """Each input's tensor or number. A list, as for a vector, stands for its items."""
        items = [item for x in inputs for item in (x if isinstance(x, list | tuple) else [x])]
        declared = self._fusion.given
        if len(items) != len(declared):
            raise FuserError(f"the fusion takes {len(declared)} inputs, not {len(items)}")
        return dict(zip(declared, map(_checked, range(len(items)), declared, items), strict=True))

    def compiled(self, given: dict[Val, Any], device: Device) -> Compiled:
        key = self._key(given, device)
        self._compiled[key] = compiled = self._compiled.pop(key, None) or self._compile(key, given)
        if len(self._compiled) > MOST_COMPILATIONS:
            self._compiled.popitem(last=False)
        return compiled

    def _key(self, given: dict[Val, Any], device: Device) -> _Key:
        tensors = [given[view] for view in self._fusion.shapes]
        if device is None and tensors:
            place = common_device(tensors)
        else:
            usual = "cuda" if torch.cuda.is_available() else "cpu"
            place = torch.empty(0, device=usual if device is None else device).device
        numbers = [given[x] for x in self._compiled_for]
        signatures = tuple(map(signature_of, tensors))
        return _Key(place, common_mesh(tensors), (modes(), settings()), signatures, repr(numbers))

    def _scalar_tensors(self, given: dict[Val, Any], device: torch.device) -> list[torch.Tensor]:
        if not self._scalars:
            return []
        numbers = evaluate([x.needs[0] for x in self._scalars], given)
        return [x.filled(number, device) for x, number in zip(self._scalars, numbers, strict=True)]

    def _compile(self, key: _Key, given: dict[Val, Any]) -> Compiled:
        fusion, device, tiled = self._fusion, key.device, key.mesh
        known = {x: given[x] if x in self._compiled_for else None for x in fusion.given}
        known |= dict(zip(fusion.shapes, key.tensors, strict=True))
        signatures = list(known.values())
        views = [x for x in fusion.vals() if isinstance(x, TensorView)]
        meshes = {view.mesh for view in views if view.mesh}
        meshes |= {DeviceMesh(tiled.mesh)} if tiled else set()
        if len(meshes) > 1:
            raise Unsupported(f"a fusion runs on one mesh, not on {' and '.join(map(str, meshes))}")
        team = lone_team(device)
        if (mesh := next(iter(meshes), None)) and mesh.position >= 0:
            wishes = self._backend is CommunicatorBackend.cuda or any(x.memory_type for x in views)
            team = team_among(mesh.ranks, mesh.grid.shape, device, wishes and device.type == "cuda")
        replayed = replay(fusion, signatures, team.communicator.mesh, device, bool(tiled))
        traced = replayed.traced
        dtensors = [index for index, x in enumerate(key.tensors) if x.place == tiled]
        is_tiled = [index in dtensors for index in traced.used] + [False] * traced.capture.random
        executable = executable_for(traced.problem, team, tiled, is_tiled)
        are_plain = given and all(_is_plain(*each, team.device) for each in given.items())
        likeness = Likeness(list(given.values())) if are_plain and not self._scalars else None
        return Compiled(replayed, executable, mesh, key.settings, likeness)


def as_returned(view: TensorView, tensor: torch.Tensor) -> torch.Tensor:
    return float4.packed(tensor, view.order) if view.type == float4.CODE else tensor


def _checked(index: int, declared: Val, given: Any) -> Any:
    if isinstance(declared, TensorView):
        if not isinstance(given, torch.Tensor):
            raise FuserError(f"input {index} must be a tensor, not {type(given).__name__}")
        return float4.unpacked(given, declared.order) if declared.type == float4.CODE else given
    if isinstance(given, np.bool_):
        given = bool(given)
    if not isinstance(given, Number):
        raise FuserError(f"input {index} must be a number, not {type(given).__name__}")
    number: Any = given
    loses_imaginary = number.imag != 0 and not declared.type.is_complex
    loses_fraction = not is_inexact(declared.type) and number.real % 1 != 0
    if loses_imaginary or loses_fraction:
        raise FuserError(f"input {index} is declared as {declared.dtype()}, which {given} is not")
    return rounded(number, declared.type)


def _is_plain(declared: Val, given: Any, device: torch.device) -> bool:
    if type(given) is not torch.Tensor or declared.type == float4.CODE:
        return False
    return given.device == device and not given.requires_grad


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """No result of a fusion has a gradient, not even a view."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if isinstance(tensor, DTensor) else tensor.to(device)
