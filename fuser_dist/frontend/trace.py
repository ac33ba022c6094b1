"""Records the ATen calls that a function makes on fake tensors, above their decompositions.

This file holds the private names of torch that capture needs.
"""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

from fuser_dist.errors import Unsupported
from fuser_dist.ir.graph import Source

pytree = _pytree

_TORCH = str(Path(torch.__file__).parent)
_DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_READS_VALUES = (torch.Tensor.tolist, torch.Tensor.numpy)


@dataclass(frozen=True)
class Context:
    """The circumstances of one call, kept in its node's `meta`."""

    source: Source | None
    grad: bool
    autocast: torch.dtype | None


class Trace:
    """Stands fake tensors in for real ones, be they arguments or met along the way."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._mode = _fake_mode()
        self._fakes: dict[int, torch.Tensor] = {}
        self._reals: dict[int, torch.Tensor] = {}

    def fake(self, real: torch.Tensor) -> torch.Tensor:
        """A whole tensor like `real`, which may be a DTensor."""
        if id(real) not in self._fakes:
            shape, strides, dtype = real.shape, real.stride(), real.dtype
            with self._mode, _unrecorded():
                fake = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
                # Not a leaf, so that it may be updated in place as the real tensor may.
                if real.requires_grad:
                    fake = fake.requires_grad_() if real.is_leaf else fake.requires_grad_().clone()
            self._fakes[id(real)], self._reals[id(fake)] = fake, real
        return self._fakes[id(real)]

    def real(self, constant: torch.Tensor) -> torch.Tensor:
        """The tensor behind one of the graph's attributes."""
        if is_fake(constant) and id(constant) not in self._reals:
            raise Unsupported("a tensor was made in a way that cannot be captured")
        return self._reals.get(id(constant), constant)

    def record(
        self, function: Callable[[], Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor]
    ) -> fx.GraphModule:
        """The graph from `tensors` to the results of `function`."""

        def recorded(*fakes: torch.Tensor) -> list[torch.Tensor]:
            # The hooks of a checkpoint around this call must not see what the trace saves.
            own_hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x)
            with own_hooks, _Recorder(self), _checkpoints_inlined():
                # A result that is a real tensor is swapped like an argument.
                results = [torch.ops.aten.alias(x) for x in function()]
            _refuse_custom_functions([*results, *fakes])
            return results

        fakes = list(map(self.fake, tensors))
        with self._mode:
            return make_fx(recorded, pre_dispatch=True)(*fakes)


def is_tracing() -> bool:
    """Whether a function that is being captured has called this."""
    modes = range(torch._C._len_torch_function_stack())
    return any(isinstance(torch._C._get_function_stack_at(at), _Recorder) for at in modes)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_autocast(overload: OpOverload, device: torch.device) -> bool:
    """Whether autocast casts this op's operands."""
    key = f"Autocast{device.type.upper()}"
    return overload.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key))


@contextmanager
def outside_trace() -> Iterator[None]:
    """Within it, tensors are real and nothing is recorded."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def number_in(constant: torch.Tensor) -> Any:
    with outside_trace():
        return constant.item()


def decomposition(
    overload: OpOverload, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> fx.GraphModule | None:
    """What an op calls, from the tensors among its arguments, if autograd sees only those calls."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if not overload.has_kernel_for_dispatch_key(composite):
        return None
    leaves, structure = pytree.tree_flatten((arguments, keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors:
        return None

    def decomposed(*fakes: torch.Tensor) -> Any:
        given = iter(fakes)
        swapped = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        arguments, keywords = pytree.tree_unflatten(swapped, structure)
        with torch._C.DisableTorchFunction():
            return overload._op_dk(composite, *arguments, **keywords)

    with _fake_mode():
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in tensors
        ]
        try:
            module = make_fx(decomposed, pre_dispatch=True)(*fakes)
        except _DATA_DEPENDENT:
            return None
    return None if any(node.target is overload for node in module.graph.nodes) else module


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views, fake ones too."""
    return tensor.untyped_storage()._cdata


class _Recorder(TorchFunctionMode):
    """Sees each call as the user wrote it: swaps its real tensors, and notes its circumstances."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        source = _users_line(sys._getframe(1))
        if function is torch.Tensor.register_hook:
            raise Unsupported(f"a tensor's hook cannot be compiled, at {source}")
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            function = torch.Tensor.detach
        if function is torch.Tensor.__repr__:
            return function(*args)
        if function is torch._C._set_grad_enabled:
            # Torch 2.7's tracer would record the switch without making it.
            with torch._C.DisableTorchFunction():
                return function(*args)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._swap, (args, kwargs or {}))
        try:
            if function in _READS_VALUES:
                raise fake_tensor.DataDependentOutputException(function)
            result = function(*args, **kwargs)
        except _DATA_DEPENDENT:
            raise Unsupported(
                f"{function.__name__} needs a tensor's values to go on, at {source}. Shapes and "
                "branches cannot depend on data: use torch.where in place of a branch or a boolean "
                "mask, or do this outside the compiled function."
            ) from None
        # A conversion that has nothing to do returns its argument, gradient and all.
        unchanged = bool(args) and result is args[0] and function.__name__[-1] != "_"
        device = self._trace.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        context = Context(source, torch.is_grad_enabled() or unchanged, autocast)
        for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if "context" in node.meta:
                break
            node.meta["context"] = context
        return result

    def _swap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_fake(tensor) else self._trace.fake(tensor)


def _fake_mode() -> fake_tensor.FakeTensorMode:
    """Torch's cache of fake results would keep entries for every shape, for good."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False
    return mode


@contextmanager
def _unrecorded() -> Iterator[None]:
    with (
        disable_proxy_modes_tracing(),
        torch._C.DisableTorchFunction(),
        torch.set_grad_enabled(True),
    ):
        yield


@contextmanager
def _checkpoints_inlined() -> Iterator[None]:
    """Within a compiled function, the compiler decides what is computed again."""
    CheckpointFunction.apply = lambda function, _, *arguments: function(*arguments)  # type: ignore[method-assign,assignment,misc]
    try:
        yield
    finally:
        del CheckpointFunction.apply


def _refuse_custom_functions(tensors: Iterable[torch.Tensor]) -> None:
    """Tracing records the forward of an `autograd.Function`, and would drop its backward."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                name = step._forward_cls.__name__  # type: ignore[attr-defined]
                raise Unsupported(
                    f"{name} is a custom autograd.Function, whose backward cannot be compiled. "
                    "Call it outside the compiled function, or write it in ordinary ops."
                )
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]


def _users_line(frame: FrameType | None) -> Source | None:
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    if frame is None or Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        return None
    path, line = frame.f_code.co_filename, frame.f_lineno
    return Source(path, line, linecache.getline(path, line).strip())
