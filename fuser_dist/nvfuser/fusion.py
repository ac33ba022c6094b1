"""A definition's graph, and its evaluation by torch."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

import torch

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.frontend.trace import pytree
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.enums import CommunicatorBackend
from fuser_dist.nvfuser.tensor_view import (
    InputTensor,
    Scalar,
    ScalarTensor,
    TensorView,
    Val,
    values_in,
)

Item = TypeVar("Item")

RANKS = Scalar(torch.int64)
"""An operand for the ops that must know on how many ranks the fusion runs."""


@dataclass(eq=False)
class Fusion:
    backend: CommunicatorBackend = CommunicatorBackend.nccl
    given: list[Val] = field(default_factory=list)
    shapes: dict[TensorView, Sequence[int]] = field(default_factory=dict)
    """Of the tensors that are given, in their order. They are global, with -1 for any size."""
    returned: list[TensorView] = field(default_factory=list)
    updates: dict[TensorView, TensorView] = field(default_factory=dict)
    """The inputs that are overwritten, each with its new contents."""

    def add_input(self, input: Val) -> None:
        is_free = isinstance(input, InputTensor | Scalar) and input.function is None
        if not is_free or input in self.given:
            raise FuserError("an input is a new tensor from define_tensor, or a scalar of no value")
        self.given.append(input)
        if isinstance(input, InputTensor):
            self.shapes[input] = input.declared_shape

    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        """An output with an `alias_input` overwrites that input, and is not returned."""
        if not isinstance(output, TensorView):
            raise Unsupported("an output is a tensor")
        if alias_input is None:
            self.returned.append(output)
        elif alias_input not in self.shapes or alias_input in self.updates:
            raise FuserError("alias_input is an input tensor that no other output overwrites")
        elif float4.CODE in (output.type, alias_input.type):
            raise Unsupported("4-bit floats neither overwrite an input nor are overwritten")
        elif output.type == alias_input.type:
            self.updates[alias_input] = output
        else:
            dtype = alias_input.type
            cast = TensorView(dtype, output.ndim, lambda x: x.to(dtype), (output,))
            cast.spell("ops.cast", output, dtype=alias_input.dtype())
            self.updates[alias_input] = cast

    def inputs(self) -> list[Val]:
        return self.given.copy()

    def outputs(self) -> list[TensorView]:
        return self.returned.copy()

    def vals(self) -> list[Val]:
        """The inputs, and then the results of the calls that the outputs need."""

        def arguments(value: Val) -> list[Val]:
            return values_in((value.call.arguments, value.call.keywords)) if value.call else []

        return in_order([*self.given, *self.results], needs=arguments)

    @property
    def results(self) -> list[TensorView]:
        return [*self.returned, *self.updates.values()]

    def run_time_scalars(self) -> list[ScalarTensor]:
        """Those that follow from scalar inputs, and perhaps from sizes."""
        values = in_order(self.results)
        varying = {x for x in self.given if x.is_scalar()}
        for value in values:
            if value.is_scalar() and any(x in varying for x in value.needs):
                varying.add(value)
        return [x for x in values if isinstance(x, ScalarTensor) and varying.intersection(x.needs)]

    def run_time_sizes(self) -> list[Val]:
        """The sizes that those scalars follow from. Each compilation knows its own."""

        def needs(value: Val) -> list[Val]:
            return [x for x in value.needs if x.is_scalar()]

        cone = in_order([need for x in self.run_time_scalars() for need in x.needs], needs=needs)
        return [value for value in cone if any(x.is_tensor() for x in value.needs)]


@dataclass(frozen=True)
class FusionGuard:
    """In nvFuser it tells the ops which fusion they add to. Here a fusion finds its ops from its
    outputs, so they need not be told."""

    fusion: Fusion


def in_order(
    wanted: Iterable[Item],
    known: Container[Item] = (),
    needs: Callable[[Item], Sequence[Item]] = attrgetter("needs"),
) -> list[Item]:
    """All that is needed for `wanted`, each after what it needs. The search stops at `known`."""
    done: dict[Item, None] = {}
    pending = list(wanted)[::-1]
    while pending:
        value = pending[-1]
        missing = [] if value in known else [x for x in needs(value) if x not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def apply(value: Val, operands: Sequence[Any]) -> Any:
    """Torch's complaints are given the user's op and line."""
    if value.function is None:
        raise FuserError("an output depends on an input of another definition, or on an rfactor")
    try:
        return value.function(*operands)
    except (RuntimeError, IndexError, ValueError) as error:
        if value.call is None or isinstance(error, torch.OutOfMemoryError):
            raise
        shapes = [list(x.shape) for x in pytree.tree_leaves(operands) if torch.is_tensor(x)]
        raise FuserError(
            f"fd.{value.call.name} on the shapes {shapes}, at {value.call.source}: {error}"
        ) from error


def evaluate(
    wanted: Sequence[Val],
    given: Mapping[Val, Any],
    compute: Callable[[Val, Sequence[Any]], Any] = apply,
) -> list[Any]:
    """Each value in between is dropped after its last use."""
    known = dict(given)
    steps = [value for value in in_order(wanted, given) if value not in given]
    last_users = {need: value for value in steps for need in value.needs}
    for value in steps:
        known[value] = compute(value, pytree.tree_map_only(Val, known.get, value.operands))
        for need in value.needs:
            if last_users[need] is value and need not in wanted:
                known.pop(need, None)
    return [known[value] for value in wanted]
