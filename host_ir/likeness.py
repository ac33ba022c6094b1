"""Tells quickly whether tensors are like some earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards


class Likeness:
    """Of class, device, dtype, shape, strides and `requires_grad`. It keeps none of the tensors.

    Torch compares them in C++, thirty times as fast as Python can. Its answer is also no if the
    thread's dispatch keys have changed, as they do under autocast.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._count = len(tensors)
        shapes: Any = [list(x.shape) for x in tensors]
        strides: Any = [list(x.stride()) for x in tensors]
        guards = TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
        self._check = guards.check

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == self._count and self._check(*tensors)
