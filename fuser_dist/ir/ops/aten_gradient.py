"""The gradients of an op that ATen evaluates, by autograd's own formula.

Autograd gives a formula only for a call that it has seen, so the call is made again. For the ops
that `aten_rules` knows it is answered from forward's results, and nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.aten_rules import factors_of
from fuser_dist.ir.ops.formats import laid_out
from fuser_dist.ir.ops.rules import opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder
    from fuser_dist.ir.ops.aten import Aten

Item = TypeVar("Item")


class Saved(NamedTuple):
    """The places of what a gradient takes of its forward node."""

    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class AtenGradient(Op):
    """Takes what is `saved` and then the cotangents of the results `given`. Returns the gradients
    of the operands `wanted`."""

    forward: Aten
    saved: Saved
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    runs_again: bool

    expensive: ClassVar[bool] = True

    @property
    def allocates(self) -> bool:
        return self.forward.allocates

    def check(self, node: Node) -> None:
        operands, *_ = self._parts(node.operands, node.results)
        types = [operands[place].type for place in self.wanted]
        require(types == [x.type for x in node.results], "gradients have their operands' types")

    def factors(self, node: Node) -> FactorRule:
        operands, *_ = self._parts(node.operands, node.results)
        if not (batching := self.forward.batching(operands)):
            return opaque(node)
        labels = [batching.operands[place] for place in self.saved.operands]
        of_results = zip(self.saved.results + self.given, node.operands[len(labels) :], strict=True)
        labels += [batching.of_result(place, x.ndim) for place, x in of_results]
        return factors_of(node, labels, [batching.operands[place] for place in self.wanted])

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        blanks = [torch.empty((), dtype=x.dtype, device=device).expand(x.shape) for x in types]
        tensors = [laid_out(x, self.forward.is_channels_last) for x in operands]
        primals, results, cotangents = self._parts(tensors, blanks)
        if not any(x.numel() for x in cotangents.values()):
            return list(map(torch.zeros_like, blanks))
        primals = [x.detach().requires_grad_(i in self.wanted) for i, x in enumerate(primals)]
        # Of a result that the formula does not read, only the type counts.
        answer = [x.detach() for _, x in sorted({**cotangents, **results}.items())]
        answering = nullcontext() if self.runs_again else _Answering(self.forward.overload, answer)
        with torch.enable_grad(), answering:
            made = self.forward.call(primals, device)
        live = {place: x for place, x in cotangents.items() if made[place].requires_grad}
        if not live:
            return list(map(torch.zeros_like, blanks))
        gradients = torch.autograd.grad(
            [made[place] for place in live],
            [primals[place] for place in self.wanted],
            list(live.values()),
            materialize_grads=True,
        )
        return [gradient.detach().to_dense() for gradient in gradients]

    def _parts(
        self, operands: Sequence[Item], gradients: Sequence[Item]
    ) -> tuple[list[Item], Mapping[int, Item], Mapping[int, Item]]:
        """Forward's operands, its saved results and the cotangents. For an operand that is not
        saved, its gradient stands in."""
        taken = iter(operands)
        primals, results, cotangents = (
            {place: next(taken) for place in places} for places in (*self.saved, self.given)
        )
        primals = dict(zip(self.wanted, gradients, strict=True)) | primals
        return [primals[place] for place in sorted(primals)], results, cotangents

    def __str__(self) -> str:
        return f"{self.forward}.backward"


def gradients_of(
    forward: Aten, build: Builder, node: Node, cotangents: Sequence[Value | None]
) -> list[Value | None]:
    given = {place: x for place, x in enumerate(cotangents) if x}
    wanted = tuple(place for place, x in enumerate(node.operands) if build.needs_gradient(x))
    runs_again = not _can_be_answered(forward, node)
    if runs_again:
        saved = Saved(tuple(range(len(node.operands))), ())
    else:
        saved = _saved_by_autograd(forward, node, wanted, tuple(given))
    operands = [node.operands[place] for place in saved.operands]
    operands += [node.results[place] for place in saved.results]
    op = AtenGradient(forward, saved, tuple(given), wanted, runs_again)
    types = [node.operands[place].type for place in wanted]
    gradients = dict(zip(wanted, build.emit(op, [*operands, *given.values()], types), strict=True))
    return list(map(gradients.get, range(len(node.operands))))


def _can_be_answered(forward: Aten, node: Node) -> bool:
    """Other formulas may count on how their op laid its results out. A composite op has none."""
    overload: Any = forward.overload
    if overload.namespace != "aten" or not forward.batching(node.operands):
        return False
    is_composite = overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return not is_composite and len(overload._schema.returns) == len(node.results)


def _saved_by_autograd(
    forward: Aten, node: Node, wanted: Sequence[int], given: Sequence[int]
) -> Saved:
    """With all else that no gradient or cotangent can stand in for."""
    meta, saved = torch.device("meta"), list[torch.Tensor]()
    with torch.inference_mode(False), torch.enable_grad():
        operands = [
            torch.empty(x.shape, dtype=x.dtype, device=meta, requires_grad=place in wanted)
            for place, x in enumerate(node.operands)
        ]
        results = [torch.empty(x.shape, dtype=x.dtype, device=meta) for x in node.results]
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x)
        with hooks, _Answering(forward.overload, results):
            forward.call(operands, meta)
    storages = {x.untyped_storage() for x in saved}

    def places(tensors: Sequence[torch.Tensor], stood_in: Sequence[int]) -> tuple[int, ...]:
        is_saved = [x.untyped_storage() in storages for x in tensors]
        return tuple(i for i in range(len(tensors)) if is_saved[i] or i not in stood_in)

    return Saved(places(operands, wanted), places(results, given))


class _Answering(TorchDispatchMode):
    """Beneath autograd, which records the call as usual."""

    def __init__(self, overload: object, results: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._overload, self._results = overload, results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not self._overload:
            return op(*args, **kwargs or {})
        return self._results[0] if len(self._results) == 1 else tuple(self._results)
