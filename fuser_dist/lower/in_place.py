"""Finds the updates of a caller's tensors that a kernel can store straight into them.

    %m_new, %w_new = pointwise(%m, %w, %gradient)        an optimizer's step
    %cache_new = put(%cache, %key, %position)            a cache's next entry
    %y, %mean_new = normalization(%x, %mean)             a batch norm's running mean

Any other is stored apart, and copied when the program has ended.
"""

from __future__ import annotations

from collections.abc import Iterator

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise, Put, Reduce, Scan, Summarize
from fuser_dist.segment.fused import Fused
from fuser_dist.sharding.tiles import is_view, loop_of


def may_overwrite(graph: Graph, old: Value, new: Value) -> bool:
    """Whether the output `new` of a segmented graph can lie in the memory of its input `old`."""
    writer = graph.producers.get(new)
    if writer is None or not _is_kernel(writer) or graph.outputs.count(new) > 1:
        return False
    assert isinstance(writer.op, Fused)
    for view in _views(graph, old):
        readers = [x for x in graph.users[view] if not is_view(x)]
        are_done = all(graph.positions[x] <= graph.positions[writer] for x in readers)
        if view in graph.outputs or not are_done or not all(map(_is_kernel, readers)):
            return False
        if writer in readers and not (view is old and _reads_first(writer.op.graph, old, new)):
            return False
    return True


def _is_kernel(node: Node) -> bool:
    """That runs once. A collective would still be reading when later steps have begun."""
    return isinstance(node.op, Fused) and not loop_of(node)


def _views(graph: Graph, value: Value) -> Iterator[Value]:
    """With the value itself."""
    yield value
    for user in filter(is_view, graph.users[value]):
        yield from _views(graph, user.result)


def _reads_first(kernel: Graph, old: Value, new: Value) -> bool:
    """Whether each element of `old` is read by no thread but the one that then writes it."""
    maker = kernel.producers[new]
    if isinstance(maker.op, Put):
        is_table = maker.operands[0] is old and old not in maker.operands[1:]
        return is_table and kernel.users[old] == [maker]
    # ATen's copy of a tensor would be that tensor itself, and so would change with it.
    if any(node.op == Elementwise("copy") for node in kernel.users[old]):
        return False
    reached = {old}
    for node in kernel.nodes:
        is_reached = not reached.isdisjoint(node.operands)
        if node.op.expensive or (is_reached and not isinstance(node.op, Elementwise)):
            return False
        if is_reached:
            reached.update(node.results)
    if reached.intersection(kernel.outputs) == {new}:
        return True
    # Other outputs are stored by the same threads only if there is one loop for all.
    reduces = any(isinstance(node.op, Reduce | Scan | Summarize) for node in kernel.nodes)
    return not reduces and all(x.shape == old.shape for x in kernel.outputs)
