"""Shows Dynamo each DTensor as a whole tensor, since DTensor's own propagation refuses much that
we shard."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fuser_dist.frontend.parallel_styles import follows_dtensors_rules

# These concern a tensor as an object, or its place in autograd's graph, and not its elements.
ON_THE_OBJECT = {
    *("set_", "_lower_version_count_by_1", "resize_", "resize_as_", "data_ptr", "record_stream"),
    *("requires_grad_", "detach_", "retain_grad", "register_hook"),
    *("grad", "backward", "accumulate_grad_.default"),
}
_PYTHON_METHODS = frozenset(
    name for name, x in vars(torch.Tensor).items() if inspect.isfunction(x) and name[0] != "_"
)


class OnWholes(TorchFunctionMode):
    """Dynamo traces a mode along with the user's code. This one's then calls `call_on_wholes`."""


def call_on_wholes(function: Any, arguments: Any, keywords: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name not in ON_THE_OBJECT:
        arguments, keywords = _wholes(arguments), _wholes(keywords)
    if name in _PYTHON_METHODS and function is getattr(torch.Tensor, name):
        # As a function Dynamo would inline it, down to a `super()` that it cannot follow.
        return getattr(arguments[0], name)(*arguments[1:], **keywords)
    return function(*arguments, **keywords)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Only Dynamo's fake tensors get here: the backend takes this call out of the graph."""
    shape, strides = tensor.shape, tensor.stride()
    plain = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    # Not a leaf, so that it may be updated in place.
    return plain.requires_grad_().clone() if tensor.requires_grad else plain


@contextmanager
def dtensors_to_the_mode() -> Iterator[None]:
    """The mode is traced for all calls on DTensors, and for few others.

    Dynamo would leave out the functions that torch does not list, such as the one behind `F.pad`.
    And to trace the mode for each call on plain tensors would triple its time.
    """
    variables = torch._dynamo.variables
    functions = variables.torch.TorchInGraphFunctionVariable
    modes = variables.torch_function.TorchFunctionModeVariable
    is_listed, trace_mode = functions.torch_function_override_enabled, modes.call_torch_function

    def is_overridden(self: Any, tracer: Any, arguments: Any, keywords: Any) -> bool:
        if _dtensors([*arguments, *keywords.values()]):
            return variables.torch_function.can_dispatch_torch_function(tracer, arguments, keywords)
        return is_listed(self, tracer, arguments, keywords)

    def call(self: Any, tracer: Any, called: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        is_inlined = isinstance(called, variables.UserFunctionVariable)
        dtensors = _dtensors([*arguments, *keywords.values()])
        stays = follows_dtensors_rules(tracer, dtensors) if dtensors else not is_inlined
        if stays and isinstance(self.value, OnWholes):
            return called.call_function(tracer, list(arguments), keywords)
        return trace_mode(self, tracer, called, types, arguments, keywords)

    with (
        mock.patch.object(functions, "torch_function_override_enabled", is_overridden),
        mock.patch.object(modes, "call_torch_function", call),
    ):
        yield


def _dtensors(operands: Iterable[Any]) -> list[Any]:
    """Among Dynamo's variables."""
    found = []
    for x in (operand.realize() for operand in operands):
        if isinstance(x, torch._dynamo.variables.lists.BaseListVariable):
            found += _dtensors(x.items)
        elif getattr(x, "class_type", None) is DTensor:
            found.append(x)
    return found


def _wholes(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor):
        return whole(operand) if isinstance(operand, DTensor) else operand
    if not isinstance(operand, (tuple, list, dict)):
        return operand
    if type(operand) in (tuple, list):
        return type(operand)([_wholes(item) for item in operand])
    if type(operand) is dict:
        return {name: _wholes(item) for name, item in operand.items()}
    return operand
