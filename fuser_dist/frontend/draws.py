"""Random numbers that torch draws before a graph runs, so that a seeded run equals eager's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.trace import pytree
from fuser_dist.ir.ops.aten import tensors_in

Draw = Callable[[], torch.Tensor]

_READ_NO_VALUES = (
    "rand",
    "randn",
    "randint",
    "randperm",
    "rand_like",
    "randn_like",
    "randint_like",
)


def is_dropout(call: Call) -> bool:
    return call.overload is torch.ops.aten.dropout.default


def draw_for(call: Call) -> Draw | None:
    """What gives a random call's result; for a dropout, the factors by which it multiplies."""
    named = call.named(call.likes)
    is_idle = named.get("train") is False or 0 in (named.get("p"), named.get("dropout_p"))
    if torch.Tag.nondeterministic_seeded not in call.overload.tags or is_idle:
        return None
    if not is_dropout(call) and call.overload.overloadpacket.__name__ not in _READ_NO_VALUES:
        raise Unsupported("it draws random numbers that depend on values")
    arguments, keywords = call.likes
    if not tensors_in([arguments, *keywords.values()]):
        return partial(call.overload, *arguments, **keywords)
    return partial(
        _on_ones, call.overload, pytree.tree_map_only(torch.Tensor, _Ones.like, call.likes)
    )


@dataclass(frozen=True)
class _Ones:
    """Stands for a fake tensor, which must not outlive its trace."""

    blank: torch.Tensor
    device: torch.device

    @staticmethod
    def like(x: torch.Tensor) -> _Ones:
        return _Ones(
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), x.device
        )

    def make(self) -> torch.Tensor:
        return torch.ones_like(self.blank, device=self.device)


def _on_ones(function: Callable[..., torch.Tensor], given: Any) -> torch.Tensor:
    arguments, keywords = pytree.tree_map_only(_Ones, _Ones.make, given)
    return function(*arguments, **keywords)
