"""Dynamo in front: it interprets Python's bytecode, guards what that reads, replays what it writes,
and hands each graph of tensor ops to a backend.

We give CPython a frame callback of our own in place of `torch.compile`'s. That one leaves a frame
to Python for good, and tells nobody, after an error or eight recompilations. Ours reports each such
frame whenever it runs, and its settings apply to our frames alone.

Only this file and those that it reaches through `dynamo_settings`, `guards` and `traces` use
Dynamo's private names. Torch imports Dynamo on first use.
"""

from __future__ import annotations

import gc
import linecache
import re
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar
from unittest import mock

import torch
from torch import fx, nn
from torch._C._dynamo import eval_frame

from fuser_dist.frontend import traces
from fuser_dist.frontend.dynamo_settings import our_settings
from fuser_dist.frontend.guards import all_guarded, guard_global_hooks, idle_hooks_unguarded
from fuser_dist.frontend.modes import outside_dispatch_modes
from fuser_dist.frontend.sources import is_torchs, users_line_among
from fuser_dist.frontend.wholes import whole
from fuser_dist.ir.graph import Source

Function = TypeVar("Function", bound=Callable[..., Any])

_BRANCHES = re.compile(r"generic_jump|Data-dependent branching")
_READS_A_VALUE = re.compile(
    r"generic_jump|data.dependent|dynamic.shape|\.item\b|tolist|graph_break|builtin.*\bprint\b",
    re.IGNORECASE,
)

set_callback = eval_frame.set_eval_frame
"""Sets this thread's frame callback, or None, and returns the one before."""


@dataclass(frozen=True)
class Break:
    """A place at which Python, and not a graph, goes on."""

    what: str
    reason: str
    source: Source | None

    def __str__(self) -> str:
        return f"{self.what}{f' at {self.source}' if self.source else ''}\n  ({self.reason})"


@dataclass(frozen=True)
class Conversion:
    """What Dynamo made of one frame."""

    breaks: tuple[Break, ...]
    has_graph: bool
    only_reads: bool
    """Whether it changes nothing of Python's, and breaks for no more than a tensor's value."""


class Listener(Protocol):
    """The call that is under way."""

    left_to_python: dict[Hashable, Break]
    mesh: Any
    is_rehearsal: bool

    def converted(self, conversion: Conversion) -> None: ...

    def runs_in_python(self, why: Break) -> None: ...


class Callback:
    """CPython calls it with each frame that has no trace of this callback's whose guards hold."""

    def __init__(
        self,
        backend: type,
        listener: Callable[[], Listener | None],
    ) -> None:
        """A `backend` is made from a graph and examples, and sets the callback aside to run it."""
        _prepare()
        self._backend, self._listener = backend, listener
        self._has_graph = False
        self._convert = torch._dynamo.convert_frame.convert_frame_assert(self._compile, False)

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        outcome = torch._dynamo.types.ConvertFrameReturn
        if _is_never_traced(frame):
            return outcome()
        listener, kind = self._listener(), _kind_of(frame)
        assert listener is not None
        if _is_optimizers(frame.f_code):
            why = "torch's optimizers round differently when they are traced"
            listener.runs_in_python(Break("the optimizer runs in Python, op by op", why, None))
            return outcome(apply_to_code=False)
        if kind not in listener.left_to_python:
            if not _has_tensors(frame):
                listener.converted(Conversion((), has_graph=False, only_reads=False))
                _passed_over.add(frame.f_code)
                return outcome()
            numbers = traces.with_numbers_seen(frame.f_code, listener.mesh, listener.is_rehearsal)
            with compiling(), numbers:
                try:
                    result, conversion = self._trace(frame, cache_entry, frame_state)
                except Exception as error:
                    listener.left_to_python[kind] = _failure(frame.f_code, error)
                else:
                    listener.converted(conversion)
                    return result
        listener.runs_in_python(listener.left_to_python[kind])
        return outcome(apply_to_code=False)

    def _trace(self, frame: Any, cache_entry: Any, frame_state: Any) -> tuple[Any, Conversion]:
        reasons = torch._dynamo.utils.graph_break_reasons
        earlier, self._has_graph = len(reasons), False
        with (
            our_settings(),
            all_guarded() as writes,
            idle_hooks_unguarded(),
            _graphs_called_directly(self._backend),
            traces.adding_to(frame.f_code),
        ):
            result = self._convert(frame, cache_entry, torch._dynamo.hooks.Hooks(), frame_state)
        found = reasons[earlier:][-1:]
        del reasons[earlier:]
        if result.guarded_code is None:
            raise RuntimeError("a graph cannot be resumed after a break in a loop or a try block")
        only_reads = not writes and all(map(_is_harmless, found))
        return result, Conversion(tuple(map(_break, found)), self._has_graph, only_reads)

    def _compile(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self._has_graph = True
        guard_global_hooks()
        graph: Callable[..., Any] = self._backend(module, examples)
        return graph


_passed_over: set[types.CodeType] = set()


@contextmanager
def compiling() -> Iterator[None]:
    """Tracing patches torch, so one thread does it at a time.

    The garbage collector waits meanwhile: it would walk all of torch's objects again and again, for
    a quarter of the time.
    """
    with torch._dynamo.convert_frame.compile_lock, outside_dispatch_modes():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def untraced(function: Function) -> Function:
    """Keeps the callback from this function's own frame. Dynamo may still inline it."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def entry_for(function: Callable[..., Any]) -> Callable[..., Any]:
    """The frame with which a call starts. Functions of one code, or modules of one class, share it
    and so its traces."""
    kind: Any = type(function)
    return _entry(getattr(function, "__code__", kind))


@cache
def _entry(kind: Hashable) -> Callable[..., Any]:
    return types.FunctionType(_enter.__code__.replace(co_name="_enter"), globals())


def _enter(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    return function(*arguments, **keywords)


def show_all_frames() -> None:
    """Has CPython call the callback again for the frames that were not worth a trace."""
    while _passed_over:
        eval_frame.reset_code(_passed_over.pop())


def break_after(module: fx.GraphModule) -> Break | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return _break(reason) if reason and reason.graph_break else None


def is_wrapped_number(node: fx.Node) -> bool:
    """Dynamo passes a float that changes as a tensor, and takes its `item` in the graph."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


@cache
def _prepare() -> None:
    torch._dynamo.eval_frame.TorchPatcher.patch()
    torch._dynamo.allow_in_graph(whole)


def _graphs_called_directly(backend: type) -> AbstractContextManager[Any]:
    """Dynamo would wrap each in `disable`, which takes a fifteenth of a small call."""
    disable = torch._dynamo.decorators.disable

    def unless_ours(function: Any = None, *options: Any, **named: Any) -> Any:
        return function if isinstance(function, backend) else disable(function, *options, **named)

    return mock.patch.object(torch._dynamo.decorators, "disable", unless_ours)


def _is_never_traced(frame: Any) -> bool:
    code, rules = frame.f_code, torch._dynamo.trace_rules
    if code.co_name == "forward" and frame.f_globals.get("__name__", "").startswith("torch.nn."):
        # The layers of a loop that runs in Python are still compiled, one by one.
        return not issubclass(type(frame.f_locals.get("self")), nn.Module)
    return bool(
        torch._dynamo.bytecode_transformation.is_generator(code)
        or code in torch._dynamo.convert_frame.output_codes
        or code.co_name in ("__new__", "__setattr__", "<module>")
        # The garbage collector calls back into these at any moment.
        or frame.f_globals.get("__name__") in ("weakref", "_weakrefset")
        or rules.check(code)
    )


def _is_optimizers(code: types.CodeType) -> bool:
    return is_torchs(code.co_filename) and "/optim/" in code.co_filename


def _has_tensors(frame: Any) -> bool:
    """A helper that only handles numbers or text is not worth a trace."""
    convert = torch._dynamo.convert_frame
    if frame.f_code.co_name == "_enter":
        torch._dynamo.eval_frame.always_optimize_code_objects[frame.f_code] = True
    return bool(convert.has_tensor_in_frame(frame))


def _kind_of(frame: Any) -> Hashable:
    """A frame that could not be traced is tried again when its switches differ."""
    kinds: list[Any] = [x if type(x) is bool else type(x) for x in frame.f_locals.values()]
    return frame.f_code, *kinds


def _is_harmless(reason: Any) -> bool:
    """Whether Python does nothing at this break but read a value, or enter a frame that we see."""
    paths = [each.filename for each in reason.user_stack]
    in_layers = all("/nn/modules/" in path for path in paths if is_torchs(path))
    is_deeper = len(paths) > 1 and in_layers and users_line_among([(paths[-1], 0)]) is not None
    return is_deeper or bool(_READS_A_VALUE.search(reason.reason))


def _break(reason: Any) -> Break:
    source = users_line_among((each.filename, each.lineno) for each in reason.user_stack)
    text = "a branch on a tensor's value" if _BRANCHES.search(reason.reason) else reason.reason
    return Break("break", _summary(text), source)


def _failure(code: types.CodeType, error: Exception) -> Break:
    stack = [(each.filename, each.lineno) for each in getattr(error, "real_stack", None) or ()]
    source = users_line_among(stack)
    if source is None and not is_torchs(code.co_filename) and code.co_name != "_enter":
        text = linecache.getline(code.co_filename, code.co_firstlineno).strip()
        source = Source(code.co_filename, code.co_firstlineno, text)
    name = re.sub(r"torch_dynamo_resume_in_(.*)_at_\d+", r"the rest of \1", code.co_name)
    name = "the call" if name == "_enter" else name
    return Break(f"{name} runs in Python, op by op", _summary(str(error)), source)


def _summary(message: str) -> str:
    """Dynamo's headline and explanation, without its hints for users of `torch.compile`."""
    headline, *rest = [line.strip() for line in message.strip().splitlines()] or [""]
    explained = [line for line in rest if line.startswith("Explanation:")][:1]
    return "".join([headline, *(line.removeprefix("Explanation") for line in explained)])
