"""One call of a pure function of tensors, as a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.frontend.draws import Draw
from fuser_dist.frontend.importer import Importer
from fuser_dist.frontend.trace import Trace, fake_results_bounded
from fuser_dist.ir.graph import Graph


@dataclass(frozen=True)
class Capture:
    """The graph takes the tensors that were given, then `constants`, then each run-time float as a
    float64 tensor, then a key if it is `random`. It returns the function's tensors, and then the
    new contents of the inputs that were `mutated`.
    """

    graph: Graph
    constants: tuple[torch.Tensor, ...]
    random: bool
    draws: Mapping[int, Draw]
    """The constants that are drawn anew for each call, by their places and in their order."""
    mutated: tuple[int, ...]
    orders: tuple[tuple[int, ...], ...]
    """Of each result's dimensions in eager's memory, outermost first."""
    writers: frozenset[str]
    """The names of the nodes of Dynamo's graph that update a tensor in place."""
    floats_read: frozenset[tuple[str, float]]
    """Each node's name with each stand-in that it passed on to an op as it was."""


def stand_in(index: int) -> float:
    """What a run-time float is traced as: a number by which the importer knows it again."""
    return 0.5 + (index + math.pi) / 2**24


def capture(
    call: Callable[[Trace, Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    names: Sequence[str],
    device: torch.device,
    float_names: Sequence[str] = (),
    draws_by_torch: bool = False,
    on_mesh: bool = False,
) -> Capture:
    """`call` is given fakes for `tensors`. It uses `stand_in` for each of the floats."""
    trace = Trace(device)
    floats = {stand_in(index): name for index, name in enumerate(float_names)}
    importer = Importer(trace, floats, draws_by_torch, on_mesh)
    with fake_results_bounded():
        module = trace.record(lambda fakes: call(trace, fakes), tensors)
        graph = importer.translate(module, names)
    return Capture(
        graph,
        tuple(importer.constants),
        importer.random,
        importer.draws,
        importer.mutated,
        importer.orders,
        frozenset(importer.writers),
        frozenset(importer.floats_read),
    )
