"""Records the ATen calls that a function makes on fake tensors, above their decompositions.

This file holds the private names of torch that capture needs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch import pyfunctorch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.sources import users_line, users_line_of
from fuser_dist.ir.graph import Source

pytree = _pytree

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE = (
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)
_READS_VALUES = (torch.Tensor.tolist, torch.Tensor.numpy)
MOST_FAKE_RESULTS = 4096
"""Nearly all those of a whole model."""


class NotCaptured(Unsupported):
    """A node of Dynamo's graph has to be left to torch."""

    def __init__(self, reason: str, node: fx.Node) -> None:
        super().__init__(reason)
        self.node = node


@dataclass(frozen=True)
class Context:
    """The circumstances of one call, kept in its node's `meta`."""

    source: Source | None
    grad: bool
    autocast: torch.dtype | None
    origin: fx.Node | None
    """The node of Dynamo's graph that made the call."""


class Trace:
    """Stands fake tensors in for real ones, be they arguments or met along the way."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.origin: fx.Node | None = None
        """The node of Dynamo's graph that is being run."""
        self.inner: fx.Node | None = None
        """The node being run, if `origin` holds graphs of its own."""
        self._saved: list[tuple[torch.Tensor, int, fx.Node | None]] = []
        self._mode = _fake_mode()
        self._fakes: dict[int, torch.Tensor] = {}
        self._reals: dict[int, torch.Tensor] = {}

    def fake(self, real: torch.Tensor) -> torch.Tensor:
        """A new, whole tensor like `real`, which may be a DTensor."""
        with torch._C.DisableTorchFunction():
            is_leaf = is_trained_leaf(real)
        with self._mode, _unrecorded():
            return _blank(real, self.device if real.is_meta else real.device, is_leaf)

    def constant(self, real: torch.Tensor) -> torch.Tensor:
        """The one fake for a tensor that is not an argument."""
        if id(real) not in self._fakes:
            self.stand_in([real], [self.fake(real)])
        return self._fakes[id(real)]

    def stand_in(self, reals: Sequence[torch.Tensor], fakes: Sequence[torch.Tensor]) -> None:
        """Has each fake used wherever its real tensor is met."""
        for real, fake in zip(reals, fakes, strict=True):
            self._fakes[id(real)], self._reals[id(fake)] = fake, real

    def real(self, constant: torch.Tensor) -> torch.Tensor:
        """The tensor behind one of the graph's attributes."""
        if is_fake(constant) and id(constant) not in self._reals:
            raise Unsupported("a tensor was made in a way that cannot be captured")
        return self._reals.get(id(constant), constant)

    def saver_of(self, fake: torch.Tensor) -> fx.Node | None:
        """The first node for whose backward autograd saved that memory before a write to it."""
        for saved, version, node in self._saved:
            if saved._version != version and storage_of(saved) == storage_of(fake):
                return node
        return None

    def record(
        self,
        function: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
        tensors: Sequence[torch.Tensor],
    ) -> fx.GraphModule:
        """The graph from `tensors` to the results of `function`."""

        def note_saved(tensor: torch.Tensor) -> None:
            with torch._C.DisableTorchFunction():
                self._saved.append((tensor, tensor._version, self.origin))

        def recorded(*fakes: torch.Tensor) -> list[torch.Tensor]:
            with _saving_to(note_saved), _Recorder(self):
                # A result that is a real tensor is swapped like an argument.
                return [torch.ops.aten.alias(x) for x in function(fakes)]

        fakes = list(map(self.fake, tensors))
        with _modes_kept(), self._mode:
            return make_fx(recorded, pre_dispatch=True)(*fakes)


@contextmanager
def fake_results_bounded() -> Iterator[None]:
    """Torch caches them, so that like layers are traced faster. But it would keep them for
    every shape, for good."""
    cache = fake_tensor.FakeTensorMode.cache
    try:
        yield
    finally:
        for oldest in list(cache)[:-MOST_FAKE_RESULTS]:
            del cache[oldest]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_trained_leaf(tensor: torch.Tensor) -> bool:
    """Never under `no_grad`, where to ask a view that has been written to would raise."""
    return torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its elements, or its tile's, lie in strided memory of its own."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if dispatches and not isinstance(tensor, DTensor | fake_tensor.FakeTensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def modes() -> tuple[object, ...]:
    """The state of torch on which a trace or its kernels depend."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch._C._get_deterministic_algorithms(),
        torch.get_default_dtype(),
    )


def attention_backends() -> tuple[object, ...]:
    """Torch's choice among them decides how the result of its attention lies in memory."""
    cuda = torch.backends.cuda
    switches = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    are_enabled = (each() for each in (*switches, cuda.math_sdp_enabled))
    return *are_enabled, *torch._C._get_sdp_priority_order()


def is_transformed() -> bool:
    """Whether forward-mode differentiation or one of `torch.func`'s transforms is under way."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack()


@contextmanager
def transforms_ended_on_error() -> Iterator[None]:
    """A graph starts and ends a transform of `torch.func` by nodes of their own."""
    functorch: Any = torch._C._functorch
    depth = functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    except BaseException:
        # Torch 2.11's own function for this ends each of them twice.
        while functorch.get_dynamic_layer_stack_depth() > depth:
            kind = functorch.peek_interpreter_stack().key().name.lower()
            getattr(functorch, f"_{kind}_decrement_nesting")()
        raise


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
    if not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), composite):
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

    with _fake_mode(), _saving_to(lambda _: None):
        # Some ops choose their parts by whether a gradient is wanted.
        fakes = [_blank(x, x.device, is_leaf=False) for x in tensors]
        try:
            module = make_fx(decomposed, pre_dispatch=True)(*fakes)
        except NEEDS_VALUES:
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
        origin = self._trace.origin
        node = self._trace.inner or origin
        source = users_line_of(node) if node else users_line(sys._getframe(1))
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            function = torch.Tensor.detach
        if function is torch.Tensor.__repr__:
            return function(*args)
        if function is torch._C._set_grad_enabled:
            # Torch 2.7's tracer would record the switch without making it.
            with torch._C.DisableTorchFunction():
                return function(*args)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._swap, (args, kwargs or {}))
        if function in _READS_VALUES:
            raise fake_tensor.DataDependentOutputException(function)
        result = function(*args, **kwargs)
        # A conversion that has nothing to do returns its argument, gradient and all.
        unchanged = bool(args) and result is args[0] and function.__name__[-1] != "_"
        device = self._trace.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        context = Context(source, torch.is_grad_enabled() or unchanged, autocast, origin)
        for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if "context" in node.meta:
                break
            node.meta["context"] = context
        return result

    def _swap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_fake(tensor) else self._trace.constant(tensor)


class _Computed(torch.autograd.Function):
    """Makes a fake the result of an op, so that it may be updated in place like its tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        return tensor.detach()


def _blank(like: torch.Tensor, device: torch.device, is_leaf: bool) -> torch.Tensor:
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    if not like.requires_grad:
        return blank
    if is_leaf:
        return blank.requires_grad_()
    computed: torch.Tensor = _Computed.apply(blank, torch.empty((), requires_grad=True))
    return computed


def _saving_to(note: Callable[[torch.Tensor], None]) -> AbstractContextManager[None]:
    """The hooks of a checkpoint around the call must not see what a trace saves for backward."""
    return torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)


def _fake_mode() -> fake_tensor.FakeTensorMode:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def _unrecorded() -> Iterator[None]:
    with (
        disable_proxy_modes_tracing(),
        torch._C.DisableTorchFunction(),
        torch.set_grad_enabled(True),
    ):
        yield


@contextmanager
def _modes_kept() -> Iterator[None]:
    """A function may switch these for good, and tracing it must not."""
    kept = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for device, enabled, dtype in kept:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
