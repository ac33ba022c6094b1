"""Runs a program on one rank. Its steps are worked out once, so a call is a list of closures."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from host_ir.communication.communicator import Communicator
from host_ir.integers import evaluate
from host_ir.operands import Operands
from host_ir.program import Event, Free, Program, Wait
from host_ir.unroll import Allocation, Call, Step, Transfer, Window, unroll, window

Frame = dict[Any, Any]
"""One call's state: each live buffer's tensor, and how to wait for each event in flight."""

Action = Callable[[Frame], None]


class Evaluator:
    def __init__(
        self, program: Program, communicator: Communicator, device: torch.device | str
    ) -> None:
        if program.mesh.shape != communicator.mesh.shape:
            raise ValueError(
                f"{program.name} is for a mesh of {program.mesh.shape}, "
                f"not {communicator.mesh.shape}"
            )
        bindings = program.mesh.bindings(communicator.rank)
        self._name = program.name
        self._communicator = communicator
        self._device = torch.device(device)
        self._arguments = [window(view, bindings) for view in program.arguments]
        self._sizes = [evaluate(view.buffer.size, bindings) for view in program.arguments]
        self._is_padded = [
            n > view.stop for n, view in zip(self._sizes, self._arguments, strict=True)
        ]
        self._results = [window(view, bindings) for view in program.results]
        self._kernels: dict[Hashable, Callable[[Operands], None]] = {}
        self._is_connected = False
        self.steps = unroll(program, communicator.rank)
        self.actions = [self._bind(step) for step in self.steps]

    def __call__(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        """Empties `arguments`, so that freeing one can release its memory."""
        frame = self.enter(arguments)
        if not self._is_connected:
            transfers = [step for step in self.steps if isinstance(step, Transfer)]
            self._communicator.connect(transfers, self._device)
            self._is_connected = True
        try:
            if torch.autograd._profiler_enabled():
                self._run_named(frame)
            else:
                for action in self.actions:
                    action(frame)
        except BaseException:
            # The buffers are about to be freed, and collectives may still be using them.
            for event in [key for key in frame if isinstance(key, Event)]:
                frame.pop(event)()
            raise
        return self.leave(frame)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of this rank's arguments."""
        return [view.shape for view in self._arguments]

    def conform(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The arguments, each copied if its memory is not as the program reads it."""
        return list(map(_conformed, arguments, self._arguments, self._sizes, self._is_padded))

    def enter(self, arguments: list[torch.Tensor]) -> Frame:
        if len(arguments) != len(self._arguments):
            raise ValueError(
                f"{self._name} takes {len(self._arguments)} tensors, not {len(arguments)}"
            )
        frame = {}
        for view, tensor in zip(self._arguments, arguments, strict=True):
            if not _fits(tensor, view):
                raise ValueError(
                    f"{self._name} takes {view.buffer.name} as {view.buffer.dtype} {view.shape} "
                    f"with strides {view.strides}, not {tensor.dtype} {tuple(tensor.shape)} "
                    f"with strides {tensor.stride()}"
                )
            frame[view.buffer] = tensor
        arguments.clear()
        return frame

    def leave(self, frame: Frame) -> list[torch.Tensor]:
        # Autograd forbids in-place updates of a custom function's results if they are views.
        return [view.within(frame[view.buffer]).detach() for view in self._results]

    def _run_named(self, frame: Frame) -> None:
        with torch.profiler.record_function(self._name):
            for step, action in zip(self.steps, self.actions, strict=True):
                if isinstance(step, Call | Transfer):
                    with torch.profiler.record_function(step.name):
                        action(frame)
                else:
                    action(frame)

    def _bind(self, step: Step) -> Action:
        match step:
            case Allocation(buffer, size):
                dtype, device = buffer.dtype, self._device

                def allocate(frame: Frame) -> None:
                    frame[buffer] = torch.empty(size, dtype=dtype, device=device)

                return allocate
            case Free(buffer):
                return lambda frame: frame.__delitem__(buffer)
            case Call():
                return self._bind_call(step)
            case Transfer():
                return self._bind_transfer(step)
            case Wait(event):
                return lambda frame: frame.pop(event)()

    def _bind_call(self, call: Call) -> Action:
        views = call.inputs + call.outputs
        layouts = tuple((view.buffer.dtype, view.shape, view.strides) for view in views)
        key = id(call.kernel), call.arguments, layouts
        if key not in self._kernels:
            self._kernels[key] = call.kernel.bind(call.arguments)
        kernel = self._kernels[key]
        buffers = [view.buffer for view in views]
        offsets = [view.offset * view.buffer.dtype.itemsize for view in views]
        # An argument that is used as it was given needs no view of its own.
        windows = [None if view in self._arguments else view for view in views]

        def launch(frame: Frame) -> None:
            bases = list(map(frame.__getitem__, buffers))
            addresses = list(map(operator.add, map(torch.Tensor.data_ptr, bases), offsets))
            kernel(Operands(bases, windows, addresses))

        return launch

    def _bind_transfer(self, transfer: Transfer) -> Action:
        start, event = self._communicator.start, transfer.event
        views = [
            Window(each.buffer, (max((s.stop for s in each.slices.values()), default=0),), (1,), 0)
            for each in (transfer.source, transfer.destination)
        ]

        def communicate(frame: Frame) -> None:
            frame[event] = start(transfer, *(view.within(frame[view.buffer]) for view in views))

        return communicate


def _conformed(tensor: torch.Tensor, view: Window, size: int, is_padded: bool) -> torch.Tensor:
    """A tensor that was moved may have lost the padding at the end of its buffer."""
    is_short = is_padded and (
        not tensor.storage_offset() and tensor.untyped_storage().nbytes() < size * tensor.itemsize
    )
    is_plain = not (is_short or tensor.is_conj() or tensor.is_neg())
    if (
        is_plain and (tensor.stride() == view.strides or _fits(tensor, view))
    ) or tensor.shape != view.shape:
        return tensor
    copy = tensor.new_empty(size).as_strided(view.shape, view.strides)
    distinct = tuple(slice(None if stride else 1) for stride in view.strides)
    copy[distinct] = tensor[distinct]
    return copy


def _fits(tensor: torch.Tensor, view: Window) -> bool:
    if tensor.dtype != view.buffer.dtype or tensor.shape != view.shape:
        return False
    if tensor.stride() == view.strides or 0 in view.shape:
        return True
    dims = zip(view.shape, view.strides, tensor.stride(), strict=True)
    return all(extent == 1 or wanted == given for extent, wanted, given in dims)
