"""A stretch of Dynamo's graph, captured for one signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.cache import remembered
from fuser_dist.frontend.capture import Capture, capture, stand_in
from fuser_dist.frontend.description import describe
from fuser_dist.frontend.interpreter import interpret, runtime_floats
from fuser_dist.frontend.results import Result, View, arrange
from fuser_dist.frontend.stretch import Stretch
from fuser_dist.frontend.trace import NotCaptured, Trace, pytree


@dataclass(frozen=True)
class Outcome:
    capture: Capture
    tensors: tuple[int, ...]
    """The places, among the stretch's arguments, of the tensors that the graph takes."""
    floats: tuple[int, ...]
    """Those of the floats that it takes. Any other float is compiled in."""
    leaves: tuple[Any, ...]
    """Of the stretch's outputs: a `Result` for each tensor, and all else as it is."""
    structure: Any
    """None if they are a flat tuple."""

    @cached_property
    def is_plain(self) -> bool:
        """Whether the stretch's outputs are just the graph's."""
        first, count = len(self.tensors), len(self.leaves)
        own = tuple(map(Result, range(first, first + count)))
        return self.structure is None and self.leaves == own

    def results_from(
        self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]
    ) -> tuple[Any, list[tuple[torch.Tensor, torch.Tensor, View | None]]]:
        """The stretch's outputs, and each copy of a view with its base and that view."""
        known = [*(arguments[place] for place in self.tensors), *outputs]
        for place, view in self._views_of_outputs:
            known[place] = view.laid_out(known[place])
        leaves = [leaf.among(known) if isinstance(leaf, Result) else leaf for leaf in self.leaves]
        copies = [(known[place], known[base], view) for place, base, view in self._copies]
        if self.structure is None:
            return tuple(leaves), copies
        return pytree.tree_unflatten(leaves, self.structure), copies

    @cached_property
    def _views_of_outputs(self) -> list[tuple[int, View]]:
        results = (leaf for leaf in self.leaves if isinstance(leaf, Result))
        return [(x.place, x.view) for x in results if x.view and x.place >= len(self.tensors)]

    @cached_property
    def _copies(self) -> list[tuple[int, int, View | None]]:
        results = (leaf for leaf in self.leaves if isinstance(leaf, Result))
        return [(x.place, *x.copy_of) for x in results if x.copy_of is not None]


def capture_stretch(
    stretch: Stretch,
    arguments: Sequence[Any],
    names: Mapping[int, str],
    device: torch.device,
    on_mesh: bool,
    in_parts: bool,
) -> Outcome:
    """`names` has each argument's by its place. The graph takes the tensors in that order.

    A model that is compiled `in_parts` has eager's random numbers, and is tiled by its shapes.
    """
    floats, options = runtime_floats(stretch, arguments), (names, device, on_mesh, in_parts)
    capture_with = partial(_capture, stretch, arguments, *options)
    make = partial(_with_floats_passed_on, stretch, floats, capture_with)
    description = describe(stretch, arguments)
    return remembered((description, floats, options), make) if description else make()


def _with_floats_passed_on(
    stretch: Stretch, floats: tuple[int, ...], capture_with: Callable[[tuple[int, ...]], Outcome]
) -> Outcome:
    """With as many of these floats as can be read at run time."""
    while True:
        outcome = capture_with(floats)
        # Torch may have worked something out from a stand-in, in place of passing it on.
        passed_on = tuple(
            place
            for index, place in enumerate(floats)
            if all(
                (user.name, stand_in(index)) in outcome.capture.floats_read
                for user in stretch.users_of(stretch.inputs[place])
            )
        )
        if passed_on == floats:
            return outcome
        floats = passed_on


def _capture(
    stretch: Stretch,
    arguments: Sequence[Any],
    names: Mapping[int, str],
    device: torch.device,
    on_mesh: bool,
    in_parts: bool,
    floats: tuple[int, ...],
) -> Outcome:
    places = tuple(place for place in names if isinstance(arguments[place], torch.Tensor))
    tensors, found = [arguments[place] for place in places], list[Any]()

    def is_tiled(place: int, view: torch.Tensor) -> bool:
        if on_mesh and in_parts and 0 in view.stride():
            return True  # A broadcast may be quadratic.
        return isinstance(tensors[place], DTensor) if place < len(tensors) else on_mesh

    def call(trace: Trace, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        swapped: dict[int, Any] = dict(zip(places, fakes, strict=True))
        swapped |= {place: stand_in(index) for index, place in enumerate(floats)}
        given = [swapped.get(place, x) for place, x in enumerate(arguments)]
        returned = interpret(stretch, trace, given, on_mesh)
        for node, value in zip(stretch.outputs, returned, strict=True):
            is_made = isinstance(value, torch.Tensor) and not any(value is x for x in fakes)
            if is_made and value.device.type != device.type:
                raise NotCaptured(f"its result is not on {device}", node)
        leaves, structure = pytree.tree_flatten(tuple(returned))
        with torch._C.DisableTorchFunction():
            outputs, results = arrange(list(filter(torch.is_tensor, leaves)), fakes, is_tiled)
        _refuse_copies_of_plain_views(stretch, returned, results, is_tiled)
        located = iter(results)
        found.append(tuple(next(located) if torch.is_tensor(x) else x for x in leaves))
        found.append(None if structure == pytree.tree_structure(found[0]) else structure)
        return outputs

    tensor_names, float_names = ([names[place] for place in each] for each in (places, floats))
    captured = capture(call, tensors, tensor_names, device, float_names, in_parts, on_mesh)
    return Outcome(captured, places, floats, *found)


def _refuse_copies_of_plain_views(
    stretch: Stretch,
    returned: Sequence[Any],
    results: Sequence[Result],
    is_tiled: Callable[[int, torch.Tensor], bool],
) -> None:
    """Nothing would notice a write to one, as to a tensor's bits. So torch has to take the view."""
    pairs = zip(stretch.outputs, returned, strict=True)
    made = [
        (node, x) for node, each in pairs for x in pytree.tree_leaves(each) if torch.is_tensor(x)
    ]
    for (node, tensor), result in zip(made, results, strict=True):
        if result.copy_of and not is_tiled(result.copy_of[0], tensor):
            raise NotCaptured("its result is a view that strides cannot describe", node)
