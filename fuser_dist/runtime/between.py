"""Keeps DTensors from their own ops, which gather much that we shard and refuse plain operands.

Dynamo traces this mode along with the user's code, and so sees each DTensor as a whole tensor.
An op that Python runs between graphs comes here too, and is compiled as a graph of its own.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.frontend import dynamo
from fuser_dist.frontend.sources import users_line
from fuser_dist.frontend.stretch import CONSTANTS, whole_graph
from fuser_dist.frontend.trace import pytree
from fuser_dist.frontend.wholes import ON_THE_OBJECT, OnWholes, call_on_wholes
from fuser_dist.ir.graph import Source
from fuser_dist.runtime import tile_memory
from fuser_dist.runtime.by_torch import CHANGES_MEMORY, run_by_torch
from fuser_dist.runtime.graphs import Piece
from fuser_dist.runtime.invocation import CONTAINERS, Invocation, current
from fuser_dist.runtime.long_tensors import gives_quadratic

_READS_NO_ELEMENT = frozenset(
    {
        *(ON_THE_OBJECT - CHANGES_MEMORY),
        *("__get__", "__set__", "__delete__", "__len__", "__hash__", "__repr__", "__deepcopy__"),
        *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset"),
        *("element_size", "get_device", "untyped_storage", "detach", "_is_view", "__reduce_ex__"),
        *("is_contiguous", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference"),
        *("register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    }
)
_OF_METADATA = ("__get__", "__hash__", "__len__", "size", "dim")
_VIEW_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_READS_VALUES = frozenset(
    {
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__format__"),
        *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    }
)
_PLACE = torch.ops.fuser_dist.place


class Between(OnWholes):
    @dynamo.untraced
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return call_on_wholes(function, args, kwargs)
        callback = dynamo.set_callback(None)
        try:
            leaves = _leaves((*args, *kwargs.values()))
            if tile_memory.on_host and getattr(function, "__name__", "") not in _OF_METADATA:
                tile_memory.make_ready(leaves)
            if not _concerns_tiles(function, args, kwargs, leaves):
                return function(*args, **kwargs)
            return _run(function, args, kwargs, users_line(sys._getframe(1)))
        finally:
            dynamo.set_callback(callback)


def _concerns_tiles(function: Any, arguments: Any, keywords: Any, leaves: list[Any]) -> bool:
    # The `types` that the mode is given leave a DTensor out in some versions of torch.
    for x in leaves:
        if isinstance(x, DTensor):
            return True
    tiling = (invocation := current.get()) and invocation.options.tiling
    if (
        tiling
        and getattr(function, "__name__", "") not in _READS_NO_ELEMENT
        and gives_quadratic(function, arguments, keywords, tiling.least)
    ):
        return True
    return function is _PLACE


def _leaves(operands: Iterable[Any]) -> list[Any]:
    """Torch's pytrees would take longer than most ops."""
    leaves = []
    for x in operands:
        if isinstance(x, CONTAINERS):
            leaves += _leaves(x.values() if isinstance(x, dict) else x)
        else:
            leaves.append(x)
    return leaves


def _run(function: Any, arguments: Any, keywords: Any, source: Source | None) -> Any:
    invocation, name = current.get(), getattr(function, "__name__", str(function))
    if name == "__get__" and function.__self__.__name__ in _VIEW_PROPERTIES:
        function, name, arguments = getattr, "getattr", (*arguments, function.__self__.__name__)
    if invocation and name == "__set__" and function.__self__.__name__ == "data":
        invocation.refusal = Unsupported(
            f"the data of a tiled tensor cannot be replaced, at {source}: use data.copy_"
        )
        raise invocation.refusal
    if invocation is None or name in _READS_NO_ELEMENT:
        return function(*arguments, **keywords)
    if name == "cpu" and invocation.options.tiling:
        return arguments[0]  # A model offloads what would not fit whole. Its tiles stay.
    try:
        with torch._C.DisableTorchFunction():
            if name in ("__getitem__", "__setitem__"):
                index = _without_masks(
                    arguments[0], _with_plain_slices(arguments[1]), source, invocation
                )
                arguments = (arguments[0], index, *arguments[2:])
            if name in _READS_VALUES:
                why = dynamo.Break(f"torch runs {name}", "Python needs the values", source)
                return run_by_torch(function, name, arguments, keywords, why, invocation)
            return run_as_graph(function, arguments, keywords, source, invocation)
    except FuserError as error:
        invocation.refusal = error
        raise


def run_as_graph(
    function: Callable[..., Any],
    arguments: Any,
    keywords: Any,
    source: Source | None,
    invocation: Invocation,
) -> Any:
    """One op, compiled. Its tensors and floats are the graph's arguments."""
    operands: list[Any] = []
    is_odd = False

    def abstract(leaf: Any) -> Any:
        nonlocal is_odd
        if not isinstance(leaf, torch.Tensor | float):
            is_odd |= not isinstance(leaf, CONSTANTS)
            return leaf
        if not any(leaf is x for x in operands):
            operands.append(leaf)
        return _Operand(next(place for place, x in enumerate(operands) if x is leaf))

    template = _Template(fx.node.map_aggregate((arguments, keywords), abstract), len(operands))
    if is_odd:
        name = getattr(function, "__name__", str(function))
        why = dynamo.Break(f"torch runs {name}", "it takes an object that no graph holds", source)
        return run_by_torch(function, name, arguments, keywords, why, invocation)
    return _piece(function, template, source)(operands, invocation, False)[0]


class _Operand(int):
    def __repr__(self) -> str:
        return f"operand{int(self)}"


class _Template:
    """An op's arguments and keywords. Compared as text, since 1 and True are equal."""

    def __init__(self, given: Any, count: int) -> None:
        self.given, self.count, self._text = given, count, repr(given)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: Hashable) -> bool:
        return isinstance(other, _Template) and self._text == other._text


@lru_cache(1024)
def _piece(function: Callable[..., Any], template: _Template, source: Source | None) -> Piece:
    graph = fx.Graph()
    inputs = [graph.placeholder(f"operand_{place}") for place in range(template.count)]
    arguments, keywords = fx.node.map_aggregate(  # type: ignore[misc]
        template.given, lambda x: inputs[x] if isinstance(x, _Operand) else x
    )
    node = graph.create_node("call_function", function, arguments, keywords, "op")
    node.meta["source"] = source
    graph.output((node,))
    return Piece(whole_graph(graph))


forget_ops = _piece.cache_clear


def _with_plain_slices(index: Any) -> Any:
    """A slice whose end is a tensor would be left to torch, which takes whole operands."""
    if type(index) is tuple:
        return tuple(map(_with_plain_slices, index))
    if not isinstance(index, slice):
        return index
    ends = (index.start, index.stop, index.step)
    wholes = (x.full_tensor() if isinstance(x, DTensor) else x for x in ends)
    return slice(*(x if x is None else operator.index(x) for x in wholes))


def _without_masks(
    tensor: torch.Tensor, index: Any, source: Source | None, invocation: Invocation
) -> Any:
    """With each boolean mask as positions, so that only the mask is gathered."""
    parts = list(index) if isinstance(index, tuple) else [index]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if not tensors or not all(x.dtype == torch.bool and x.ndim for x in tensors):
        return index
    # Torch's own check that the masks fit, on tensors that hold no memory.
    blank = torch.zeros((), dtype=torch.bool, device="cpu")
    blanks = pytree.tree_map_only(torch.Tensor, lambda x: blank.expand(x.shape), tuple(parts))
    blank.expand(tensor.shape)[blanks]
    why = dynamo.Break("torch runs nonzero", "a boolean mask decides a shape", source)
    found = []
    for part in parts:
        if isinstance(part, torch.Tensor):
            keywords = {"as_tuple": True}
            found += run_by_torch(torch.nonzero, "nonzero", [part], keywords, why, invocation)
        else:
            found.append(part)
    return tuple(found)
