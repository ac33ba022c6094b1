"""A compiled module: the original in all but its call."""

from __future__ import annotations

import copy
import copyreg
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fuser_dist.frontend import dynamo

if TYPE_CHECKING:
    from fuser_dist.explain import CallExplanation, Explanation
    from fuser_dist.runtime.compiled import Compiled


class CompiledModule(nn.Module):
    """Shares the original's `__dict__` and derives from its class.

    So attributes, hooks, children and extra state are the original's, and a method that calls
    `self(...)`, such as a language model's `generate`, calls the compiled function.
    """

    __slots__ = ("_compiled",)
    _compiled: Any
    """A `Compiled`, which mypy would bind as a method."""

    def __init__(self, compiled: Compiled) -> None:
        original: Any = compiled.function
        object.__setattr__(self, "_compiled", compiled)
        object.__setattr__(self, "__dict__", vars(original))
        vars(object)["__class__"].__set__(self, _derived_from(original.__class__))

    def __init_subclass__(cls) -> None:
        """Hides the original's, which may register the class or want arguments."""

    @dynamo.untraced
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._compiled(*arguments, **keywords)

    @property
    def forward(self) -> Any:  # type: ignore[override]
        """Compiled too. As in eager, calling it runs none of this module's own hooks."""
        forward = self._compiled.function.forward
        return forward if torch.compiler.is_dynamo_compiling() else self._compiled.rebound(forward)

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation | CallExplanation:
        """What a call with these arguments would do. It changes nothing and needs no ranks."""
        return self._compiled.explain(*arguments, **keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """Parametrizations and FSDP derive from a module's class, and assign the result."""
        return type(self._compiled.function)

    def __getattr__(self, name: str) -> Any:
        if name == "_compiled":
            raise AttributeError(name)
        return getattr(self._compiled.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._compiled.function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._compiled.function, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        made = copyreg._reconstructor  # type: ignore[attr-defined]
        return made, (CompiledModule, object, None), {"compiled": self._compiled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledModule.__init__(self, state["compiled"])

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        twin = memo[id(self)] = object.__new__(CompiledModule)
        CompiledModule.__init__(twin, copy.deepcopy(self._compiled, memo))
        return twin


@cache
def _derived_from(kind: type) -> type:
    return type(kind.__name__, (CompiledModule, kind), {"__module__": kind.__module__})
