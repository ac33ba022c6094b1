"""The table of translations, and how one is called.

A translation takes the `Call` and then the op's arguments as its schema lists them, with a `Term`
for each tensor. What it returns is broadcast and cast to the types that torch gives. It returns
None to leave a form of its op to ATen. It also serves the op's in-place and `out=` forms. The new
contents of running statistics follow the results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.trace import pytree
from fuser_dist.ir.graph import Value
from fuser_dist.ir.term import Term

Function = TypeVar("Function", bound=Callable[..., Any])

# These keywords show in the result's type, or change no value.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IMPLIED |= {"copy", "implicit", "sparse_grad"}


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    computes: bool
    """False if it only moves elements, which it can do for any dtype."""


TRANSLATIONS: dict[str, Translation] = {}
"""By `op.overload`, or by `op` for all its other overloads. Only ATen's have no namespace."""


def translates(names: str, computes: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(names.split(), Translation(function, computes)))
        return function

    return register


def translation_of(call: Call) -> Translation | None:
    name, overload = call.overload.__name__.split(".")
    name = name if name.startswith("__") else name.removesuffix("_")
    name = f"{call.overload.namespace}::{name}".removeprefix("aten::")
    translation = TRANSLATIONS.get(f"{name}.{overload}", TRANSLATIONS.get(name))
    if translation and translation.computes and not all(_is_real(x.dtype) for x in call.tensors):
        return None
    return translation


def translate(call: Call, arguments: Any, keywords: Any) -> list[Value] | None:
    if (translation := translation_of(call)) is None:
        return None
    named = call.named(pytree.tree_map_only(Value, call.term, (arguments, keywords)))
    schema = [each for each in call.overload._schema.arguments if not each.is_out]
    options = {each.name for each in schema if each.kwarg_only} - _IMPLIED
    results = translation.function(
        call,
        *(named[each.name] for each in schema if not each.kwarg_only),
        **{name: named[name] for name in options},
    )
    if results is None:
        return None
    build, listed = call.build, results if isinstance(results, list | tuple) else [results]
    hidden = call.written((arguments, keywords)) if call.has_hidden_writes else []
    return [
        build.broadcast(build.cast(x.value if isinstance(x, Term) else x, type.dtype), type.shape)
        for x, type in zip(listed, call.types + [x.type for x in hidden], strict=True)
    ]


def _is_real(dtype: torch.dtype) -> bool:
    return not dtype.is_complex and not (dtype.is_floating_point and dtype.itemsize == 1)
