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

    def adopt(self, place: int, tensor: torch.Tensor) -> bool:
        """Gives an output the memory of a new tensor, in place of a copy, if both lie alike."""
        is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
        if place not in self.replaceable or is_lazy or tensor.layout is not torch.strided:
            return False
        base, window, memory = self.bases[place], self.windows[place], tensor.untyped_storage()
        output = base if window is None else window.within(base)
        is_whole = memory.nbytes() == tensor.nbytes and memory.data_ptr() % _ALIGNMENT == 0
        is_new = all(x.untyped_storage().data_ptr() != memory.data_ptr() for x in self.bases)
        if not (is_whole and is_new and _layout(tensor) == _layout(output)):
            return False
        base.set_(memory, 0, base.shape, base.stride())
        return True


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = [step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    return tensor.device, tensor.dtype, tensor.shape, strides


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor's memory, as a tensor that does not own it."""
    if not tensor.numel():
        return tensor
    address, size = tensor.data_ptr(), tensor.nbytes
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, size)
    return tensor.new_empty(0).set_(storage)
