"""The compiler's own records as JSON. Reading it makes nothing but those records and torch's types.

Each object is a row: its kind, and then its text or the numbers of the earlier rows that it holds.
`Value("x", TensorType((4, 4), torch.float32))` is

    ["str", "x"], ["int", 4], ["tuple", 1, 1], ["torch", "float32"],
    ["fuser_dist.ir.graph:TensorType", 2, 3], ["fuser_dist.ir.graph:Value", 0, 4]

Equal objects share a row, unless they are known by identity. So equal records give equal text.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from importlib import import_module
from itertools import chain
from types import FunctionType
from typing import Any

import torch

PACKAGES = ("fuser_dist", "host_ir")

Row = tuple[Any, ...]

# Floats are text, since 0.0 equals -0.0 and a NaN equals nothing.
_AS_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex}
_AS_TEXT["device"] = torch.device
_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "frozenset": frozenset,
    "Size": torch.Size,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "partial": lambda items: partial(items[0], *items[1], **items[2]),
    "meta": lambda items: torch.empty_strided(items[0], items[1], dtype=items[2], device="meta"),
}


class NotPlain(Exception):
    """An object holds one that has no row."""


def dumps(record: object) -> str:
    writer = _Writer()
    writer.number_of(record)
    return json.dumps(writer.rows, separators=(",", ":"))


def loads(text: str) -> Any:
    made: list[Any] = []
    for kind, *parts in json.loads(text):
        if kind in ("NoneType", "bool", "int", "str"):
            made.append(parts[0])
        elif kind in _AS_TEXT:
            made.append(_AS_TEXT[kind](parts[0]))
        elif kind == "torch":
            made.append(getattr(torch, parts[0]))
        elif kind == "aten":
            made.append(operator.attrgetter(parts[0])(torch.ops.aten))
        elif kind == "ours":
            made.append(_ours(parts[0]))
        elif kind in _CONTAINERS:
            made.append(_CONTAINERS[kind]([made[number] for number in parts]))
        else:
            made.append(_constructor(kind)([made[number] for number in parts]))
    return made[-1]


class _Writer:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._numbers: dict[Hashable, int] = {}
        self._met: dict[int, tuple[int, object]] = {}
        """By id. It holds each object too, so that no other gets its id."""

    def number_of(self, x: Any) -> int:
        if met := self._met.get(id(x)):
            return met[0]
        row = self._row(x)
        has_identity = type(x).__hash__ in (None, object.__hash__, torch.Tensor.__hash__)
        number = self._numbers.setdefault(id(x) if has_identity else row, len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        self._met[id(x)] = number, x
        return number

    def _row(self, x: Any) -> Row:
        kind: Any = type(x)
        if kind in (tuple, list, frozenset, torch.Size):
            return kind.__name__, *map(self.number_of, x)
        if kind in (type(None), bool, int, str):
            return kind.__name__, x
        if (record := _record(kind)) is not None:
            name, fields = record
            return name, *[self.number_of(getattr(x, field)) for field in fields]
        if kind in (float, complex, torch.device):
            return kind.__name__, str(x)
        if kind in _OF_TORCH:
            return "torch", str(x).removeprefix("torch.")
        if kind is dict:
            return "dict", *map(self.number_of, chain.from_iterable(x.items()))
        if kind is partial:
            return "partial", *map(self.number_of, (x.func, x.args, x.keywords))
        if kind is torch.Tensor and x.is_meta and not x.requires_grad:
            return "meta", *map(self.number_of, (x.shape, x.stride(), x.dtype))
        if isinstance(x, torch._ops.OpOverload) and x.namespace == "aten":
            return "aten", x.__name__
        if isinstance(x, enum.Enum):
            return "ours", f"{_name_of(kind)}.{x.name}"
        if isinstance(x, type | FunctionType):
            return "ours", _name_of(x)
        raise NotPlain(f"a {kind.__name__}")


def _name_of(definition: type | FunctionType) -> str:
    """Of a class or a function that one of our modules defines."""
    name = f"{definition.__module__}:{definition.__qualname__}"
    if "<" in name or _ours(name) is not definition:
        raise NotPlain(name)
    return name


def _ours(name: str) -> Any:
    module, _, path = name.partition(":")
    if module.partition(".")[0] not in PACKAGES:
        raise NotPlain(name)
    return operator.attrgetter(path)(import_module(module))


@cache
def _record(kind: type) -> tuple[str, Iterable[str]] | None:
    """The name of a dataclass or a named tuple, and the fields that its constructor takes."""
    if dataclasses.is_dataclass(kind):
        return _name_of(kind), [field.name for field in dataclasses.fields(kind) if field.init]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _name_of(kind), kind._fields
    return None


@cache
def _constructor(name: str) -> Callable[[list[Any]], Any]:
    kind = _ours(name)
    if not isinstance(kind, type) or (record := _record(kind)) is None:
        raise NotPlain(name)
    fields = record[1]
    return lambda values: kind(**dict(zip(fields, values, strict=True)))
