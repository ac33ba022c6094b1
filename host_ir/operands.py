"""What a kernel is called with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from host_ir.unroll import Window


class Operands(NamedTuple):
    """A launch's inputs and then its outputs, each a window of a tensor, or else all of it.

    A generated kernel needs only their addresses, which take a tenth as long to make as views.
    """

    bases: Sequence[torch.Tensor]
    windows: Sequence[Window | None]
    addresses: Sequence[int]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor]) -> Operands:
        return Operands(tensors, [None] * len(tensors), [each.data_ptr() for each in tensors])

    def tensors(self) -> list[torch.Tensor]:
        pairs = zip(self.bases, self.windows, strict=True)
        return [base if window is None else window.within(base) for base, window in pairs]


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor's memory, as a tensor that does not own it."""
    if not tensor.numel():
        return tensor
    address, size = tensor.data_ptr(), tensor.nbytes
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, size)
    return tensor.new_empty(0).set_(storage)
