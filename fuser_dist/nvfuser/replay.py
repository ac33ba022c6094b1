"""A definition on tensors of known shapes, as the compiler's problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.capture import Capture, capture
from fuser_dist.frontend.trace import Trace, pytree
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.term import Term
from fuser_dist.nvfuser.domain import sharding_of
from fuser_dist.nvfuser.tensor_view import TensorView, Val
from fuser_dist.sharding.constrain import Constrain
from fuser_dist.sharding.sharding import Sharding
from host_ir import Mesh

# An annotation passes through the trace as an op that holds its number.
_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("annotate(Tensor x, int number) -> Tensor")
_LIBRARY.impl("annotate", lambda x, number: torch.empty_like(x), "Meta")


@dataclass(frozen=True)
class _Annotation(Constrain):
    number: int


@translates("fuser_dist::annotate", computes=False)
def _annotate(call: Call, x: Term, number: int) -> Value:
    op = _Annotation(Sharding.replicated(x.shape), number)
    return call.build.emit(op, [x.value], x.value.type, x.value.name)


def replay(
    inputs: Sequence[Val],
    outputs: Sequence[TensorView],
    given: Sequence[Any],
    mesh: Mesh,
    device: torch.device,
) -> Capture:
    """`given` holds a number or a whole tensor, which may be on the meta device, for each input."""
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    shardings: list[Sharding] = []

    def annotated(view: Val, value: Any) -> Any:
        if not isinstance(view, TensorView) or not view.is_annotated:
            return value
        shardings.append(sharding_of(view.dimensions, tuple(value.shape), mesh))
        if view.function is None and not shardings[-1].loop:
            return value
        return torch.ops.fuser_dist.annotate(value, len(shardings) - 1)

    def call(_: Trace, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        stand_ins = iter(fakes)
        known = {
            view: annotated(view, next(stand_ins)) if isinstance(view, TensorView) else x
            for view, x in zip(inputs, given, strict=True)
        }
        with device:
            for view in _in_order(outputs):
                if view not in known:
                    if view.function is None:
                        raise ValueError("an output depends on a value of another definition")
                    operands = pytree.tree_map_only(Val, known.__getitem__, view.operands)
                    known[view] = annotated(view, view.function(*operands))
        return [known[view] for view in outputs]

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        names = [f"input{index}" for index in range(len(tensors))]
        captured = capture(call, tensors, names, device)
    graph = captured.graph
    nodes = tuple(
        replace(node, op=Constrain(shardings[node.op.number]))
        if isinstance(node.op, _Annotation)
        else node
        for node in graph.nodes
    )
    return replace(captured, graph=Graph(graph.inputs, nodes, graph.outputs))


def views_of(outputs: Sequence[Val]) -> list[TensorView]:
    return [view for view in _in_order(outputs) if isinstance(view, TensorView)]


def _in_order(outputs: Sequence[Val]) -> list[Val]:
    """All that the outputs need, each after its operands."""
    done: dict[Val, None] = {}
    pending = list(reversed(outputs))
    while pending:
        operands = pytree.tree_leaves(pending[-1].operands)
        if missing := [x for x in operands if isinstance(x, Val) and x not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
