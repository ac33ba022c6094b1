"""Translates a trace, making mutation, autocast's casts and inner `no_grad` explicit.

An op is translated directly if there is a translation, else through the ops that torch composes it
of, and else it is left to ATen.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.aliases import Alias, Storage, unseen_by_autograd
from fuser_dist.frontend.call import Call, Randomness
from fuser_dist.frontend.draws import Draw, draw_for, is_dropout
from fuser_dist.frontend.fallback import leave_to_aten
from fuser_dist.frontend.trace import (
    Context,
    NotCaptured,
    OpOverload,
    Trace,
    decomposition,
    is_autocast,
    number_in,
    pytree,
)
from fuser_dist.frontend.translations import translate, translation_of
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.dtypes import is_inexact, widened
from fuser_dist.ir.graph import Graph, TensorType, Value
from fuser_dist.ir.ops import CustomGradient
from fuser_dist.ir.ops.aten import checks_values, tensors_in
from fuser_dist.ir.ops.formats import order_by

_BY_STRIDES = (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_.default)


class Importer:
    def __init__(
        self, trace: Trace, floats: Mapping[float, str], draws_by_torch: bool, on_mesh: bool
    ) -> None:
        """`floats` has the stand-in and the name of each run-time float."""
        self.constants: list[torch.Tensor] = []
        self.draws: dict[int, Draw] = {}
        self._draws_by_torch, self._on_mesh = draws_by_torch, on_mesh
        self.mutated: tuple[int, ...] = ()
        self.orders: tuple[tuple[int, ...], ...] = ()
        self.writers: set[str] = set()
        self.floats_read: set[tuple[str, float]] = set()
        self._trace = trace
        self._build = Builder()
        number = TensorType((), torch.float64)
        self._floats = {x: self._build.input(name, number) for x, name in floats.items()}
        self._randomness = Randomness(self._build)
        self._inputs: list[tuple[Value, Alias]] = []
        self._attributes: dict[int, Alias] = {}
        self._differentiated = torch.is_grad_enabled()

    @property
    def random(self) -> bool:
        return self._randomness.key is not None

    def translate(self, module: fx.GraphModule, names: Sequence[str]) -> Graph:
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = list(map(self._input, names, map(_like, placeholders)))
        outputs = [alias.read() for alias in self._run(module, inputs, None)]
        (returned,) = module.graph.find_nodes(op="output")[0].args
        self.orders = tuple(_order_in_memory(_like(node)) for node in returned)
        written = {i: x.read() for i, (old, x) in enumerate(self._inputs) if x.read() is not old}
        self.mutated = tuple(written)
        graph = self._build.finish([*outputs, *written.values()])
        key = [self._randomness.key] if self._randomness.key else []
        tensors = [value for value, _ in self._inputs]
        return replace(graph, inputs=(*tensors, *self._floats.values(), *key))

    def _input(self, name: str, like: torch.Tensor) -> Alias:
        value = self._build.input(name, TensorType(tuple(like.shape), like.dtype))
        self._inputs.append((value, Alias(Storage(value, like.stride()))))
        return self._inputs[-1][1]

    def _run(self, module: fx.GraphModule, inputs: Sequence[Alias], outer: Context | None) -> Any:
        found: dict[fx.Node, Any] = dict(zip(module.graph.nodes, inputs, strict=False))
        for node in module.graph.nodes:
            given: Any = fx.map_arg((node.args, node.kwargs), found.get)
            if node.op == "output":
                return given[0][0]
            if node.op == "get_attr":
                found[node] = self._attribute(getattr(module, str(node.target)))
            elif node.target is operator.getitem:
                found[node] = given[0][0][given[0][1]]
            elif isinstance(node.target, OpOverload):
                context = outer or node.meta["context"]
                self._build.source = context.source
                likes: Any = fx.map_arg((node.args, node.kwargs), _like)
                call = Call(
                    self._build, node.target, likes, _like(node), self._randomness, self._on_mesh
                )
                try:
                    found[node] = self._call(*self._autocast(call, given, context))
                except Unsupported as error:
                    if context.origin is None:
                        raise
                    raise NotCaptured(str(error), context.origin) from None

    def _attribute(self, constant: object) -> object:
        if not isinstance(constant, torch.Tensor):
            return constant
        if id(constant) not in self._attributes:
            real = self._trace.real(constant)
            if real is constant and real.ndim == 0:
                return Alias(Storage(self._build.full(number_in(real), real.dtype)))
            self.constants.append(real)
            self._attributes[id(constant)] = self._input("constant", real)
        return self._attributes[id(constant)]

    def _autocast(self, call: Call, given: Any, context: Context) -> tuple[Call, Any, Context]:
        """The trace has no casts, but a result's dtype says what autocast made of the operands."""
        if context.autocast is None or not is_autocast(call.overload, self._trace.device):
            return call, given, context
        dtype = call.dtype if call.dtype.is_floating_point else torch.float32

        def is_cast(x: torch.Tensor | Value) -> bool:
            return x.dtype.is_floating_point and x.dtype not in (dtype, torch.float64)

        def cast(x: Alias) -> Alias:
            return Alias(Storage(self._build.cast(x.read(), dtype))) if is_cast(x.read()) else x

        likes = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if is_cast(x) else x, call.likes
        )
        given = pytree.tree_map_only(Alias, cast, given)
        return replace(call, likes=likes), given, replace(context, autocast=None)

    def _call(self, call: Call, given: Any, context: Context) -> Any:
        """`given` holds the arguments and keywords, and so does what is returned, with aliases."""
        if not call.results and not call.written(given) and not checks_values(call.overload):
            return None
        if call.has_sparse_gradient:
            raise Unsupported("its gradient is sparse")
        if self._draws_by_torch and (draw := draw_for(call)):
            return self._drawn(call, given, draw, context)
        if not translation_of(call) and not call.has_hidden_writes:
            with (
                torch.autocast(self._trace.device.type, context.autocast, bool(context.autocast)),
                torch.set_grad_enabled(context.grad),
            ):
                composed = decomposition(call.overload, *call.likes)
            if composed is not None:
                aliases = [x for x in pytree.tree_leaves(given) if isinstance(x, Alias)]
                return self._run(composed, aliases, context)
        if context.origin and call.written(given):
            self.writers.add(context.origin.name)
        if self._floats:
            given = pytree.tree_map_only(float, partial(self._float, call, context), given)
        detached = self._differentiated and not context.grad
        results = iter((self._view if call.is_view else self._compute)(call, given, detached))
        return pytree.tree_map_only(torch.Tensor, lambda _: next(results), call.returned)

    def _drawn(self, call: Call, given: Any, draw: Draw, context: Context) -> Alias:
        self.draws[len(self.constants)] = draw
        self.constants.append(torch.empty(call.shape, dtype=call.dtype, device="meta"))
        drawn = self._input("drawn", call.results[0]).read()
        if is_dropout(call):
            drawn = self._build.elementwise("mul", given[0][0].read(), drawn)
        return Alias(Storage(drawn if context.grad else self._build.detach(drawn)))

    def _float(self, call: Call, context: Context, number: float) -> float | Alias:
        """A run-time float comes in the dtype in which torch would compute with it."""
        if number not in self._floats:
            return number
        if context.origin:
            self.floats_read.add((context.origin.name, number))
        tensors = tensors_in([call.results, call.likes[0]])
        dtype = next((x.dtype for x in tensors if x.is_floating_point()), torch.float64)
        return Alias(Storage(self._build.cast(self._floats[number], widened(dtype))))

    def _view(self, call: Call, given: Any, detached: bool) -> list[Alias]:
        (base, *rest), keywords = given
        if call.overload._schema.is_mutable and any(base is x for _, x in self._inputs):
            raise Unsupported(f"{call.overload} changes an argument's shape")
        if call.overload in _BY_STRIDES:
            is_placed = call.named(given)["storage_offset"] is not None
            if is_placed and any(base.storage is x.storage for _, x in self._inputs):
                raise Unsupported("its offset counts from the start of an argument's storage")
            if call.dtype != base.storage.value.dtype:
                raise Unsupported("its storage holds another dtype")
            base, place = base.memory(self._build), call.results[0]
            rest, keywords = [place.shape, place.stride(), place.storage_offset()], {}

        def view(index: int, value: Value) -> Value:
            return _values(call, ((Alias(Storage(value)), *rest), keywords), detached)[index]

        return [base.viewed(partial(view, index)) for index in range(len(call.results))]

    def _compute(self, call: Call, given: Any, detached: bool) -> list[Alias]:
        values, targets = _values(call, given, detached), call.written(given)
        if not detached and any(x.requires_grad for x in call.results):
            values[: len(call.results)] = _trained_as_in_eager(call, given, values)
        for target, new in zip(targets, values[len(values) - len(targets) :], strict=True):
            old = target.read()
            if new.shape != old.shape and any(target.storage is x.storage for _, x in self._inputs):
                raise Unsupported(f"{call.overload} changes an argument's shape")
            if call.has_hidden_writes:
                new = self._build.detach(new)
            target.write(
                self._build, unseen_by_autograd(self._build, old, new) if detached else new
            )
        if targets and not call.has_hidden_writes and len(targets) == len(call.results):
            return targets
        likes = zip(values, call.results, strict=False)
        return [Alias(Storage(value, like.stride())) for value, like in likes]


def _values(call: Call, given: Any, detached: bool) -> list[Value]:
    """The call's results, which end with the new contents of what it writes."""
    arguments, keywords = pytree.tree_map_only(Alias, Alias.read, given)
    values = translate(call, arguments, keywords) or leave_to_aten(call, arguments, keywords)
    return list(map(call.build.detach, values)) if detached else values


def _trained_as_in_eager(call: Call, given: Any, values: Sequence[Value]) -> list[Value]:
    """Autograd leaves some results out, such as a norm's statistics. It takes in others that have
    no slope, such as that of `zero_`."""
    build = call.build
    given = zip(pytree.tree_leaves(given), pytree.tree_leaves(call.likes), strict=True)
    operands = {
        x.read(): getattr(like, "requires_grad", False) for x, like in given if isinstance(x, Alias)
    }

    def has_slope(value: Value) -> bool:
        if value in operands or not is_inexact(value.dtype):
            return operands.get(value, False)
        return value in build.producers and any(map(has_slope, build.producers[value].operands))

    def trained(value: Value) -> Value:
        if has_slope(value):
            return value
        flat = filter(operands.get, operands)
        return build.emit(CustomGradient(_flat), [value, value, *flat], value.type, value.name)

    pairs = zip(values, call.results, strict=False)
    return [trained(x) if like.requires_grad else build.detach(x) for x, like in pairs]


def _flat(
    build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
) -> list[Value | None]:
    """The value keeps its own cotangent, and the other operands get zeros."""
    return [*cotangents, *(build.full(0, x.dtype, x.shape) for x in operands[2:])]


def _order_in_memory(like: torch.Tensor) -> tuple[int, ...]:
    return tuple(range(like.ndim)) if like.is_contiguous() else order_by(like.stride())


def _like(node: fx.Node) -> Any:
    """The fake value of a node. Torch keeps it detached."""
    like, described = node.meta.get("val"), node.meta.get("tensor_meta")
    if isinstance(like, torch.Tensor) and getattr(described, "requires_grad", False):
        like.requires_grad_()
    elif isinstance(like, tuple | list):
        items = {
            user.args[1]: _like(user) for user in node.users if user.target is operator.getitem
        }
        return [items.get(index, x) for index, x in enumerate(like)]
    return like
