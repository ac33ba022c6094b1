"""A user's `autograd.Function`, whose backward becomes the gradient rule of its results.

Forward and backward are traced one after the other, with stand-ins for the cotangents. The nodes
that depend on those make the rule. What else they read stays in the graph, where the cut decides
whether to save it or to compute it again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import CustomGradient
from fuser_dist.ir.ops.markers import Marker
from fuser_dist.ir.term import Term

_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("cotangent(Tensor result) -> Tensor")
_LIBRARY.impl("cotangent", torch.empty_like, "Meta")
_LIBRARY.define(
    "with_gradients(Tensor[] results, Tensor[] cotangents, Tensor[] inputs, Tensor[] gradients)"
    " -> Tensor[]"
)
_LIBRARY.impl("with_gradients", lambda results, *_: list(map(torch.empty_like, results)), "Meta")


def apply_custom_function(
    call: Callable[..., Any],
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    *inputs: Any,
    non_differentiable_idx: Sequence[int],
    **options: Any,
) -> Any:
    """Takes the arguments of Dynamo's `autograd_function_apply`. `call` runs one of its graphs."""
    # Older versions of torch pass a context, which the graphs do not use.
    context = [None] * ("args_tensor_mask" in options)
    versions = _versions(inputs)
    with torch.no_grad():
        returned, saved = call(forward, *context, *inputs)
        if _versions(inputs) != versions:
            raise Unsupported("its forward changes an argument")
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        places = [i for i, x in enumerate(results) if isinstance(x, torch.Tensor)]
        cotangents = {i: torch.ops.fuser_dist.cotangent(results[i]) for i in places}
        versions = _versions(saved)
        found = call(backward, *context, *map(cotangents.get, range(len(results))), *saved)
        if _versions(saved) != versions:
            raise Unsupported("its backward changes a tensor")
        found = found if isinstance(found, tuple | list) else [found]
        pairs = [
            (x, gradient.sum_to_size(x.shape).to(x.dtype))
            for x, gradient in zip(inputs, found, strict=False)
            if gradient is not None and isinstance(x, torch.Tensor)
        ]
    marked = torch.ops.fuser_dist.with_gradients(
        [results[i] for i in places],
        list(cotangents.values()),
        [x for x, _ in pairs],
        [gradient for _, gradient in pairs],
    )
    for place, result in zip(places, marked, strict=True):
        results[place] = result.detach() if place in non_differentiable_idx else result
    return tuple(results) if isinstance(returned, tuple | list) else results[0]


def _versions(values: Sequence[Any]) -> list[int]:
    return [x._version for x in values if isinstance(x, torch.Tensor)]


@translates("fuser_dist::cotangent", computes=False)
def _cotangent(call: Call, result: Term) -> Value:
    return call.build.input(f"d_{result.value.name}", result.value.type)


@translates("fuser_dist::with_gradients", computes=False)
def _with_gradients(call: Call, *groups: Sequence[Term]) -> list[Value]:
    results, cotangents, inputs, gradients = ([x.value for x in group] for group in groups)
    traced, dependent = call.build.finish(gradients), set(cotangents)
    for node in traced.nodes:
        if not dependent.isdisjoint(node.operands):
            dependent.update(node.results)
    rule = traced.cone(gradients, given={*cotangents, *(set(traced.values) - dependent)})
    saved = [x for x in rule.inputs if x not in cotangents]
    op = CustomGradient(_Backward(Graph((*cotangents, *saved), rule.nodes, rule.outputs)))
    types = [x.type for x in results]
    return list(call.build.emit(op, [*results, *inputs, *saved], types, results[0].name))


@dataclass(frozen=True)
class _Backward:
    graph: Graph
    """From the cotangents, and then the values that were saved, to the gradients."""

    def __call__(
        self, build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
    ) -> Sequence[Value | None]:
        graph, count = self.graph, len(cotangents)
        given = [
            cotangent or build.full(0, like.dtype, like.shape)
            for cotangent, like in zip(cotangents, graph.inputs, strict=False)
        ]
        saved = operands[count + len(graph.outputs) :]
        values = dict(zip(graph.inputs, [*given, *saved], strict=True))
        for node in graph.nodes:
            read = [values[x] for x in node.operands]
            results = read if isinstance(node.op, Marker) else build.repeat(node, read)
            values.update(zip(node.results, results, strict=False))
        return [values[x] for x in graph.outputs]
