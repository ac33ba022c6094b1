"""Modules that torch's `parallelize_module` has prepared.

Their hooks make a DTensor of each rank's input, and hand each rank's own shard of the output to the
code that follows. The hooks read placements, so Dynamo traces them with DTensor's own propagation.
Each `from_local` and `to_local` then becomes a `Retile`, and the graph is compiled like any other.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.placing import NONE, dim_of, number_of
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Retile
from fuser_dist.ir.term import Term

_METHOD = re.compile(r"(?:prim[ _])?(to_local|from_local|redistribute)")
_HOOKS = "/torch/distributed/tensor/parallel/"

_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("retile(Tensor x, int mesh, int[] dims, bool to_local, int[] shape) -> Tensor")
_LIBRARY.impl("retile", lambda x, mesh, dims, to_local, shape: x.new_empty(shape), "Meta")


def follows_dtensors_rules(tracer: Any, operands: Iterable[Any]) -> bool:
    """Whether Dynamo is within a prepared module, or has a DTensor that one has returned."""
    frame = tracer
    while frame is not None:
        if _HOOKS in frame.f_code.co_filename or _is_prepared(frame.symbolic_locals.get("self")):
            return True
        frame = getattr(frame, "parent", None)
    is_made_here = any(x.source is None for x in operands)
    return is_made_here and any(map(_method_of, reversed(tracer.output.graph.nodes)))


def retile_hooks(module: fx.GraphModule) -> bool:
    """Rewrites the hooks' calls of DTensor's methods, and says whether there were any."""
    graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in graphs for node in part.graph.nodes if _method_of(node)]
    for node in nodes:
        _rewrite(node)
    for part in graphs if nodes else ():
        part.recompile()
    return bool(nodes)


def _method_of(node: fx.Node) -> str | None:
    """DTensor's, if a hook calls one here."""
    method = _METHOD.fullmatch(str(getattr(node.target, "__name__", node.target)))
    is_hooks = method and _HOOKS in (node.stack_trace or "").rpartition('File "')[2]
    return method[1] if method and is_hooks else None


def _is_prepared(variable: Any) -> bool:
    module = None if variable is None else vars(variable.unwrap()).get("value")
    return isinstance(module, torch.nn.Module) and "_distribute_module_applied" in vars(module)


def _rewrite(node: fx.Node) -> None:
    method, operand = _method_of(node), node.args[0]
    assert isinstance(operand, fx.Node)
    result = node.meta["example_value"]
    tiled = operand.meta["example_value"] if method == "to_local" else result
    arguments = operand, number_of(tiled.device_mesh), _dims_of(tiled)
    node.op, node.kwargs = "call_function", {}
    if method == "redistribute":
        node.target, node.args = torch.ops.fuser_dist.place, arguments
    else:
        _require_even(tiled)
        node.target = torch.ops.fuser_dist.retile
        node.args = *arguments, method == "to_local", list(result.shape)


def _dims_of(x: DTensor) -> list[int]:
    if not all(each.is_shard() or each.is_replicate() for each in x.placements):
        raise Unsupported(f"a parallel style's layouts are Shard and Replicate, not {x.placements}")
    return [dim_of(each, x.ndim) for each in x.placements]


def _require_even(x: DTensor) -> None:
    """One program serves all ranks."""
    dims = _dims_of(x)
    for dim in set(dims) - {NONE}:
        ranks = math.prod(n for n, own in zip(x.device_mesh.shape, dims, strict=True) if own == dim)
        if x.shape[dim] % ranks:
            raise Unsupported(
                f"a parallel style hands out shards of {list(x.shape)}, whose dimension {dim} does "
                f"not split evenly over {ranks} ranks: give it use_local_output=False"
            )


@translates("fuser_dist::retile", computes=False)
def _retile(call: Call, x: Term, _: int, dims: Sequence[int], to_local: bool, __: Any) -> Value:
    op = Retile(tuple(None if dim == NONE else dim for dim in dims), to_local)
    return call.build.emit(op, [x.value], call.types[0], x.value.name)
