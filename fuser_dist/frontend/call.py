"""One recorded call of an ATen op, and what a translation may ask about it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fuser_dist.frontend.trace import OpOverload, pytree, storage_of
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Shape, TensorType, Value
from fuser_dist.ir.ops.aten import tensors_in
from fuser_dist.ir.term import Scalar, Term

# Batch and instance norms update these, though their schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Randomness:
    """Each call draws one key from torch's generator, and each random op has its own stream."""

    def __init__(self, build: Builder) -> None:
        self.key: Value | None = None
        self._build = build
        self._streams = 0

    def uniform(self, shape: Shape) -> Term:
        """float32 in [0, 1), by global position, so that it is the same on any mesh."""
        build = self._build
        self.key = self.key or build.input("random_key", TensorType((), torch.int64))
        self._streams += 1
        steps = [
            Term(build, build.iota(shape, dim)) * math.prod(shape[dim + 1 :])
            for dim, extent in enumerate(shape)
            if extent != 1
        ]
        index = sum(steps[1:], steps[0]).value if steps else build.full(0, torch.int64, shape)
        return Term(build, build.elementwise("uniform", self.key, self._streams, index))

    def seed(self) -> Value:
        """For an op that ATen evaluates."""
        noise = (self.uniform(()) * 2**24).to(torch.int64)
        assert self.key is not None
        return self._build.elementwise("bitwise_xor", self.key, noise.value)


@dataclass(frozen=True)
class Call:
    build: Builder
    overload: OpOverload
    likes: tuple[tuple[Any, ...], dict[str, Any]]
    """The arguments and keywords, with fake tensors."""
    returned: Any
    randomness: Randomness
    on_mesh: bool
    """Whether any of its tensors may turn out to be sharded."""

    @cached_property
    def results(self) -> list[torch.Tensor]:
        return tensors_in(self.returned)

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        """Its operands and its results."""
        return [x for x in pytree.tree_leaves((self.likes, self.results)) if torch.is_tensor(x)]

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    @property
    def types(self) -> list[TensorType]:
        return [TensorType(tuple(x.shape), x.dtype) for x in self.results]

    @cached_property
    def is_view(self) -> bool:
        if self.overload._schema.is_mutable:
            return torch.Tag.inplace_view in self.overload.tags
        base = self.likes[0][0] if self.likes[0] else None
        return isinstance(base, torch.Tensor) and storage_of(base) in map(storage_of, self.results)

    @property
    def has_hidden_writes(self) -> bool:
        return any(each.name in _RUNNING_STATISTICS for each in self.overload._schema.arguments)

    @property
    def has_sparse_gradient(self) -> bool:
        if not any(x.requires_grad for x in self.results):
            return False
        named = self.named(self.likes)
        return named.get("sparse") is True or named.get("sparse_grad") is True

    def named(self, given: Any) -> dict[str, Any]:
        """Each of the schema's arguments, from arguments and keywords like the call's."""
        arguments, keywords = given
        return {
            each.name: arguments[i]
            if i < len(arguments)
            else keywords.get(each.name, each.default_value)
            for i, each in enumerate(self.overload._schema.arguments)
        }

    def written(self, given: Any) -> list[Any]:
        """The tensors of `given` whose elements the call changes."""
        named = {} if self.is_view else self.named(given)
        training = named.get("training") or named.get("use_input_stats")
        found = [
            named.get(each.name)
            for each in self.overload._schema.arguments
            if (each.alias_info and each.alias_info.is_write)
            or (training and each.name in _RUNNING_STATISTICS)
        ]
        return [x for each in found for x in (each if isinstance(each, list) else [each]) if x]

    def term(self, value: Value) -> Term:
        return Term(self.build, value)

    def tensor(self, operand: Term | Scalar, dtype: torch.dtype) -> Term:
        if isinstance(operand, Term):
            return operand.to(dtype)
        return self.term(self.build.full(operand, dtype))
