"""Calls that have no translation become `Aten` nodes."""

from __future__ import annotations

from typing import Any

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.call import Call
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Aten
from fuser_dist.ir.ops.aten import PASSED, Operand
from fuser_dist.ir.ops.aten_rules import rule_of
from fuser_dist.ir.ops.formats import has_channels_last


def leave_to_aten(call: Call, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Value]:
    """The call's results, and then the new contents of what it writes."""
    overload, where = call.overload, call.build.source
    if overload.namespace in ("c10d", "_c10d_functional"):
        raise Unsupported(f"{overload} communicates, at {where}: compile single-device code")
    if overload.name().startswith("aten::as_strided"):
        raise Unsupported(f"{overload} depends on where its operand lies in memory, at {where}")
    operands: list[Value] = []
    places: list[Operand] = []

    def abstract(argument: object) -> object:
        if isinstance(argument, list | tuple):
            return [abstract(item) for item in argument]
        if isinstance(argument, torch.Generator):
            raise Unsupported(f"{overload} takes a generator, at {where}: use torch.manual_seed")
        if isinstance(argument, Value):
            operands.append(argument)
            places.append(Operand(len(places)))
            return places[-1]
        return argument

    given: Any = abstract(arguments), {name: abstract(x) for name, x in keywords.items()}
    written = tuple(place.position for place in call.written(given))
    seeded = torch.Tag.nondeterministic_seeded in overload.tags
    is_known = bool(rule_of(overload)) and not seeded
    is_channels_last = is_known and all(map(has_channels_last, call.tensors))
    spelled = _frozen(given[0]), _frozen(list(given[1].items()))
    op = Aten(overload, *spelled, written, seeded, is_channels_last)
    types = call.types + [operands[position].type for position in written] or [PASSED]
    name = overload.overloadpacket.__name__
    return list(
        call.build.emit(
            op, [*operands, call.randomness.seed()] if seeded else operands, types, name
        )
    )


def _frozen(nested: Any) -> Any:
    return tuple(map(_frozen, nested)) if isinstance(nested, list | tuple) else nested
