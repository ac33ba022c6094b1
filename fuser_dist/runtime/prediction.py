"""One call of a whole model without gradients, in which its parts run many times.

Its weights are taken not to change meanwhile but by ops that torch counts, as autocast takes them.
So each is cast once, and compared between the ranks once, and not in each of 200 denoising steps.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn


class Prediction:
    def __init__(self) -> None:
        self._casts: dict[Hashable, tuple[nn.Parameter, int, nn.Parameter]] = {}
        self._compared: dict[int, torch.Tensor] = {}

    def cast(self, weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        key, version = (id(weight), dtype), 0 if weight.is_inference() else weight._version
        if key not in self._casts or self._casts[key][1] != version:
            self._casts[key] = weight, version, nn.Parameter(weight.to(dtype), requires_grad=False)
        return self._casts[key][2]

    def has_compared(self, tensors: Sequence[torch.Tensor]) -> bool:
        """All the weights among these. If it has not, the caller is about to."""
        count = len(self._compared)
        self._compared.update((id(x), x) for x in tensors if type(x) is nn.Parameter)
        return len(self._compared) == count


current: ContextVar[Prediction | None] = ContextVar("prediction", default=None)


@contextmanager
def predicting() -> Iterator[None]:
    token = current.set(None if torch.is_grad_enabled() else Prediction())
    try:
        yield
    finally:
        current.reset(token)
