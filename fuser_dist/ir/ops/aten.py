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
from fuser_dist.ir.ops.aten_gradient import gradients_of
from fuser_dist.ir.ops.aten_rules import Batching, factors_of, rule_of
from fuser_dist.ir.ops.formats import laid_out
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
    is_channels_last: bool = False
    """Whether all its tensors are images that lie so in eager."""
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
        return self.call([laid_out(x, self.is_channels_last) for x in operands], device)

    def call(self, operands: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        tensors = [x.clone() if i in self.written else x for i, x in enumerate(operands)]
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
        return gradients_of(self, build, node, cotangents)

    def __str__(self) -> str:
        return str(self.overload).removesuffix(".default")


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
