"""The compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

from fuser_dist.cut.bucket import bucket_gradients
from fuser_dist.cut.saving import Cut, cut
from fuser_dist.cut.unused import without_cotangents
from fuser_dist.ir.graph import Graph
from fuser_dist.ir.verify import verify
from fuser_dist.lower import views
from fuser_dist.lower.program import lower
from fuser_dist.problem import Machine, Problem
from fuser_dist.segment.activations import fold_activations
from fuser_dist.segment.addends import fold_addends
from fuser_dist.segment.chunks import stream_rows, with_constants_apart
from fuser_dist.segment.copies import with_copies
from fuser_dist.segment.floats import split_floats
from fuser_dist.segment.one_pass import in_one_pass
from fuser_dist.segment.segmenter import segment
from fuser_dist.segment.sinking import sink_operands
from fuser_dist.sharding.constrain import constrain_placed, pins
from fuser_dist.sharding.layout import Layout
from fuser_dist.sharding.placements import expressible
from fuser_dist.sharding.plan import Planned, plan
from fuser_dist.sharding.propagate import Shardings
from fuser_dist.sharding.sharding import Sharding
from fuser_dist.sharding.stream import stream_contractions
from fuser_dist.transforms.attention import recognize_attention
from fuser_dist.transforms.biases import add_biases_unrounded
from fuser_dist.transforms.channels_last import convolve_channels_last, normalize_by_channel
from fuser_dist.transforms.crowding import spread_crowded_sums
from fuser_dist.transforms.differentiate import Joint, differentiate
from fuser_dist.transforms.half_attention import attend_in_float16
from fuser_dist.transforms.lopsided_attention import spread_lopsided_attention
from fuser_dist.transforms.online_attention import attend_online
from fuser_dist.transforms.passing import pass_gradients_on
from fuser_dist.transforms.quick_math import mark_quick_math
from fuser_dist.transforms.rolled_windows import look_up_rolled_windows
from fuser_dist.transforms.rolls import roll_first
from fuser_dist.transforms.simplify import simplify
from fuser_dist.transforms.skewing import look_up_skewed_rows
from fuser_dist.transforms.sparse_sums import compact_sparse_sums
from fuser_dist.transforms.tiling import tile_long_values
from host_ir import Program, View, usage
from host_ir import verify as verify_program


@dataclass(frozen=True, eq=False)
class Sharded:
    """The stages that do not depend on how much memory there is."""

    problem: Problem
    machine: Machine
    joint: Joint
    layout: Layout

    @property
    def outputs(self) -> Sequence[Sharding]:
        return self.layout.outputs[: len(self.problem.graph.outputs)]

    @property
    def memory_limit(self) -> int:
        """The default never looks at free memory, so that a plan is the same on every run."""
        problem = self.problem
        if problem.memory_limit is not None:
            return problem.memory_limit
        return self.machine.room - problem.argument_bytes - problem.held - problem.idle


def shard(problem: Problem, machine: Machine, stores_logits: bool = False) -> Sharded:
    """For `stores_logits`, see `transforms.wide_heads`."""
    # A whole model's weights are never tiled.
    is_sharded = machine.mesh.size > 1 and not problem.tiling
    graph = problem.graph
    # Backward would have to read the rolled rows too.
    if machine.mesh.size == 1 and not problem.trained:
        graph = roll_first(graph)
    graph = _checked(recognize_attention(simplify(graph, is_sharded)))
    target = machine.backend.target
    graph = convolve_channels_last(graph, target.convolves_in_tf32)
    if target.allows_tf32:
        graph = _checked(attend_in_float16(graph, problem.trained))
    by_cudnn = target.prefers_cudnn and machine.mesh.size == 1
    blocks = target.ordered_blocks
    graph = _checked(attend_online(graph, problem.trained, blocks, by_cudnn, stores_logits))
    if problem.tiling:
        axes = len(machine.mesh.shape)
        graph = tile_long_values(graph, problem.long_dims, problem.returned, problem.tiling, axes)
    joint = differentiate(_checked(constrain_placed(graph, machine.mesh)), problem.trained)
    if problem.is_plain:
        joint = pass_gradients_on(joint, problem.graph)
    graph = joint.graph
    if machine.mesh.size == 1:
        graph = spread_lopsided_attention(graph, target.multiprocessors)
    # Ranks would send each other these scatters' own tables.
    if machine.mesh.size == 1 and not target.deterministic:
        graph = compact_sparse_sums(spread_crowded_sums(graph))
    graph = simplify(graph, is_sharded)
    if machine.mesh.size == 1:
        graph = look_up_skewed_rows(look_up_rolled_windows(graph))
    graph = _checked(mark_quick_math(add_biases_unrounded(normalize_by_channel(graph))))
    results = graph.outputs[: len(problem.graph.outputs)]

    shardings = Shardings(graph, pins(graph, machine.mesh), problem.second_operand_wins)
    for value, sharding in zip(graph.inputs, problem.shardings, strict=False):
        shardings.fix(value, sharding, "given")
    shardings.propagate(results + graph.assertions)
    outputs = [shardings.of[value].with_partial(()).outside_loops() for value in results]
    if problem.returns_dtensors:
        outputs = [expressible(sharding, machine.mesh) for sharding in outputs]
    outputs[problem.returned :] = [problem.shardings[index] for index in problem.mutated]

    # Forward is settled first, so that training lays the outputs out as inference does.
    cotangents = graph.inputs[len(problem.shardings) :]
    for value, index in zip(cotangents, joint.differentiable, strict=True):
        shardings.fix(value, outputs[index], "as its output")
    outputs += [problem.shardings[index] for index in joint.gradients]
    for value, sharding in list(zip(graph.outputs, outputs, strict=True))[len(results) :]:
        if sharding.axes and not sharding.partial and not shardings.is_fixed(value):
            shardings.fix(value, sharding, "as its input")
    shardings.propagate(graph.outputs)
    layout = Layout(shardings, outputs, len(results), machine.topology, problem.strategy)
    return Sharded(problem, machine, joint, layout)


@dataclass(frozen=True)
class Lowered:
    segments: Graph
    draft: Program
    """Enough to count its memory. Most drafts are made only for that."""

    @cached_property
    def program(self) -> Program:
        verify_program(self.draft)
        return self.draft


@dataclass(frozen=True, eq=False)
class Compilation:
    """The later stages, each run when it is first asked for.

    Forward returns the graph's outputs and then what it saves. Backward takes the saved values and
    then the cotangents.
    """

    sharded: Sharded
    scratch: int | None
    """The bytes that a contraction, or a run of kernels, may hold for itself."""
    _backwards: dict[Hashable, tuple[Lowered, list[bool]]] = field(default_factory=dict)

    @cached_property
    def planned(self) -> Planned:
        return plan(self.sharded.layout, self.scratch)

    @cached_property
    def halves(self) -> Cut:
        problem = self.sharded.problem
        joint = _checked(stream_contractions(self.planned.graph, self.planned.plans))
        inputs, outputs = len(problem.shardings), len(problem.graph.outputs)
        return cut(joint, inputs, outputs, problem.mutated, problem.state, self.scratch is not None)

    @cached_property
    def forward(self) -> Lowered:
        problem, graph = self.sharded.problem, self.halves.forward
        arguments = list(map(views.argument, graph.inputs, problem.strides))
        updates = {
            output: place
            for output, place in enumerate(problem.mutated, problem.returned)
            if problem.may_overwrite
            if place not in problem.trained and output not in self.sharded.joint.differentiable
        }
        orders = list(map(problem.output_order, range(len(problem.graph.outputs))))
        return self._lower("forward", graph, arguments, orders, [], updates)

    @cached_property
    def saved(self) -> tuple[int, ...]:
        """Where backward's first arguments are among forward's arguments and then its results."""
        graph = self.halves.forward
        places = {value: index for index, value in enumerate(graph.inputs + graph.outputs)}
        return tuple(places[value] for value in self.halves.saved)

    def backward(
        self, present: tuple[bool, ...], are_contiguous: bool = False
    ) -> tuple[Lowered, list[bool]]:
        """For the cotangents that are `present`; and which of the gradients it returns.

        They lie as their outputs do, unless they `are_contiguous`.
        """
        key = present, are_contiguous
        if key not in self._backwards:
            forward, graph = self.forward.draft, self.halves.backward
            cotangents = graph.inputs[len(self.saved) :]
            given = [value for value, there in zip(cotangents, present, strict=True) if there]
            graph, kept = without_cotangents(graph, given, set(cotangents) - set(given))
            known = forward.arguments + forward.results
            saved = list(map(views.passed_on, graph.inputs, [known[i] for i in self.saved]))
            donated = [
                view
                for view, index in zip(saved, self.saved, strict=True)
                if index >= len(forward.arguments) + len(self.sharded.outputs)
            ]
            problem, joint = self.sharded.problem, self.sharded.joint
            as_outputs = [problem.output_order(i) for i in compress(joint.differentiable, present)]
            as_inputs = [problem.input_order(i) for i in compress(joint.gradients, kept)]
            orders = [range(x.ndim) for x in given] if are_contiguous else as_outputs
            arguments = [*saved, *map(views.fresh, given, orders)]
            graph = bucket_gradients(graph)
            lowered = self._lower("backward", graph, arguments, as_inputs, donated, {})
            self._backwards[key] = lowered, kept
        return self._backwards[key]

    @property
    def passes(self) -> list[Lowered]:
        """Forward, and in training the backward for every output."""
        joint = self.sharded.joint
        if not joint.has_backward:
            return [self.forward]
        return [self.forward, self.backward((True,) * len(joint.differentiable))[0]]

    @cached_property
    def peak_memory(self) -> int:
        """Of the first rank, whose tiles are the largest, over forward and then backward."""
        peak = held = 0
        for lowered in self.passes:
            used = usage(lowered.draft, 0, self.sharded.machine.transport)
            peak = max(peak, held + used.peak_memory)
            held += used.memory[-1] if used.memory else 0
        return peak

    def _lower(
        self,
        name: str,
        graph: Graph,
        arguments: list[View],
        orders: Sequence[views.Order],
        donated: list[View],
        updates: Mapping[int, int],
    ) -> Lowered:
        machine = self.sharded.machine
        target = machine.backend.target
        graph = split_floats(with_copies(graph, len(orders)), target, self.scratch is not None)
        graph = _checked(fold_activations(fold_addends(in_one_pass(graph), target)))
        if self.scratch is None:
            graph = _checked(segment(graph, target))
        else:
            graph = _checked(with_constants_apart(sink_operands(graph, self.scratch)))
            graph = segment(graph, target, is_lean=True)
            graph = _checked(stream_rows(graph, self.scratch, target))
        mesh, backend, pushes = machine.mesh, machine.backend, machine.transport == "symmetric"
        program = lower(name, graph, arguments, orders, donated, mesh, backend, pushes, updates)
        has_room = self.scratch is None and self.sharded.problem.memory_limit is None
        return Lowered(graph, replace(program, has_room=has_room))


def _checked(graph: Graph) -> Graph:
    verify(graph)
    return graph
