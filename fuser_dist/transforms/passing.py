"""Finds the gradients that need no memory of their own, because autograd only passes them on.

    total = x + residual
    return norm(total)

Both terms get one tensor as their gradient, and were `total` returned and not used, that would be
its cotangent. So it is in a straight-through estimator, `x + (x.round() - x).detach()`. Gradients
that are merely equal stay apart, since their holder may write to one.
"""

from __future__ import annotations

from dataclasses import replace

from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Detach, Elementwise
from fuser_dist.transforms.differentiate import Joint


def pass_gradients_on(joint: Joint, source: Graph) -> Joint:
    """`source` is the user's graph before any rewrite."""
    count = len(source.outputs)
    detached = [node.result for node in source.nodes if isinstance(node.op, Detach)]
    attached = source.cone(source.outputs, detached)
    holders = {
        source.outputs[index]: index
        for index in joint.differentiable
        if _uses(attached, source.outputs[index]) == 1
    }
    computed, passed = dict[int, Value](), list[tuple[int, int]]()
    for index, gradient in zip(joint.gradients, joint.graph.outputs[count:], strict=True):
        total = _last_sum(attached, source.inputs[index])
        if total in holders:
            passed.append((index, holders[total]))
        else:
            holders[total], computed[index] = count + index, gradient
    if not passed:
        return joint
    graph = replace(joint.graph, outputs=(*joint.graph.outputs[:count], *computed.values()))
    return Joint(graph.pruned(), joint.differentiable, tuple(computed), tuple(passed))


def _last_sum(graph: Graph, value: Value) -> Value:
    """Of the chain of additions in which a value is used, if that is its only use."""
    while _uses(graph, value) == 1 and graph.users[value]:
        (user,) = graph.users[value]
        if user.op != Elementwise("add"):
            break
        value = user.result
    return value


def _uses(graph: Graph, value: Value) -> int:
    as_operand = sum(user.operands.count(value) for user in graph.users[value])
    return as_operand + graph.outputs.count(value)
