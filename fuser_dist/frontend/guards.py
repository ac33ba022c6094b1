"""Adds the guards without which a trace could run where it does not hold, and drops idle ones."""

from __future__ import annotations

import enum
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch


@contextmanager
def all_guarded() -> Iterator[list[Any]]:
    """Yields a list for the objects from before the frame that its new bytecode will change."""
    builder, effects = torch._dynamo.variables.builder, torch._dynamo.side_effects.SideEffects
    wrap, generate = builder.VariableBuilder._wrap, effects.codegen_update_mutated
    objects = torch._dynamo.variables.UserDefinedObjectVariable
    get, written = objects.var_getattr, list[Any]()
    classes = torch._dynamo.variables.UserDefinedClassVariable
    get_of_class = classes.var_getattr
    inliner = torch._dynamo.symbolic_convert.InliningInstructionTranslator
    inline, methods = inliner.inline_call, set[tuple[type, Any]]()

    def wrapping(self: Any, value: Any) -> Any:
        return _read_in_full(self, value, wrap(self, value))

    def generating(self: Any, *arguments: Any, **keywords: Any) -> Any:
        written.extend(filter(_was_there, self._get_modified_vars()))
        _guard_distinct(self, written)
        for variable in written:
            # A dict that loses a key is filled anew, with the keys that it had when it was traced.
            if getattr(variable, "should_reconstruct_all", False):
                variable.install_dict_keys_match_guard()
        return generate(self, *arguments, **keywords)

    def getting(self: Any, tracer: Any, name: str) -> Any:
        _guard_not_shadowed(self, name)
        return get(self, tracer, name)

    def getting_of_class(self: Any, tracer: Any, name: str) -> Any:
        return _with_source(tracer, self, name, get_of_class(self, tracer, name))

    def inlining(tracer: Any, function: Any, arguments: Any, *rest: Any, **keywords: Any) -> Any:
        owner = vars(arguments[0].unwrap()).get("value") if arguments else None
        kind = owner if isinstance(owner, type) else type(owner)
        if (method := (kind, getattr(function, "fn", None))) not in methods:
            methods.add(method)
            _guard_method(tracer, *method)
        return inline(tracer, function, arguments, *rest, **keywords)

    with (
        mock.patch.object(inliner, "inline_call", inlining),
        mock.patch.object(objects, "var_getattr", getting),
        mock.patch.object(classes, "var_getattr", getting_of_class),
        mock.patch.object(builder.VariableBuilder, "_wrap", wrapping),
        mock.patch.object(builder, "make_dupe_guard", _same_object),
        mock.patch.object(effects, "codegen_update_mutated", generating),
    ):
        yield written


@contextmanager
def idle_hooks_unguarded() -> Iterator[None]:
    """Dynamo guards six tables of hooks for each module that is called: half of all its guards."""
    variables = torch._dynamo.variables
    modules = variables.UnspecializedNNModuleVariable
    get = modules.var_getattr

    def getting(self: Any, tracer: Any, name: str) -> Any:
        # These only say how to call the hooks of other tables, which are guarded.
        is_idle = name in ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
        is_idle |= name == "_backward_pre_hooks" and not torch.is_grad_enabled()
        if is_idle and sys._getframe(1).f_globals is vars(variables.nn_module):
            return variables.ConstDictVariable({})
        return get(self, tracer, name)

    with mock.patch.object(modules, "var_getattr", getting):
        yield


def guard_global_hooks() -> None:
    guards, source = torch._dynamo.guards, torch._dynamo.source
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    module = tracer.import_source("torch.nn.modules.module")
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        hooks = source.AttrSource(module, f"_global_{kind}_hooks")
        guards.install_guard(hooks.make_guard(guards.GuardBuilder.SEQUENCE_LENGTH))


def _read_in_full(builder: Any, value: Any, variable: Any) -> Any:
    """Which built-in method, such as `Tensor.sin`, a variable holds, and a deque's `maxlen`."""
    if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
        builder.install_guards(torch._dynamo.guards.GuardBuilder.ID_MATCH)
    elif type(value) is deque:
        source = torch._dynamo.source.AttrSource(builder.source, "maxlen")
        variable.maxlen = type(builder)(builder.tx, source)(value.maxlen).realize()
    return variable


def _guard_method(tracer: Any, kind: type, function: Any) -> None:
    """That a class and its bases still have this method, which Dynamo takes for granted."""
    guards, source = torch._dynamo.guards, torch._dynamo.source
    names = {
        name
        for base in kind.__mro__
        for name, x in vars(base).items()
        if x is function or (isinstance(x, classmethod) and x.__func__ is function)
    }
    # Dynamo goes straight to the `forward` of a module that has no `__call__` of its own.
    names |= {"__call__"} if "forward" in names else set()
    for base, name in itertools.product(kind.__mro__, sorted(names)):
        is_torchs = base.__module__.startswith("torch.") and base is not kind
        method = inspect.getattr_static(base, name, None)
        if isinstance(method, types.FunctionType | classmethod) and not is_torchs:
            holder = source.GlobalSource(tracer.output.install_global_by_id("__class", base))
            code = source.AttrSource(source.AttrSource(holder, name), "__code__")
            guards.install_guard(code.make_guard(guards.GuardBuilder.ID_MATCH))


def _guard_not_shadowed(variable: Any, name: str) -> None:
    """That an object has not been given an attribute in place of a method, for torch 2.7."""
    guards, owner = torch._dynamo.guards, variable.value
    is_method = isinstance(getattr(type(owner), name, None), types.FunctionType)
    if variable.source and is_method and name not in getattr(owner, "__dict__", [name]):
        is_absent = partial(guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        guards.install_guard(variable.source.make_guard(is_absent))


def _with_source(tracer: Any, owner: Any, name: str, variable: Any) -> Any:
    """A class's number, text or enum, which torch 2.11 takes for a constant with no guard."""
    variables, kind = torch._dynamo.variables, owner.value
    is_fixed = name.startswith("__") or issubclass(kind, enum.Enum)
    if is_fixed or variable.source or not owner.source:
        return variable
    value = inspect.getattr_static(kind, name, variable)
    if not isinstance(value, enum.Enum) and not variables.ConstantVariable.is_literal(value):
        return variable
    source = torch._dynamo.source.AttrSource(owner.source, name)
    return variables.VariableTracker.build(tracer, value, source)


def _same_object(source: Any, earlier: Any) -> Any:
    """That two paths still lead to one object, also if one starts at a global and one does not."""
    if not earlier or earlier == source:
        return None
    return partial(torch._dynamo.guards.GuardBuilder.DUPLICATE_INPUT, source_b=earlier)


def _guard_distinct(effects: Any, written: Sequence[Any]) -> None:
    """That no object which is written has become one with another of its type."""
    known = [(type(x), effects.id_to_variable.get(id(x))) for x in effects.keepalive]
    kinds = {kind for kind, variable in known if any(variable is x for x in written)}
    kinds = {kind for kind in kinds if not issubclass(kind, torch.Tensor | types.CellType)}
    found = (variable for kind, variable in known if kind in kinds and _was_there(variable))
    sources = list(dict.fromkeys(variable.source for variable in found if variable.source))
    if len(sources) < 2:
        return

    def install(builder: Any, guard: Any) -> None:
        paths = (builder.arg_ref(source.make_guard(install)) for source in sources)
        check = f"len({{{', '.join(f'id({path})' for path in paths)}}}) == {len(sources)}"
        builder.add_python_lambda_leaf_guard_to_root([check], [check])

    torch._dynamo.guards.install_guard(sources[0].make_guard(install))


def _was_there(variable: Any) -> bool:
    modes = torch._dynamo.variables.torch_function.TorchFunctionModeStackVariable
    is_old = "Existing" in type(getattr(variable, "mutation_type", None)).__name__
    return is_old and not isinstance(variable, modes)
