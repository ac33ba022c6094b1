"""The table of ops, and how a call of one is recorded."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fuser_dist.errors import FuserError
from fuser_dist.frontend.sources import users_line
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.tensor_view import CURRENT_CALL, Call, Number, TensorView, Val, values_in

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}

_TAKE_FLOAT4 = """broadcast broadcast_in_dim cast cat expand gather index_select permute reshape
scaled_mm segment_set select set shape size slice squeeze stride_order take_along_axis"""
"""These decode 4-bit floats, or only move them. Any other op would compute on their codes."""


class Operators:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"fd.ops.{name} is not supported: see docs/nvfuser.md")
        return OPS[name]

    def __dir__(self) -> list[str]:
        return list(OPS)


def op(function: Function, name: str | None = None) -> Function:
    """Registers it under its name, less a trailing underscore. Only calls through the table are
    recorded, so that one op can be made of others."""
    name = name or function.__name__.removesuffix("_")
    signature = inspect.signature(function)

    @functools.wraps(function)
    def recorded(*arguments: Any, **keywords: Any) -> Any:
        call = Call(f"ops.{name}", (), {}, users_line(sys._getframe(1)))
        token = CURRENT_CALL.set(call)
        try:
            named = {keyword: _plain(x) for keyword, x in keywords.items()}
            bound = signature.bind(*map(_plain, arguments), **named)
            call.arguments, call.keywords = _spelling(bound)
            has_float4 = any(x.type == float4.CODE for x in values_in([arguments, keywords]))
            if has_float4 and name not in _TAKE_FLOAT4.split():
                raise FuserError("it takes no 4-bit floats: cast them to Float first")
            returned = function(*bound.args, **bound.kwargs)
        except (FuserError, TypeError) as error:
            error.args = (f"fd.ops.{name}: {error}",)
            raise
        finally:
            CURRENT_CALL.reset(token)
        call.results = returned if isinstance(returned, list | tuple) else [returned]
        return returned

    OPS[name] = recorded
    return function


def _plain(argument: Any) -> Any:
    """A copy that its user cannot change later, and that can be printed."""
    if isinstance(argument, list | tuple | range):
        return list(map(_plain, argument))
    if isinstance(argument, np.number | np.bool_):
        return argument.item()
    if argument is None or isinstance(argument, Val | Number | DataType):
        return argument
    raise TypeError(f"a {type(argument).__name__} is not a value of a definition, nor a number")


def _spelling(bound: inspect.BoundArguments) -> tuple[list[Any], dict[str, Any]]:
    """The leading operands by position, and the rest by keyword unless they are the defaults."""
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for name, given in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if given is parameter.default:
            continue
        is_tensor = parameter.annotation in ("TensorView", "TensorView | None")
        if is_tensor and not isinstance(given, TensorView):
            raise TypeError(f"{name} must be a tensor, not {type(given).__name__}")
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments += given
        elif isinstance(given, Val) and parameter.default is parameter.empty and not keywords:
            arguments.append(given)
        else:
            keywords[name] = given
    return arguments, keywords
