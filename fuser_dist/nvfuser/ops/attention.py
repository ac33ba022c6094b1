"""Scaled dot-product attention, forward and backward.

ATen's flash attention runs it where it can. Otherwise it is written out, with a dropout mask that
follows from the seed and each logit's global position, so that backward finds the same mask however
it is sharded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.ops import flash_attention
from fuser_dist.nvfuser.fusion import RANKS
from fuser_dist.nvfuser.ops.generators import seeded_uniform
from fuser_dist.nvfuser.ops.operands import Operand, scalar, several
from fuser_dist.nvfuser.ops.products import common_type
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

_SEED_RANGE = 2**24
"""Of each of the seed's two words, which are drawn as floats."""


@op
def sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    dropout_p: Operand | None = None,
    is_causal: Operand | None = None,
    scale: Operand | None = None,
    *,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
) -> tuple[TensorView, ...]:
    """The result, each query's log-sum-exp, and the seed and the offset of the dropout."""
    if mask and mask.type != torch.bool:
        raise FuserError(f"the mask must be Bool, not {mask.dtype().name}")
    dtype, ndim = common_type(query, key, value), query.ndim
    given = _given(query, key, value, dropout_p, is_causal, scale)
    results = several(
        lambda given, *rest: _Attention.of(*given).forward(*rest),
        (given, bias, mask),
        (dtype, ndim),
        (widened(dtype), ndim - 1),
        (torch.uint64, 1),
        (torch.uint64, 0),
    )
    results[0].memory_order = query.memory_order
    return results


@op
def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    log_sumexp: TensorView,
    dropout_p: Operand | None,
    is_causal: Operand | None,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: Operand | None = None,
) -> tuple[TensorView, ...]:
    """The gradients of the query, the key and the value."""
    dtype = common_type(grad_output, query, key, value, output)
    given = _given(query, key, value, dropout_p, is_causal, scale)
    gradients = several(
        lambda given, *rest: _Attention.of(*given).backward(*rest),
        (given, grad_output, output, log_sumexp, [philox_seed, philox_offset]),
        *[(dtype, query.ndim)] * 3,
    )
    for gradient, operand in zip(gradients, (query, key, value), strict=True):
        gradient.memory_order = operand.memory_order
    return gradients


def _given(query: TensorView, key: TensorView, value: TensorView, *options: Any) -> list[Any]:
    if not query.ndim == key.ndim == value.ndim >= 3 or not query.type.is_floating_point:
        raise FuserError("query, key and value are floating, and [..., heads, sequence, width]")
    return [query, key, value, *map(scalar, options), RANKS]


@dataclass(frozen=True)
class _Attention:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    dropout: float
    is_causal: bool
    scale: float
    is_flash: bool

    @staticmethod
    def of(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float | None,
        is_causal: bool | None,
        scale: float | None,
        ranks: int,
    ) -> _Attention:
        same_batch = query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
        if not same_batch or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise FuserError("the batches, heads, widths or keys of query, key and value differ")
        dropout, is_causal = float(dropout or 0), bool(is_causal)
        if not 0 <= dropout < 1:
            raise FuserError(f"dropout_p must be at least 0 and below 1, not {dropout}")
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        # The kernel would drop the same logits of each rank's tile.
        is_flash = ranks == 1 or not dropout
        is_flash = is_flash and flash_attention.takes(query, key, value, dropout, is_causal)
        return _Attention(query, key, value, dropout, is_causal, scale, is_flash)

    def forward(self, bias: torch.Tensor | None, mask: torch.Tensor | None) -> list[torch.Tensor]:
        heads = self.query, self.key, self.value
        state = flash_attention.blank_state(self.query.device)
        if self.is_flash and bias is None and mask is None:
            results = torch.ops.fuser_dist.flash_attention(*heads, *self._options)
            return list(results) if self.dropout else [*results, *state]
        bias = self._bias(bias, mask)
        logits = self._logits(bias)
        sums = logits.logsumexp(-1)
        if not self.dropout:
            return [F.scaled_dot_product_attention(*heads, bias, scale=self.scale), sums, *state]
        seed = (torch.rand(2, dtype=torch.float32) * _SEED_RANGE).long()
        weights = self._dropped(_weights(logits, sums), seed)
        return [weights.to(self.value.dtype) @ self.value, sums, seed.to(torch.uint64), state[1]]

    def backward(
        self,
        cotangent: torch.Tensor,
        output: torch.Tensor,
        sums: torch.Tensor,
        state: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        query, key, value = self.query, self.key, self.value
        rows, dtype, wide = query.shape[:-1], query.dtype, widened(query.dtype)
        if not cotangent.shape == output.shape == (*rows, value.shape[-1]) or sums.shape != rows:
            raise FuserError("grad_output, output or log_sumexp is not of forward's shape")
        if self.dropout and state[0].shape != (2,):
            raise FuserError("philox_seed has two elements")
        sums = sums.to(wide)
        if self.is_flash:
            tensors = cotangent, query, key, value, output, sums, state if self.dropout else []
            return list(torch.ops.fuser_dist.flash_attention_backward(*tensors, *self._options))
        weights, seed = _weights(self._logits(self._bias(None, None)), sums), state[0].long()
        d_weights = self._dropped(cotangent.to(wide) @ value.to(wide).mT, seed)
        mean = (cotangent.to(wide) * output.to(wide)).sum(-1, keepdim=True)
        d_logits = (weights * (d_weights - mean) * self.scale).to(dtype)
        d_value = self._dropped(weights, seed).to(dtype).mT @ cotangent
        return [d_logits @ key, d_logits.mT @ query, d_value]

    @property
    def _options(self) -> tuple[float, bool, float]:
        return self.dropout, self.is_causal, self.scale

    def _bias(self, bias: torch.Tensor | None, mask: torch.Tensor | None) -> torch.Tensor | None:
        """All that is added to the logits."""
        dtype, masks = self.query.dtype, [] if mask is None else [mask]
        if self.is_causal:
            queries, keys = (torch.arange(x.shape[-2]) for x in (self.query, self.key))
            masks.append(keys <= queries[:, None])
        terms = [] if bias is None else [bias.to(dtype)]
        terms += [torch.where(x, torch.zeros((), dtype=dtype), -math.inf) for x in masks]
        return sum(terms[1:], terms[0]) if terms else None

    def _logits(self, bias: torch.Tensor | None) -> torch.Tensor:
        wide = widened(self.query.dtype)
        logits = self.query.to(wide) @ self.key.to(wide).mT * self.scale
        return logits if bias is None else logits + bias.expand(logits.shape)

    def _dropped(self, x: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
        if not self.dropout:
            return x
        kept = seeded_uniform(x.shape, seed[0], seed[1]) >= self.dropout
        return torch.where(kept, x / (1 - self.dropout), 0)


def _weights(logits: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """A query that sees no key gives zeros."""
    return torch.exp(logits - torch.where(sums == -math.inf, 0, sums)[..., None])
