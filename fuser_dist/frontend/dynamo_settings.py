"""How Dynamo is to trace our frames: it guards all that it reads, and changes nothing itself."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses import fake_tensor

from fuser_dist.frontend.cached_calls import caches_honoured
from fuser_dist.frontend.numbers import numbers_as_in_python
from fuser_dist.frontend.parallel_styles import follows_dtensors_rules
from fuser_dist.frontend.placing import redistribution_as_placing
from fuser_dist.frontend.trace import fake_results_bounded
from fuser_dist.frontend.wholes import dtensors_to_the_mode

_SETTINGS = {
    # What Dynamo leaves unguarded by default, for speed.
    "assume_dunder_attributes_remain_unchanged": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_numpy_random_stream": True,
    # A number becomes an argument of the graph once it has changed.
    "allow_unspec_int_on_nn_module": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    # Reading a value breaks the graph.
    "capture_dynamic_output_shape_ops": False,
    "capture_scalar_outputs": False,
    # No frame is given up.
    "accumulated_recompile_limit": 1 << 30,
    "allow_empty_graphs": True,
    "recompile_limit": 1 << 30,
    # The collector is paused, and catches up by itself.
    "run_gc_after_compile": False,
    # Its marks for the profiler would take a tenth of a small call.
    "record_runtime_overhead": False,
}

_ARITHMETIC = {
    getattr(operator, name): name for name in ("add", "sub", "mul", "truediv", "matmul", "pow")
}

_is_converting = False


def is_ours() -> bool:
    """In code that Dynamo traces: whether it does so for us, and not for `torch.compile`."""
    return _is_converting


# Dynamo calls it while tracing, and guards nothing that it reads.
is_ours._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def our_settings() -> Iterator[None]:
    global _is_converting
    config, variables = torch._dynamo.config, torch._dynamo.variables
    static = True, torch._dynamo.utils.TensorStaticReason.PARAMETER
    patch = mock.patch.object
    with (
        config.patch({name: x for name, x in _SETTINGS.items() if hasattr(config, name)}),
        # Plans compare bytes, so sizes stay concrete. No setting says so and leaves numbers free.
        patch(variables.builder, "tensor_always_has_static_shape", lambda *_, **__: static),
        # These two would change the user's objects while tracing.
        patch(variables.nn_module, "initialize_lazy_module", _break_at_lazy_module),
        patch(variables.optimizer.OptimizerVariable, "_set_capturable", lambda *_: None),
        # To learn that ours is not among its backends, Dynamo would import them all.
        patch(torch._dynamo.convert_frame, "_is_registered_backend", lambda _: False, create=True),
        # It would time each trace's guards for its logs, after flushing the processor's caches.
        patch(torch._dynamo.guards, "profile_guard_manager", lambda *_: 0, create=True),
        fake_results_bounded(),
        caches_honoured(),
        numbers_as_in_python(),
        _segments_counted_from_the_front(),
        _break_at_mark_dirty(),
        _dataclasses_own_operators(),
        patch(variables.misc.TypingVariable, "reconstruct", _load_annotation),
        dtensors_to_the_mode(),
        redistribution_as_placing(follows_dtensors_rules),
        # Its advice is for users of `torch.compile`. `explain` tells of each break, and an op that
        # fails on fake tensors raises eager's error when it runs.
        patch(fake_tensor.log, "disabled", True),
        patch(variables.tensor.log, "disabled", True),
        patch(torch._dynamo.utils, "warn_once", lambda *_, **__: None),
    ):
        _is_converting = True
        try:
            yield
        finally:
            _is_converting = False


def _segments_counted_from_the_front() -> AbstractContextManager[Any]:
    """On fake tensors, `segment_reduce` gives a wrong shape for a negative axis."""
    variables: Any = torch._dynamo.variables
    call_function = variables.TorchInGraphFunctionVariable.call_function

    def call(self: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        if self.value is torch.segment_reduce and arguments and "axis" in keywords:
            ndim = arguments[0].var_getattr(tracer, "ndim").as_python_constant()
            axis = keywords["axis"].as_python_constant() % ndim
            keywords = keywords | {"axis": variables.ConstantVariable.create(axis)}
        return call_function(self, tracer, arguments, keywords)

    return mock.patch.object(variables.TorchInGraphFunctionVariable, "call_function", call)


def _break_at_mark_dirty() -> AbstractContextManager[Any]:
    """Torch 2.11 traces the call and ignores it, which gives a wrong gradient."""
    context: Any = torch._dynamo.variables.misc.AutogradFunctionContextVariable
    get = context.var_getattr

    def getting(self: Any, tracer: Any, name: str) -> Any:
        if name == "mark_dirty":
            raise torch._dynamo.exc.Unsupported("a custom function changes its argument")
        return get(self, tracer, name)

    return mock.patch.object(context, "var_getattr", getting)


def _dataclasses_own_operators() -> AbstractContextManager[Any]:
    """For `vector * tensor`, Dynamo would put a frozen dataclass into the graph, and fail."""
    variables: Any = torch._dynamo.variables
    frozen, tensor = variables.user_defined.FrozenDataClassVariable, variables.TensorVariable
    call_function = variables.BuiltinVariable.call_function

    def call(self: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        if self.fn in _ARITHMETIC and len(arguments) == 2:
            name, (left, right) = _ARITHMETIC[self.fn], arguments
            sides = (f"__{name}__", left, right), (f"__r{name}__", right, left)
            for method, owner, other in sides:
                is_mixed = isinstance(owner, frozen) and isinstance(other, tensor)
                if is_mixed and hasattr(owner.value, method):
                    result = owner.call_method(tracer, method, [other], {})
                    if result.python_type() is not type(NotImplemented):
                        return result
        return call_function(self, tracer, arguments, keywords)

    return mock.patch.object(variables.BuiltinVariable, "call_function", call)


def _load_annotation(variable: Any, codegen: Any) -> None:
    """A nested function that outlives a break is made again, with annotations like `int | None`."""
    codegen.append_output(codegen.create_load_const_unchecked(variable.value))


def _break_at_lazy_module(tracer: object, module: nn.Module, *_: object) -> None:
    if hasattr(module, "_initialize_hook"):
        raise torch._dynamo.exc.Unsupported("a lazy module makes its parameters")
