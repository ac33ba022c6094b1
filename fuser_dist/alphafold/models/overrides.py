"""Another `forward` for some of a model's small modules.

It comes from a derived class. Dynamo knows a `forward` in an instance by its identity, and would
trace each block of a stack anew.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import nn


class Override(nn.Module):
    def __reduce_ex__(self, protocol: object) -> Any:
        """The derived class has no name by which pickle could find it."""
        return _blank, type(self).__bases__, self.__getstate__()


class AsInTraining(Override):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Its children stay as they are."""
        was_training, self.training = self.training, True
        try:
            return super().forward(*arguments, **keywords)
        finally:
            self.training = was_training


class TorchsLayerNorm(Override):
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        """In float32, whatever the dtypes of the weights and of `x`."""
        weight, bias = (each if each is None else each.float() for each in (self.weight, self.bias))
        shape = self.normalized_shape
        return nn.functional.layer_norm(x.float(), shape, weight, bias, self.eps).to(x.dtype)


def override(module: Any, kind: type) -> None:
    if not isinstance(module, kind):
        module.__class__ = _derived(kind, module.__class__)


@cache
def _derived(kind: type, original: type) -> Any:
    return type(original.__name__, (kind, original), {"__module__": original.__module__})


def _blank(kind: type, original: type) -> Any:
    return object.__new__(_derived(kind, original))
