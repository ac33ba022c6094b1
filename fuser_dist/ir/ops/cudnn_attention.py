"""Attention with no bias by cuDNN, on one GPU. Its kernels are quicker for wide heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

_aten = torch.ops.aten


@dataclass(frozen=True)
class Cudnn(Op):
    """Its tensors are [batch, heads, sequence, width]. Keys and values may have fewer heads."""

    scale: float
    is_causal: bool

    expensive: ClassVar[bool] = True

    @property
    def allocates(self) -> bool:
        return True

    def check(self, node: Node) -> None:
        require(all(x.ndim == 4 for x in node.operands + node.results), "there are four dimensions")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def workspace(self, node: Node) -> int:
        return 2 * super().workspace(node)


class CudnnAttention(Cudnn):
    """Gives the output, and each query's log-sum-exp."""

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        output, sums, *_ = _aten._scaled_dot_product_cudnn_attention(
            *map(_aligned, operands), None, True, 0.0, self.is_causal, scale=self.scale
        )
        return output, sums

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        assert cotangents[0] is not None
        op, types = CudnnGradient(self.scale, self.is_causal), [x.type for x in node.operands]
        return build.emit(op, [cotangents[0], *node.operands, *node.results], types, "d_attention")

    def __str__(self) -> str:
        return "cudnn_attention"


class CudnnGradient(Cudnn):
    """Takes the cotangent, and then forward's operands and results."""

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        cotangent, query, key, value, output = map(_aligned, operands[:-1])
        if cotangent.stride() != output.stride():
            cotangent = torch.empty_like(output).copy_(cotangent)
        tensors = cotangent, query, key, value, output, operands[-1].contiguous()
        unused_draws = [torch.empty((), dtype=torch.int64, device=device)] * 2
        lengths = None, None, query.shape[-2], key.shape[-2]
        gradients: Sequence[torch.Tensor] = _aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, *unused_draws, None, *lengths, 0.0, self.is_causal, scale=self.scale
        )
        return gradients

    def __str__(self) -> str:
        return "cudnn_attention.backward"


def _aligned(x: torch.Tensor) -> torch.Tensor:
    *outer, last = x.stride()
    is_aligned = last == 1 and x.data_ptr() % 16 == 0 and all(n and n % 8 == 0 for n in outer)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)
