"""Any other op of PyTorch, evaluated by ATen (nvFuser's ExprEval). Only its batch may be tiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.aten_rules import Batching, factors_of, rule_of
from fuser_dist.ir.ops.rules import opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


PASSED = TensorType((), torch.bool)

# These look at no element, and tracing has made their checks.
_OF_METADATA = ("aten::_assert_tensor_metadata", "aten::record_stream")


def checks_values(overload: Any) -> bool:
    """Whether an op takes tensors, and neither returns nor writes anything: it can only raise."""
    schema = overload._schema
    takes_tensors = any("Tensor" in str(each.type) for each in schema.arguments)
    is_silent = not schema.returns and not schema.is_mutable
    return takes_tensors and is_silent and schema.name not in _OF_METADATA


@dataclass(frozen=True)
class Operand:
    """Stands for one of the node's operands among an ATen call's arguments."""

    position: int


@dataclass(frozen=True)
class Aten(Op):
    """Calls `overload`; the results are the tensors that it returns. Lists are held as tuples.

    A call that neither returns nor writes anything is an assertion, whose result is `PASSED`.
    """

    overload: Callable[..., Any]
    arguments: tuple[object, ...] = field(compare=False)
    keywords: tuple[tuple[str, object], ...] = field(default=(), compare=False)
    written: tuple[int, ...] = ()
    """The operands that the call overwrites. It gets copies, which are the last results."""
    seeded: bool = False
    """Whether the call draws random numbers. The last operand then seeds the generator, so that
    every rank, and any recomputation, draws the same ones."""
    _spelling: str = field(init=False, repr=False)

    expensive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Arguments are compared as text, since 1, 1.0 and True are equal but promote differently.
        object.__setattr__(self, "_spelling", repr((self.arguments, self.keywords)))

    @cached_property
    def is_assertion(self) -> bool:
        return checks_values(self.overload)

    @property
    def allocates(self) -> bool:
        """A user's op may return a tensor that it keeps."""
        overload: Any = self.overload
        return overload.namespace == "aten" and not overload.is_view

    def check(self, node: Node) -> None:
        require(bool(node.results), "it has a result")

    def factors(self, node: Node) -> FactorRule:
        if batching := self.batching(node.operands):
            results = [batching.of_result(i, x.ndim) for i, x in enumerate(node.results)]
            return factors_of(node, batching.operands, results)
        return opaque(node)

    def batching(self, operands: Sequence[Value | torch.Tensor]) -> Batching | None:
        rule, shapes = rule_of(self.overload), [tuple(x.shape) for x in operands]
        if rule is None or self.written or self.seeded or not any(shapes):
            return None
        schema = self.overload._schema.arguments  # type: ignore[attr-defined]
        named = {each.name: each.default_value for each in schema}
        named |= {each.name: x for each, x in zip(schema, self.arguments, strict=False)}
        return rule(named | dict(self.keywords), shapes)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        if types and all(0 in type.shape for type in types) and self.batching(operands):
            return [torch.empty(type.shape, dtype=type.dtype, device=device) for type in types]
        # Many of ATen's ops mishandle, or refuse, a layout that the user's tensor never had.
        tensors = [
            (x.clone() if i in self.written else x).contiguous() for i, x in enumerate(operands)
        ]
        bind = partial(_bound, tensors=tensors, device=device)
        gpus = [device] if self.seeded and device.type == "cuda" else []
        with torch.random.fork_rng(gpus, enabled=self.seeded):
            if self.seeded:
                index = torch.cuda.device(device).idx if gpus else 0
                generator = (
                    torch.cuda.default_generators[index] if gpus else torch.default_generator
                )
                generator.manual_seed(int(operands[-1]))
            returned = self.overload(
                *map(bind, self.arguments), **{name: bind(x) for name, x in self.keywords}
            )
        if self.is_assertion:
            return [torch.ones(PASSED.shape, dtype=PASSED.dtype, device=device)]
        return [*tensors_in(returned), *(tensors[i] for i in self.written)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        given = {i: g for i, g in enumerate(cotangents) if g}
        wanted = [i for i, x in enumerate(node.operands) if build.needs_gradient(x)]
        op = AtenGradient(self, tuple(given), tuple(wanted))
        types = [node.operands[i].type for i in wanted]
        gradients = build.emit(op, [*node.operands, *given.values()], types)
        return [
            gradients[wanted.index(i)] if i in wanted else None for i in range(len(node.operands))
        ]

    def __str__(self) -> str:
        return str(self.overload).removesuffix(".default")


@dataclass(frozen=True)
class AtenGradient(Op):
    """Runs `forward` again under autograd. Takes its operands and then the cotangents of the
    results `given`; returns the gradients of the operands `wanted`."""

    forward: Aten
    given: tuple[int, ...]
    wanted: tuple[int, ...]

    expensive: ClassVar[bool] = True

    @property
    def allocates(self) -> bool:
        return self.forward.allocates

    def check(self, node: Node) -> None:
        types = [node.operands[i].type for i in self.wanted]
        require(types == [x.type for x in node.results], "gradients have their operands' types")

    def factors(self, node: Node) -> FactorRule:
        count = len(node.operands) - len(self.given)
        if batching := self.forward.batching(node.operands[:count]):
            given = zip(self.given, node.operands[count:], strict=True)
            cotangents = [batching.of_result(i, x.ndim) for i, x in given]
            results = [batching.operands[index] for index in self.wanted]
            return factors_of(node, [*batching.operands, *cotangents], results)
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        count = len(operands) - len(self.given)
        if not any(cotangent.numel() for cotangent in operands[count:]):
            return [torch.zeros_like(operands[i]) for i in self.wanted]
        primals = [x.detach().requires_grad_(i in self.wanted) for i, x in enumerate(operands)]
        with torch.enable_grad():
            results = self.forward.evaluate(primals[:count], (), device)
        pairs = zip(self.given, primals[count:], strict=True)
        live = {i: g.contiguous() for i, g in pairs if results[i].requires_grad}
        if not live:
            return [torch.zeros_like(primals[i]) for i in self.wanted]
        gradients = torch.autograd.grad(
            [results[i] for i in live],
            [primals[i] for i in self.wanted],
            list(live.values()),
            materialize_grads=True,
        )
        return [gradient.detach().to_dense() for gradient in gradients]

    def __str__(self) -> str:
        return f"{self.forward}.backward"


def _bound(argument: object, tensors: Sequence[torch.Tensor], device: torch.device) -> object:
    """As a closure it would refer to itself, and hold the tensors until the collector ran."""
    if isinstance(argument, tuple):
        return [_bound(item, tensors, device) for item in argument]
    if isinstance(argument, Operand):
        return tensors[argument.position]
    return device if isinstance(argument, torch.device) else argument


def tensors_in(nested: object) -> list[torch.Tensor]:
    """The tensors among an ATen call's arguments or results, in order."""
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return [nested] if isinstance(nested, torch.Tensor) else []
