"""One call of a function, as a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.importer import Importer
from fuser_dist.frontend.surroundings import Surroundings
from fuser_dist.frontend.trace import Trace, is_fake, pytree
from fuser_dist.ir.graph import Graph


@dataclass(frozen=True)
class Capture:
    """The graph takes the tensors that were given, then `constants`, then a key if it is `random`.
    It returns the function's tensors, and then the new contents of the inputs that were `mutated`.
    """

    graph: Graph
    constants: tuple[torch.Tensor, ...]
    random: bool
    mutated: tuple[int, ...]
    unflatten: Callable[[Sequence[torch.Tensor]], Any]
    """Puts tensors where the function's result had them."""


def capture(
    call: Callable[[Sequence[torch.Tensor]], Any],
    tensors: Sequence[torch.Tensor],
    names: Sequence[str],
    surroundings: Surroundings,
    device: torch.device,
) -> Capture:
    """`call` is given stand-ins for `tensors`, which are distinct."""
    trace, returned = Trace(device), list[Any]()

    def function() -> list[torch.Tensor]:
        leaves, structure = pytree.tree_flatten(call(list(map(trace.fake, tensors))))
        returned.extend(
            [[x if not isinstance(x, torch.Tensor) else ... for x in leaves], structure]
        )
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    try:
        module = trace.record(function, tensors)
        leaves, structure = returned
        kept = Surroundings(call)
        if escaped := [n for n, x in zip(kept.names, kept.tensors, strict=True) if is_fake(x)]:
            raise Unsupported(
                f"the function keeps a tensor in {escaped[0].rpartition('.')[2]}, which a compiled "
                "call could not update. Return it instead, or copy it into a buffer."
            )
    except BaseException:
        surroundings.restore()
        raise
    if Surroundings(leaves).tensors:
        raise Unsupported("a compiled function returns its tensors in tuples, lists or dicts")

    def unflatten(results: Sequence[torch.Tensor]) -> Any:
        if structure.is_leaf() and results:
            return results[0]
        given = iter(results)
        return pytree.tree_unflatten([next(given) if x is ... else x for x in leaves], structure)

    importer = Importer(trace)
    graph = importer.translate(module, names)
    return Capture(graph, tuple(importer.constants), importer.random, importer.mutated, unflatten)
