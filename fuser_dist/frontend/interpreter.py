"""Runs a stretch of Dynamo's graph on the fake tensors of a trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.custom_function import apply_custom_function
from fuser_dist.frontend.stretch import (
    Stretch,
    function_of,
    is_switch,
    name_of,
    operands_of,
    reads_data,
    switch,
    switch_back,
    whole_graph,
)
from fuser_dist.frontend.trace import (
    NEEDS_VALUES,
    NO_FAKE,
    HigherOrderOperator,
    NotCaptured,
    Trace,
    is_ordinary,
    modes,
    pytree,
    storage_of,
)
from fuser_dist.frontend.wholes import ON_THE_OBJECT

# In these a float is only computed with, so it may be unknown until the graph runs.
_TAKES_RUNTIME_FLOATS = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rtruediv", "rdiv", "pow", "rpow"),
    *("iadd", "isub", "imul", "itruediv", "ipow", "radd", "rmul", "multiply", "true_divide"),
    *("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max"),
    *("where", "masked_fill", "fill", "lerp", "addcmul", "addcdiv", "leaky_relu"),
    *("full", "full_like", "new_full", "scalar_tensor", "tensor"),
}


def runtime_floats(stretch: Stretch, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The places of the floats whose values the trace need not know."""

    def computes(node: fx.Node) -> bool:
        is_number = isinstance(node.meta.get("example_value"), torch.SymFloat | torch.SymBool)
        return name_of(node).strip("_") in _TAKES_RUNTIME_FLOATS and not is_number

    return tuple(
        place
        for place, (node, argument) in enumerate(zip(stretch.inputs, arguments, strict=True))
        if type(argument) is float
        and node not in stretch.outputs
        and all(map(computes, stretch.users_of(node)))
    )


def interpret(stretch: Stretch, trace: Trace, arguments: Sequence[Any], on_mesh: bool) -> Any:
    """The stretch's outputs. Raises `NotCaptured` with a node that only torch can run.

    Torch would take the `data` of a gathered copy, so `on_mesh` that stays in the graph.
    """
    values = dict(zip(stretch.inputs, arguments, strict=True))
    before, pending = modes(), iter(stretch.nodes)
    versions: dict[fx.Node, int] = {}
    try:
        for node in pending:
            trace.origin = node
            values[node] = _captured(node, trace, values)
            if reads_data(node) and not on_mesh:
                versions[node] = values[node]._version
    finally:
        switch_back(pending, values)
        trace.origin = None
    for node, version in versions.items():
        if values[node]._version != version:
            _check_hidden_write(node, values[node], trace, arguments)
    if modes() != before:
        raise NotCaptured("it switches a mode for good", next(filter(is_switch, stretch.nodes)))
    return fx.map_arg(stretch.outputs, values.__getitem__)


def _check_hidden_write(
    node: fx.Node, data: torch.Tensor, trace: Trace, arguments: Sequence[Any]
) -> None:
    """A write to `data` changes what autograd has saved, and raises no error in backward."""
    with torch._C.DisableTorchFunction():
        if saver := trace.saver_of(data):
            raise NotCaptured("what it saves for backward is written to through `data`", saver)
        taken = {storage_of(x) for x in arguments if isinstance(x, torch.Tensor)}
        if storage_of(data) in taken:
            raise NotCaptured("a write to it is hidden from autograd", node)


def _captured(node: fx.Node, trace: Trace, values: dict[fx.Node, Any]) -> Any:
    try:
        return _evaluate(node, trace, values)
    except NEEDS_VALUES:
        raise NotCaptured("it depends on a tensor's values", node) from None
    except NO_FAKE:
        raise NotCaptured("torch cannot tell its result's shape without running it", node) from None
    except Unsupported as error:
        raise NotCaptured(str(error), node) from None
    except RuntimeError as error:
        if "its data is not allocated" not in str(error):
            raise
        raise NotCaptured("it reads a tensor's memory", node) from None


def _evaluate(node: fx.Node, trace: Trace, values: dict[fx.Node, Any]) -> Any:
    if is_switch(node):
        return switch(node, values)
    arguments, keywords = operands_of(node, values)
    if name_of(node) in ON_THE_OBJECT:
        raise Unsupported("it concerns the tensor itself, and not its elements")
    if isinstance(node.target, HigherOrderOperator):
        return _inline(name_of(node), trace, arguments, keywords)
    result = function_of(node)(*arguments, **keywords)
    given = [x for x in pytree.tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    for made in pytree.tree_leaves(result):
        if isinstance(made, torch.Tensor) and not any(made is x for x in given):
            if not is_ordinary(made):
                raise Unsupported("its result is not a dense tensor")
            if made.requires_grad and made.is_leaf and not made._is_view():
                raise Unsupported("it makes a leaf of autograd's graph")
    return result


def _inline(name: str, trace: Trace, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """An op that holds graphs of its own."""

    def call(module: fx.GraphModule, *given: Any) -> Any:
        body = whole_graph(module.graph)
        values = dict(zip(body.inputs, given, strict=True))
        pending = iter(body.nodes)
        try:
            for node in pending:
                trace.inner = node
                values[node] = _evaluate(node, trace, values)
        finally:
            switch_back(pending, values)
            trace.inner = None
        return fx.map_arg(module.graph.find_nodes(op="output")[0].args[0], values.__getitem__)

    if name == "tag_activation_checkpoint":
        # The compiler decides what is computed again.
        return call(*arguments)
    if name == "autograd_function_apply":
        return apply_custom_function(call, *arguments, **keywords)
    raise Unsupported("it holds graphs of its own")
