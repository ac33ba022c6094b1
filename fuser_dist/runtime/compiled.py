"""`compile`: a function whose tensor ops run as graphs that we have compiled."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from fuser_dist.explain import CallExplanation, Explanation
from fuser_dist.frontend import dynamo
from fuser_dist.frontend.dynamo_settings import is_ours
from fuser_dist.frontend.placing import place
from fuser_dist.runtime import calling
from fuser_dist.runtime.invocation import History
from fuser_dist.runtime.module import CompiledModule
from fuser_dist.runtime.tracing import Options


class Compiled:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self._history = History()

    @dynamo.untraced
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not is_ours():
                # `torch.compile` is to call us, and not to compile our function itself.
                torch._dynamo.graph_break()
            return self.function(*arguments, **keywords)
        if calling.is_within_call():
            return self.function(*arguments, **keywords)
        return calling.call(self.function, arguments, keywords, self.options, self._history)

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation | CallExplanation:
        """What a call with these arguments would do. It changes nothing and needs no ranks."""
        return calling.rehearse(self.function, arguments, keywords, self.options, self._history)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """As a method."""
        if instance is None:
            return self
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self, instance)
        return self.rebound(types.MethodType(self.function, instance))

    def rebound(self, function: Callable[..., Any]) -> Compiled:
        """Another function, which counts as the same one from call to call."""
        rebound = Compiled(function, self.options)
        rebound._history = self._history
        return functools.update_wrapper(rebound, function, updated=())  # type: ignore[return-value]

    def __reduce__(self) -> Any:
        return Compiled, (self.function, self.options)


@overload
def compile(  # type: ignore[overload-overlap]
    f: nn.Module, *, strategy: str = ..., memory_limit: int | None = ..., transport: str = ...
) -> CompiledModule: ...
@overload
def compile(
    f: Callable[..., Any],
    *,
    strategy: str = ...,
    memory_limit: int | None = ...,
    transport: str = ...,
) -> Compiled: ...
def compile(
    f: Callable[..., Any],
    *,
    strategy: str = "auto",
    memory_limit: int | None = None,
    transport: str = "auto",
) -> Compiled | CompiledModule:
    """Compiles a single-device module, method or function, to run on its arguments' mesh.

    It takes and returns DTensors; a plain tensor or parameter counts as replicated. With no DTensor
    it runs on one device and returns plain tensors.

    `strategy` is how products are distributed: auto, gather, ring, broadcast or all_to_all.
    `memory_limit` is the bytes that a rank may hold beyond the arguments. With
    `transport="symmetric"`, all-to-alls, rings and broadcasts go through torch's symmetric memory.
    """
    if not callable(f):
        raise TypeError(f"compile takes a module or a function, not {type(f).__name__}")
    options = Options(strategy, memory_limit, transport)
    if isinstance(f, CompiledModule | Compiled):
        f = f._compiled.function if isinstance(f, CompiledModule) else f.function
    if isinstance(f, nn.Module):
        return CompiledModule(Compiled(f, options))
    return functools.update_wrapper(Compiled(f, options), f, updated=())  # type: ignore[return-value]


_placed = Compiled(place, Options())


@dynamo.untraced
def shard(x: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """`x` with these placements. A plain tensor counts as replicated.

    Outside a compiled function it returns a DTensor. Inside one it pins a value's sharding, and
    what is made from replicated inputs for that value alone is computed tile by tile.
    """
    placed: torch.Tensor = _placed(x, mesh, placements)
    return placed
