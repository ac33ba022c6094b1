"""What a kernel is called with."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from host_ir.unroll import Window

_ALIGNMENT = 16


@dataclass(slots=True)
class Operands:
    """A launch's inputs and then its outputs, each a window of a tensor, or else all of it.

    A generated kernel needs only their addresses, which take a tenth as long to make as views.
    """

    bases: Sequence[torch.Tensor]
    windows: Sequence[Window | None]
    addresses: Sequence[int]
    replaceable: Collection[int] = ()
    """The places of the outputs that are all of a buffer with memory of its own."""

    @staticmethod
    def of(tensors: Sequence[torch.Tensor]) -> Operands:
        return Operands(tensors, [None] * len(tensors), [each.data_ptr() for each in tensors])

    def tensors(self) -> list[torch.Tensor]:
        pairs = zip(self.bases, self.windows, strict=True)
        return [base if window is None else window.within(base) for base, window in pairs]

    def adopt(self, place: int, output: torch.Tensor, tensor: torch.Tensor) -> bool:
        """Gives the `output` at a place the memory of a new tensor, if both lie alike."""
        is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
        if place not in self.replaceable or is_lazy or tensor.layout is not torch.strided:
            return False
        base, memory = self.bases[place], tensor.untyped_storage()
        address = memory.data_ptr()
        is_whole = memory.nbytes() == tensor.nbytes and address % _ALIGNMENT == 0
        is_new = all(x.untyped_storage().data_ptr() != address for x in self.bases)
        if not (is_whole and is_new and _lie_alike(tensor, output)):
            return False
        base.set_(memory, 0, base.shape, base.stride())
        return True


def _lie_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.device, a.dtype, a.shape) != (b.device, b.dtype, b.shape):
        return False
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or all(n == 1 or mine == theirs for n, mine, theirs in dims)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor's memory, as a tensor that does not own it."""
    if not tensor.numel():
        return tensor
    address, size = tensor.data_ptr(), tensor.nbytes
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, size)
    return tensor.new_empty(0).set_(storage)
