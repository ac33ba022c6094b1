"""`compile`: a function that is compiled for each signature with which it is called."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, overload

import torch
from torch import nn

from fuser_dist.explain import Explanation
from fuser_dist.frontend.surroundings import Surroundings, Wrapper
from fuser_dist.frontend.trace import is_tracing
from fuser_dist.runtime.bound import Bound
from fuser_dist.runtime.signature import modes, signature_of
from fuser_dist.runtime.tracing import Invocation, Options

MOST_COMPILATIONS = 64

_shared: OrderedDict[Hashable, Bound] = OrderedDict()
"""By all that a function can read but its tensors' values, so like modules compile once."""


class Compiled(Wrapper):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self._surroundings: Surroundings | None = None
        self._is_new = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_tracing():
            return self.function(*arguments, **keywords)
        invocation, bound = self._bind(arguments, keywords)
        result = bound(invocation, self._is_new)
        self._is_new = False
        return result

    def explain(self, *arguments: Any, **keywords: Any) -> Explanation:
        """What a call with these arguments would do. Nothing runs."""
        return Explanation(self._bind(arguments, keywords)[1].executable.compilation)

    def __reduce__(self) -> Any:
        return Compiled, (self.function, self.options)

    def _bind(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Invocation, Bound]:
        if self._surroundings is None or not self._surroundings.unchanged():
            self._surroundings = Surroundings(self.function)
            self._key = _Hashed(self._surroundings.key)
        invocation = Invocation(self.function, self._surroundings, arguments, keywords)
        signatures = tuple(map(signature_of, invocation.tensors))
        key = self._key, invocation.given.key, invocation.repeats, signatures, modes(), self.options
        if (bound := _shared.pop(key, None)) is None:
            is_trained = torch.is_grad_enabled()  # Leaving inference mode switches it on.
            with torch.inference_mode(False), torch.set_grad_enabled(is_trained):
                bound = Bound(invocation, self.options)
        _shared[key] = bound
        if len(_shared) > MOST_COMPILATIONS:
            _shared.popitem(last=False)
        return invocation, bound


class _Hashed:
    """A large key whose hash is worked out once."""

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Hashed) or self._hash != other._hash:
            return False
        if self._key is not other._key and self._key == other._key:
            self._key = other._key
        return self._key is other._key


class CompiledModule(nn.Module):
    """Has the module's own parameters, buffers and children, under their own names."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(module)[name] for name in shared})
        vars(self).update(original=module, compiled=Compiled(module, options))
        self.training = module.training

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return vars(self)["compiled"](*arguments, **keywords)

    def explain(self, *arguments: Any, **keywords: Any) -> Explanation:
        """What a call with these arguments would do. Nothing runs."""
        explanation: Explanation = vars(self)["compiled"].explain(*arguments, **keywords)
        return explanation

    def train(self, mode: bool = True) -> CompiledModule:
        vars(self)["original"].train(mode)
        self.training = mode
        return self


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
    """Compiles a single-device module or function, to run on its arguments' mesh.

    It takes and returns DTensors; a plain tensor or parameter counts as replicated. With no DTensor
    it runs on one device and returns plain tensors.

    `strategy` is how products are distributed: auto, gather, ring, broadcast or all_to_all.
    `memory_limit` is the bytes that a rank may hold beyond the arguments. With
    `transport="symmetric"`, rings and broadcasts go through torch's symmetric memory.
    """
    if not callable(f):
        raise TypeError(f"compile takes a module or a function, not {type(f).__name__}")
    options = Options(strategy, memory_limit, transport)
    if isinstance(f, nn.Module):
        return CompiledModule(f, options)
    return functools.update_wrapper(Compiled(f, options), f, updated=())  # type: ignore[return-value]
