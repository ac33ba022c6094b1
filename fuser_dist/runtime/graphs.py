"""Dynamo's backend: runs each graph as stretches that we compile, and nodes left to torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from fuser_dist.codegen.targets import settings
from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.frontend import dynamo
from fuser_dist.frontend.modes import outside_function_modes
from fuser_dist.frontend.parallel_styles import retile_hooks
from fuser_dist.frontend.sources import users_line_of
from fuser_dist.frontend.stretch import (
    Stretch,
    function_of,
    is_switch,
    is_transform,
    may_attend,
    name_of,
    operands_of,
    refuse_placing,
    switch_back,
    tidy,
    whole_graph,
)
from fuser_dist.frontend.trace import (
    NotCaptured,
    attention_backends,
    is_ordinary,
    is_transformed,
    modes,
    transforms_ended_on_error,
)
from fuser_dist.runtime import tile_memory
from fuser_dist.runtime.bound import Bound
from fuser_dist.runtime.by_torch import run_by_torch
from fuser_dist.runtime.invocation import History, Invocation, current
from fuser_dist.runtime.signature import Signatures
from fuser_dist.runtime.tracing import Options

MOST_SIGNATURES = 64

Plan = Callable[[Sequence[Any], Invocation, bool], Sequence[Any]]
"""Takes a stretch's arguments, the call, and whether nothing of its graph is left after it."""


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """For `torch.compile(f, backend="fuser_dist")`. Its `options` are those of `compile`."""
    graph, chosen, history = Graph(module), Options(**(options or {})), History()

    def run(*arguments: Any) -> Any:
        return graph.run(arguments, Invocation(module, (), {}, chosen, history))

    return run


class Graph:
    """One of Dynamo's graphs, which is a pure function but for writes to its arguments."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any] = ()) -> None:
        tidy(module)
        self._module, self._break = module, dynamo.break_after(module)
        self._stretch = stretch = whole_graph(module.graph)
        *first, _ = parts = stretch.hoisted()
        self._plan: Plan = Steps(stretch, parts, {}) if first else Piece(stretch)
        self._is_checked = self._has_local_shards = False

    @dynamo.untraced
    def __call__(self, *arguments: Any) -> Any:
        invocation = current.get()
        assert invocation is not None
        callback = dynamo.set_callback(None)
        try:
            return self.run(arguments, invocation)
        except FuserError as error:
            invocation.refusal = error
            raise
        finally:
            dynamo.set_callback(callback)

    def run(self, arguments: Sequence[Any], invocation: Invocation) -> Any:
        if not self._is_checked:
            self._has_local_shards |= retile_hooks(self._module)
            refuse_placing(self._stretch.nodes)
            self._is_checked = True
        if self._has_local_shards:
            invocation.meets_local_shards()
        if is_transformed():
            raise Unsupported(
                "a compiled function cannot run under forward-mode differentiation or a transform "
                "of torch.func: apply it to the uncompiled function"
            )
        with torch._C.DisableTorchFunction():
            results = self._plan(arguments, invocation, True)
        if self._break:
            invocation.note(self._break)
        invocation.leaves_graph()
        return results


class Piece:
    """A stretch, which is compiled for each signature with which it is called."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._attends = any(map(may_attend, stretch.nodes))
        self._plans: dict[Hashable, Bound | Steps] = {}
        self._fixed: tuple[int, ...] = ()
        """The places of the floats whose values are compiled in."""
        self._writes_apart: Steps | None = None
        self._signatures = Signatures()
        self._last: tuple[Hashable, Bound | Steps | None] = None, None
        """The latest call's key and plan. To compare keys is quicker than to hash one."""

    def __call__(
        self, arguments: Sequence[Any], invocation: Invocation, is_last: bool
    ) -> Sequence[Any]:
        if tile_memory.on_host:
            tile_memory.make_ready(arguments)
        key, (last_key, plan) = self._key(arguments, invocation), self._last
        if key != last_key:
            self._last = key, (plan := self._plans.get(key))
        if plan is None:
            with dynamo.compiling(), outside_function_modes():
                plan = self._plan(arguments, invocation)
        if (
            isinstance(plan, Bound)
            and plan.outcome.capture.mutated
            and plan.writes_shared_memory(arguments, invocation)
        ):
            if self._writes_apart is None:
                reason = "it writes to a tensor that shares memory with another"
                self._writes_apart = self._split(plan.writers, reason)
            plan = self._writes_apart
        return plan(arguments, invocation, is_last)

    def _key(self, arguments: Sequence[Any], invocation: Invocation) -> Hashable:
        # As text, since 0.0 equals -0.0 and a NaN equals nothing.
        fixed = tuple(repr(arguments[place]) for place in self._fixed) if self._fixed else ()
        signature = self._signatures.of(arguments)
        backends = self._attends and attention_backends()
        return signature, fixed, modes(), backends, settings(), invocation.options, invocation.mesh

    def _plan(self, arguments: Sequence[Any], invocation: Invocation) -> Bound | Steps:
        plan: Bound | Steps
        nodes = self._stretch.nodes
        if not all(is_ordinary(x) for x in arguments if isinstance(x, torch.Tensor)):
            plan = self._split(nodes, "its graph takes a tensor that is not dense")
        elif any(map(is_transform, nodes)):
            plan = self._split(nodes, "its graph holds a transform of torch.func")
        else:
            plan = self._bind(arguments, invocation)
        if len(self._plans) >= MOST_SIGNATURES:
            del self._plans[next(iter(self._plans))]
        key, self._last = self._key(arguments, invocation), (None, None)
        self._plans[key] = plan
        return plan

    def _bind(self, arguments: Sequence[Any], invocation: Invocation) -> Bound | Steps:
        is_trained = torch.is_grad_enabled()  # Leaving inference mode switches it on.
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(is_trained):
                bound = Bound(self._stretch, arguments, invocation)
        except NotCaptured as refusal:
            if "as_strided" in name_of(refusal.node):
                return self._split(self._stretch.nodes, "as_strided needs eager's own memory")
            return self._split([refusal.node], str(refusal))
        floats = {place for place, x in enumerate(arguments) if type(x) is float}
        self._fixed = tuple(sorted({*self._fixed, *floats.difference(bound.outcome.floats)}))
        return bound

    def _split(self, alone: Collection[fx.Node], reason: str) -> Steps:
        reasons = {node: reason for node in alone if not is_switch(node)}
        return Steps(self._stretch, self._stretch.split(alone), reasons)


class Steps:
    """A stretch that runs in parts. A node with no reason is bookkeeping, and not reported."""

    def __init__(
        self,
        stretch: Stretch,
        parts: Sequence[Stretch | fx.Node],
        reasons: Mapping[fx.Node, str],
    ) -> None:
        self._stretch, self._parts = stretch, parts
        self._pieces = {part: Piece(part) for part in parts if isinstance(part, Stretch)}
        self._breaks = {
            node: dynamo.Break(f"torch runs {name_of(node)}", reason, users_line_of(node))
            for node, reason in reasons.items()
            if node.op != "get_attr"
        }
        last_uses = {
            node: index
            for index, part in enumerate(parts)
            for node in (part.inputs if isinstance(part, Stretch) else part.all_input_nodes)
        }
        has_transform = any(map(is_transform, stretch.nodes))
        self._unwinding = transforms_ended_on_error if has_transform else nullcontext
        self._dead: list[list[fx.Node]] = [[] for _ in parts]
        for node in last_uses.keys() - set(stretch.outputs):
            self._dead[last_uses[node]].append(node)

    def __call__(
        self, arguments: Sequence[Any], invocation: Invocation, is_last: bool
    ) -> Sequence[Any]:
        with self._unwinding():
            return self._run(arguments, invocation, is_last)

    def _run(self, arguments: Sequence[Any], invocation: Invocation, is_last: bool) -> list[Any]:
        values = dict(zip(self._stretch.inputs, arguments, strict=True))
        pending = iter(self._parts)
        try:
            for part, dead in zip(pending, self._dead, strict=False):
                if isinstance(part, Stretch):
                    given = [values[node] for node in part.inputs]
                    ends = is_last and part is self._parts[-1]
                    results = self._pieces[part](given, invocation, ends)
                    values.update(zip(part.outputs, results, strict=True))
                    del given, results
                else:
                    values[part] = self._run_alone(part, values, invocation)
                for node in dead:
                    del values[node]
        finally:
            switch_back((part for part in pending if isinstance(part, fx.Node)), values)
        return [values[x] if isinstance(x, fx.Node) else x for x in self._stretch.outputs]

    def _run_alone(self, node: fx.Node, values: dict[fx.Node, Any], invocation: Invocation) -> Any:
        function, (arguments, keywords) = function_of(node), operands_of(node, values)
        if node not in self._breaks:
            return function(*arguments, **keywords)
        why = self._breaks[node]
        return run_by_torch(function, name_of(node), arguments, keywords, why, invocation)
