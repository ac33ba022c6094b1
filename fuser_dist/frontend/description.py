"""A stretch and its arguments as text, by which a capture of them is found on disk.

There is none if the stretch calls anything but torch's own functions, or if one of those is
patched: no text would show that a user's function has changed.
"""

from __future__ import annotations

import builtins
import hashlib
import inspect
import math
import operator
import types
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.attention
from torch import fx
from torch.distributed.tensor import DTensor

from fuser_dist.frontend.sources import is_torchs, users_line_of
from fuser_dist.frontend.stretch import CONSTANTS, Stretch, name_of
from fuser_dist.frontend.trace import attention_backends, is_trained_leaf, modes

_NAMESPACES = (
    *(torch, torch.Tensor, torch.nn.functional, torch._C, torch._C._nn, torch.amp.autocast_mode),
    *(torch.nn.attention, operator, math, builtins),
)
_FUNCTIONS = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_OP_NAMES = {*dir(torch._C._VariableFunctions), *dir(torch._C.TensorBase), *dir(torch._C._nn)}
_OPS = [
    (home, name)
    for home in (torch, torch.Tensor, torch.nn.functional, torch._C._nn)
    for name, x in inspect.getmembers(home, callable)
    if name.strip("_") in _OP_NAMES and not inspect.isclass(x)
]


class _Indescribable(Exception):
    pass


def describe(stretch: Stretch, arguments: Sequence[Any]) -> str | None:
    """With the state of torch that a trace depends on."""
    try:
        inputs = [
            (node.name, _argument(x)) for node, x in zip(stretch.inputs, arguments, strict=True)
        ]
        nodes = list(map(_node, stretch.nodes))
        outputs = _operands(stretch.outputs)
        ops = _digest_of_ops(tuple(getattr(home, name) for home, name in _OPS))
    except _Indescribable:
        return None
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, attention_backends()
    return repr((inputs, nodes, outputs, modes(), libraries, ops))


@lru_cache(1)
def _digest_of_ops(functions: tuple[Any, ...]) -> str:
    """Torch's functions call each other, so a patch of any one may change a trace."""
    return hashlib.sha256(" ".join(map(_original_name, functions)).encode()).hexdigest()


def _node(node: fx.Node) -> tuple[Any, ...]:
    operands = _operands((node.args, node.kwargs))
    return node.name, node.op, _function(node), operands, users_line_of(node)


def _function(node: fx.Node) -> str:
    name = name_of(node)
    function = getattr(torch.Tensor, name, None) if node.op == "call_method" else node.target
    if function is torch.ops.fuser_dist.place:
        return name
    for home in _NAMESPACES:
        if getattr(home, name, None) is function:
            return f"{home.__name__}.{name} is {_original_name(function)}"
    raise _Indescribable


def _original_name(function: Any) -> str:
    """Of a function that is written in C, or is torch's own."""
    if not isinstance(function, _FUNCTIONS):
        raise _Indescribable
    in_python = filter(inspect.isfunction, (function, inspect.unwrap(function)))
    if not all(is_torchs(each.__code__.co_filename) for each in in_python):
        raise _Indescribable
    return function.__name__


def _operands(operands: Any) -> Any:
    """A node's text is its name."""
    return fx.node.map_aggregate(operands, lambda x: x if isinstance(x, fx.Node) else _constant(x))


def _argument(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return _constant(x)
    training = x.requires_grad, is_trained_leaf(x)
    return x.shape, x.stride(), x.dtype, x.device, training, isinstance(x, DTensor)


def _constant(x: Any) -> Any:
    if type(x) is not float and type(x) not in CONSTANTS:
        raise _Indescribable
    return x
