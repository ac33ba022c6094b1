"""Which of a function's results share memory, with each other or with an argument.

The graph returns each storage once, and views are taken again outside it, so that a later write
shows in all of them as it does in eager. A view of a tiled tensor may lie on other ranks than its
base, so that one has to be a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.frontend.trace import storage_of


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    base_strides: tuple[int, ...]
    detached: bool

    def laid_out(self, base: torch.Tensor) -> torch.Tensor:
        """An output of the graph, with the strides that it has in eager."""
        if base.stride() == self.base_strides:
            return base
        return base.new_empty_strided(base.shape, self.base_strides).copy_(base)

    def of(self, base: torch.Tensor) -> torch.Tensor:
        base = base.detach() if self.detached else base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True)
class Result:
    """Places count the function's tensor arguments, and then the graph's outputs."""

    place: int
    view: View | None = None
    copy_of: tuple[int, View | None] | None = None
    """The place of a tensor of which it is a view in eager, but is not here, and that view."""

    def among(self, known: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.view.of(known[self.place]) if self.view else known[self.place]


def arrange(
    results: Sequence[torch.Tensor],
    arguments: Sequence[torch.Tensor],
    is_tiled: Callable[[int, torch.Tensor], bool],
) -> tuple[list[torch.Tensor], list[Result]]:
    """The graph's outputs, and where each result is then found. All the tensors are fake.

    `is_tiled` takes the place of a base, and a view of it.
    """
    known = list(arguments)

    def place_of(tensor: torch.Tensor) -> int:
        if not any(tensor is x for x in known):
            known.append(tensor)
        return next(place for place, x in enumerate(known) if x is tensor)

    def locate(result: torch.Tensor) -> Result:
        base = _base_of(result, results, arguments)
        if base is result:
            return Result(place_of(result))
        place = place_of(base)
        view = _view(result, base) if _is_plain_view(result, base) else None
        if view and not is_tiled(place, result):
            return Result(place, view)
        return Result(place_of(result), copy_of=(place, view))

    found = list(map(locate, results))
    return known[len(arguments) :], found


def _base_of(
    result: torch.Tensor, results: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]
) -> torch.Tensor:
    storage = storage_of(result)
    if owners := [x for x in arguments if storage_of(x) == storage]:
        return owners[0]
    sharers = [x for x in results if storage_of(x) == storage]
    if all(x is result for x in sharers):
        return result
    bases = [x if x._base is None else x._base for x in sharers]
    return max(bases, key=lambda x: (x.nbytes, x.requires_grad))


def _view(result: torch.Tensor, base: torch.Tensor) -> View:
    offset = int(result.storage_offset() - base.storage_offset())
    shape, detached = tuple(result.shape), not result.requires_grad
    return View(shape, result.stride(), offset, base.stride(), detached)


def _is_plain_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether `as_strided` gives it, gradient and all."""
    return (
        view.dtype == base.dtype
        and not (view.is_conj() or view.is_neg() or base.is_conj() or base.is_neg())
        and not (view.requires_grad and 0 in base.stride())
    )
