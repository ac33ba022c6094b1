"""Decides which values are stored, and which kernel stores each.

A value must be stored if the caller, a collective, a view or ATen wants it. Such a root is computed
from what is stored already, and that cone joins the kernel with which it shares most, if a
scheduler takes the two together. Work that two kernels share is done twice, unless storing its
result takes less time. So a norm is applied again from its stored mean and scale, and a sum of
several products is stored.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fuser_dist.cut.contested import contests
from fuser_dist.cut.minimum import cheapest_cut
from fuser_dist.ir.behind import before_widening, unviewed
from fuser_dist.ir.graph import Graph, Node, Shape, Value
from fuser_dist.ir.ops import (
    Concat,
    Contract,
    Elementwise,
    Rearrange,
    Reduce,
    Reshape,
    Scan,
    Summarize,
)
from fuser_dist.schedulers import Choice, choose
from fuser_dist.schedulers.scheduler import Segment, Target
from fuser_dist.segment.broadcasts import costly_broadcasts, stays_small
from fuser_dist.segment.dependence import Dependence
from fuser_dist.segment.fused import Fused
from fuser_dist.segment.inlining import inlining, under_windows
from fuser_dist.segment.order import in_order
from fuser_dist.segment.residuals import residuals
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.shift import Shift
from fuser_dist.sharding.tiles import is_view, loop_of, sharding_of

_MOST_CUTS = 24
"""How many ways to cut a refused cone are tried."""
_TINY = 1 << 19
"""Elements that take less time than a launch."""
_MOST_SHARERS = 8
"""How many of the kernels that compute a value are asked to store it. Every layer may have one."""


@dataclass(eq=False)
class _Group:
    graph: Graph
    choice: Choice


def segment(graph: Graph, target: Target, is_lean: bool = False) -> Graph:
    """The graph of `Fused` nodes, views, concatenations and reshardings.

    If it `is_lean`, residuals are not stored for their own sake, as each would be held whole.
    """
    return _Segmenter(graph, target, is_lean).run()


def effort(node: Node) -> int:
    """The bytes that memory would deliver in the time that a kernel spends on a node."""
    if isinstance(node.op, Contract):
        return math.prod(node.result.shape) // 2
    if isinstance(node.op, Elementwise | Reduce | Scan) and node.op != Elementwise("cast"):
        return math.prod(node.operands[0].shape) // 8
    return 0


class _Segmenter:
    def __init__(self, graph: Graph, target: Target, is_lean: bool) -> None:
        self._graph, self._target, self._is_lean = graph, target, is_lean
        self._stored = set(graph.inputs)
        self._groups: list[_Group] = []
        self._dependence = Dependence(graph)
        self._holders: dict[Value, list[_Group]] = defaultdict(list)
        """The groups that read or compute each value."""
        self._tiny: dict[Shape, list[_Group]] = defaultdict(list)
        """The groups that take about as long as their launches, by the shape of their loops."""
        # Unrelated work would wait for each other's collectives, and hold each other's operands.
        communicates = any(isinstance(x.op, Reshard) and x.op.group for x in graph.nodes)
        self._joins_tiny = not is_lean and not communicates
        self._steps: dict[Node, None] = {}
        """What no group computes."""
        self._inlined: set[Node] = set()
        self._residuals: set[Value] = set()
        self._costly: set[Value] = set()
        self._lone: dict[object, Choice] = {}

    def run(self) -> Graph:
        graph = self._graph
        alone = {node: self._alone(node) for node in graph.nodes if not _only_moves(node)}
        fusible = {
            node
            for node, each in alone.items()
            if each.choice.scheduler and each.choice.scheduler.fuses and not loop_of(node)
        }
        computed, self._inlined = inlining(graph, fusible)
        wanted, addressed = list(graph.outputs), list[Value]()
        for node in graph.nodes:
            if isinstance(node.op, Rearrange) or node in computed or node in self._inlined:
                continue
            if node in fusible and (scheduler := alone[node].choice.scheduler):
                addressed += map(self._unviewed, scheduler.addressed(Segment(alone[node].graph)))
                continue
            self._steps[alone[node].node() if node in alone else node] = None
            self._stored.update(node.results)
            wanted += node.operands
        # Its readers may still join the kernel that makes it, which then does not store it.
        addressed += contests(graph).values()
        self._costly = costly_broadcasts(graph, fusible)
        self._residuals = set() if self._is_lean else residuals(graph, fusible)
        roots = {*map(self._viewed_in_steps, wanted), *addressed, *self._residuals} - self._stored
        # Sums over rows choose last: they fit in few kernels, and nothing waits for them.
        late = {root for root in roots - set(addressed) if self._sums_rows(root)}
        for root in sorted(roots, key=lambda root: (root in late, self._position(root), root.name)):
            self._place(root)
        self._drop_unread_outputs()
        nodes = [*self._steps, *(Fused(group.graph, group.choice).node() for group in self._groups)]
        return Graph(graph.inputs, in_order(nodes, self._position), graph.outputs)

    def _drop_unread_outputs(self) -> None:
        """A value was stored for work that has since joined the kernel that stores it."""
        read = {x for group in self._groups for x in group.graph.inputs}
        read.update(self._graph.outputs, self._graph.assertions, *(x.operands for x in self._steps))
        for group in self._groups:
            outputs = tuple(filter(read.__contains__, group.graph.outputs))
            may_drop = group.choice.scheduler and group.choice.scheduler.fuses
            if may_drop and outputs and outputs != group.graph.outputs:
                graph = group.graph.cone(outputs)
                if (choice := self._choose(graph)).scheduler:
                    group.graph, group.choice = graph, choice

    def _viewed_in_steps(self, value: Value) -> Value:
        """What must be stored for a step to find `value` in memory."""
        while value is not self._unviewed(value):
            self._steps[self._graph.producers[value]] = None
            (value,) = self._graph.producers[value].operands
        return value

    def _place(self, root: Value) -> None:
        if root in self._stored:
            return
        if (node := self._graph.producers[root]) in self._inlined:
            # It has to be stored after all, and is then a view, or made of parts stored in place.
            for operand in node.operands:
                self._place(self._viewed_in_steps(operand))
            if root not in self._stored:
                self._steps[node] = None
                self._stored.add(root)
            return
        self._place_costly(root)
        overlapping = self._overlapping(self._cone(root))
        self._store_shared(root, [each for each in overlapping if not self._may_join(each, root)])
        if self._join(root):
            return
        self._store_shared(root, overlapping)
        while root not in self._stored:
            cone = self._cone(root)
            choice = self._choose(cone)
            if choice.scheduler or not (cut := self._cut(cone)):
                self._groups.append(_Group(cone, choice))
                self._record(self._groups[-1])
                if self._joins_tiny and choice.scheduler and (shape := _tiny_loops(cone)):
                    self._tiny[shape].append(self._groups[-1])
            else:
                for value in cut:
                    self._place(value)
                self._place_costly(root)
                self._join(root)

    def _place_costly(self, root: Value) -> None:
        """Stores the costly broadcasts that it reads, unless that would take a large pass."""
        if not self._costly:
            return
        for value in self._cone(root).producers:
            if value in self._costly and value is not root and stays_small(self._cone(value)):
                self._place(value)

    def _join(self, root: Value) -> bool:
        """Adds `root` to a kernel that has its large inputs or its nodes, if one will take it."""
        cone = self._cone(root)
        largest = max(value.type.nbytes for value in (*cone.inputs, root))
        shared: Counter[_Group] = Counter()
        for value in self._substantial(cone):
            if value in cone.producers or 4 * value.type.nbytes >= largest:
                weight = 1 if value in cone.producers else value.type.nbytes
                shared.update(dict.fromkeys(self._holders[value], weight))
        groups = [group for group, _ in shared.most_common(4)]
        if shape := _tiny_loops(cone):
            groups += [group for group in reversed(self._tiny[shape][-4:]) if group not in groups]
        return any(self._add(group, root) for group in groups)

    def _add(self, group: _Group, root: Value) -> bool:
        if root in self._stored or not self._may_join(group, root):
            return root in self._stored
        cone = self._cone(root)
        layer_ends = self._residuals.intersection(group.graph.outputs)
        if not layer_ends.isdisjoint(cone.inputs) and _has_product(cone):
            return False
        nodes = sorted({*group.graph.nodes, *cone.nodes}, key=self._graph.positions.__getitem__)
        made = {value for node in nodes for value in node.results}
        inputs = dict.fromkeys(x for x in group.graph.inputs + cone.inputs if x not in made)
        graph = Graph(tuple(inputs), tuple(nodes), (*group.graph.outputs, root))
        if not _keeps_copies_equal(graph) or not (choice := self._choose(graph)).scheduler:
            return False
        group.graph, group.choice = graph, choice
        self._record(group)
        return True

    def _store_shared(self, root: Value, groups: Collection[_Group]) -> None:
        """Has other kernels store what they can compute of the cone, where that is cheaper."""
        if not groups:
            return
        cone = self._cone(root)
        largest = max(value.type.nbytes for value in cone.values)
        able: dict[Value, list[_Group]] = {}
        for group in groups:
            # A kernel can take on small inputs, unless they come from its own results.
            small = (x for x in cone.inputs if 16 * x.type.nbytes < largest)
            known = {x for x in small if not self._dependence.waits([x], group.graph.outputs)}
            known.update(group.graph.values)
            for node in cone.nodes:
                if known.issuperset(node.operands):
                    known.update(node.results)
                    for value in node.results:
                        able.setdefault(value, []).append(group)

        def keep(value: Value) -> int | None:
            if value not in cone.producers:
                return value.type.nbytes
            storable = value in able and not is_view(cone.producers[value])
            return 2 * value.type.nbytes + 1 if storable and value is not root else None

        for value in cheapest_cut(cone, keep, effort):
            for group in reversed(able.get(value, ())):
                self._add(group, value)

    def _cut(self, cone: Graph) -> Sequence[Value]:
        """What to store so that the rest of a refused cone is taken: little, and long-lived."""
        (root,) = cone.outputs
        inner = [x for x in self._substantial(cone) if x in cone.producers and x is not root]
        reductions = [x for x in inner if isinstance(cone.producers[x].op, Reduce | Summarize)]
        joints = {
            before_widening(cone.producers, x)
            for x in inner
            if len(self._graph.users[x]) > 1
            or not all(isinstance(n.op, Elementwise) for n in (cone.producers[x], *cone.users[x]))
        } - self._stored

        def cost(values: Sequence[Value]) -> tuple[int, bool, int, str]:
            last = max(self._graph.positions[user] for x in values for user in self._graph.users[x])
            is_moved = _only_moves(cone.producers[values[0]])
            traffic = 2 * sum(x.type.nbytes for x in values) + _repeated(cone, values)
            return traffic, is_moved, -last, values[0].name

        latest = sorted(joints, key=lambda x: (self._position(x), x.name))[-_MOST_CUTS:]
        cuts = [[x] for x in latest] + [each for each in (reductions[:-1], reductions) if each]
        windowed = [x for x in under_windows(cone) if x in inner]
        # Masks and positions are small, and may be reshaped in ways that no loops follow.
        reshaped = [x.result for x in cone.nodes if isinstance(x.op, Reshape)]
        small = [x for x in reshaped if x not in inner and 8 * x.type.nbytes < root.type.nbytes]
        for cut in filter(None, [windowed, small, *sorted(cuts, key=cost)]):
            if self._choose(cone.cone([root], cut)).scheduler:
                return cut
        operands = map(self._unviewed, cone.producers[root].operands)
        return [x for x in operands if x not in self._stored]

    def _may_join(self, group: _Group, root: Value) -> bool:
        """Whether no step would have to run both after the group and before it."""
        needed = [x for x in self._cone(root).inputs if x not in group.graph.producers]
        waits = self._dependence.waits
        return not waits(needed, group.graph.outputs) and not waits(group.graph.inputs, [root])

    def _overlapping(self, cone: Graph) -> list[_Group]:
        computed = (x for x in self._substantial(cone) if x in cone.producers)
        latest = (self._holders[x][-_MOST_SHARERS:] for x in computed)
        return list(dict.fromkeys(group for groups in latest for group in groups))

    def _substantial(self, cone: Graph) -> list[Value]:
        """The values that come from a large input, and not just from constants or a mask."""
        largest = max((value.type.nbytes for value in cone.inputs), default=0)
        found = dict.fromkeys(x for x in cone.inputs if 16 * x.type.nbytes >= largest)
        for node in cone.nodes:
            if any(x in found for x in node.operands) or isinstance(
                node.op, Reduce | Scan | Contract
            ):
                found.update(dict.fromkeys(node.results))
        return list(found)

    def _record(self, group: _Group) -> None:
        self._stored.update(group.graph.outputs)
        self._dependence.add_kernel(group.graph)
        for value in group.graph.values:
            if group not in self._holders[value]:
                self._holders[value].append(group)

    def _cone(self, root: Value) -> Graph:
        return self._graph.cone([root], self._stored)

    def _choose(self, graph: Graph) -> Choice:
        return choose(Segment(graph), self._target)

    def _alone(self, node: Node) -> Fused:
        graph = Graph(tuple(dict.fromkeys(node.operands)), (node,), node.results)
        if node.op.expensive:
            return Fused(graph, self._choose(graph))
        key = (
            node.op,
            tuple(x.type for x in graph.values),
            tuple(map(graph.inputs.index, node.operands)),
        )
        if key not in self._lone:
            self._lone[key] = self._choose(graph)
        return Fused(graph, self._lone[key])

    def _unviewed(self, value: Value) -> Value:
        return unviewed(self._graph.producers, value)

    def _sums_rows(self, value: Value) -> bool:
        while (node := self._graph.producers.get(value)) and node.op == Elementwise("cast"):
            value = self._unviewed(node.operands[0])
        match node and node.op:
            case Reduce(_, dims):
                return node is not None and dims[-1] < node.operands[0].ndim - 1
            case Contract(left, _, result):
                return left[0] not in result
        return False

    def _position(self, value: Value) -> int:
        return self._graph.positions[self._graph.producers[value]]


def _repeated(cone: Graph, cut: Sequence[Value]) -> int:
    """The bytes that both sides of a cut read, and the effort of the products that both need."""
    before, after = cone.cone(cut), cone.cone(cone.outputs, cut)
    products = [
        x for x in set(before.nodes).intersection(after.nodes) if isinstance(x.op, Contract)
    ]
    inputs = set(before.inputs).intersection(after.inputs)
    return sum(map(effort, products)) + sum(x.type.nbytes for x in inputs)


def _keeps_copies_equal(kernel: Graph) -> bool:
    """Ranks whose tiles differ in shape run different code, which may round differently. So such a
    kernel must store nothing of which those ranks hold copies."""
    shardings = [sharding_of(x) for x in kernel.outputs]
    uneven = {axis for x in kernel.inputs + kernel.outputs for axis in sharding_of(x).uneven_axes}
    return all(uneven.issubset(each.axes + each.partial) for each in shardings)


def _tiny_loops(graph: Graph) -> Shape | None:
    shape = max((x.shape for x in graph.values), key=math.prod)
    return shape if math.prod(shape) <= _TINY and not _has_product(graph) else None


def _has_product(graph: Graph) -> bool:
    return any(isinstance(node.op, Contract) for node in graph.nodes)


def _only_moves(node: Node) -> bool:
    return is_view(node) or isinstance(node.op, Concat | Reshard | Shift)
