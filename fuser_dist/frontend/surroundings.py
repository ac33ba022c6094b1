"""What a function can read beside its arguments: a module's attributes, a closure, globals.

Tensors found here become inputs of the graph, and everything else is part of the cache key. So a
replaced parameter is picked up, `eval()` compiles again, and like modules share a compilation.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_MODULE_STATE = ("training", "_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IGNORED = frozenset(vars(nn.Module())) - {*_MODULE_STATE, *_MODULE_HOOKS}
_LIBRARIES = frozenset(["torch", "numpy", "fuser_dist", *sys.stdlib_module_names])
_MISSING = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """Any object as part of a key. Holding it keeps its address from being reused."""

    thing: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.thing is other.thing

    def __hash__(self) -> int:
        return id(self.thing)


class Wrapper:
    """A callable that reads nothing but what its `function` does."""

    function: Callable[..., Any]


class Surroundings:
    """One walk over all that `root` refers to. `unchanged` is quick enough for every call."""

    def __init__(self, root: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self._entries: list[tuple[dict[Any, Any], Hashable, object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._sizes: list[tuple[dict[Any, Any], int]] = []
        self._lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self._seen: dict[Identity, int] = {}
        self.key = self._describe(root, "")

    def unchanged(self) -> bool:
        for entries, key, expected in self._entries:
            if entries.get(key, _MISSING) is not expected:
                return False
        for entries, size in self._sizes:
            if len(entries) != size:
                return False
        return all(_contents(cell) is expected for cell, expected in self._cells) and all(
            len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))
            for now, then in self._lists
        )

    def restore(self) -> None:
        """Puts back what the walk found."""
        for entries, size in self._sizes:
            while len(entries) > size:
                entries.popitem()
        for entries, key, expected in self._entries:
            entries[key] = expected
        for cell, expected in self._cells:
            cell.cell_contents = expected
        for now, then in self._lists:
            now[:] = then

    def _describe(self, thing: object, name: str) -> Hashable:
        if isinstance(thing, _PLAIN):
            return repr(thing)
        if Identity(thing) in self._seen and not isinstance(thing, tuple):
            return self._seen[Identity(thing)]
        self._seen[Identity(thing)] = len(self._seen)
        match thing:
            case torch.Tensor():
                self.tensors.append(thing)
                self.names.append(name)
                return torch.Tensor
            case tuple() | list():
                if isinstance(thing, list):
                    self._lists.append((thing, tuple(thing)))
                items = (self._describe(item, f"{name}.{i}") for i, item in enumerate(thing))
                return type(thing), *items
            case dict():
                self._sizes.append((thing, len(thing)))
                return self._describe_entries(thing, thing, name)
            case types.MethodType():
                return self._describe((thing.__self__, thing.__func__), name)
            case Wrapper():
                return self._describe(thing.function, name)
            case functools.partial():
                return self._describe((thing.func, thing.args, thing.keywords), name)
            case types.FunctionType() if not _is_library(thing.__module__):
                return self._describe_function(thing)
            case nn.Module():
                self._sizes.append((vars(thing), len(vars(thing))))
                keys = [key for key in vars(thing) if key not in _IGNORED]
                forward = self._describe(type(thing).forward, name)
                return (
                    Identity(type(thing)),
                    forward,
                    self._describe_entries(vars(thing), keys, name),
                )
        if _holds_settings(thing):
            return Identity(type(thing)), self._describe(vars(thing), name)
        return Identity(thing)

    def _describe_function(self, function: Callable[..., Any]) -> Hashable:
        code, cells = function.__code__, function.__closure__ or ()
        self._cells += [(cell, _contents(cell)) for cell in cells]
        closure = tuple(map(self._describe, map(_contents, cells), code.co_freevars))
        used = [name for name in _global_names(code) if name in function.__globals__]
        defaults = self._describe((function.__defaults__, function.__kwdefaults__), "default")
        return code, closure, defaults, self._describe_entries(function.__globals__, used, "")

    def _describe_entries(
        self, entries: dict[Any, Any], keys: Iterable[Hashable], name: str
    ) -> Hashable:
        described = []
        for key in keys:
            self._entries.append((entries, key, entries[key]))
            path = name if key in _MODULE_STATE else f"{name}.{key}"
            described.append((key, self._describe(entries[key], path)))
        return tuple(described)


def _global_names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return list(
        dict.fromkeys([*code.co_names, *(n for each in inner for n in _global_names(each))])
    )


def _holds_settings(thing: object) -> bool:
    """Whether `thing` is an object of the user's own, such as a configuration."""
    if isinstance(thing, type | types.FunctionType | types.ModuleType):
        return False
    own = not _is_library(type(thing).__module__) or type(thing).__name__.endswith("Namespace")
    return hasattr(thing, "__dict__") and (own or dataclasses.is_dataclass(thing))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
