"""A definition's graph, and its evaluation by torch."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fuser_dist.errors import FuserError
from fuser_dist.frontend.trace import pytree
from fuser_dist.nvfuser.enums import CommunicatorBackend
from fuser_dist.nvfuser.tensor_view import Scalar, ScalarTensor, TensorView, Val, values_in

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
        """Those that follow from scalar inputs and from no tensor."""

        def varies(scalar: ScalarTensor) -> bool:
            cone = in_order(scalar.needs)
            return all(x.is_scalar() for x in cone) and any(x in self.given for x in cone)

        return [x for x in in_order(self.results) if isinstance(x, ScalarTensor) and varies(x)]


def in_order(
    wanted: Iterable[Val],
    known: Container[Val] = (),
    needs: Callable[[Val], Sequence[Val]] = lambda value: value.needs,
) -> list[Val]:
    """All that is needed for `wanted`, each after what it needs. The search stops at `known`."""
    done: dict[Val, None] = {}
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
