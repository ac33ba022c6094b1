"""Starts a denoiser's graph before Dynamo has checked its guards, so the GPU works meanwhile.

Those guards cover a thousand modules and take milliseconds, and a sampling loop that reads values
keeps the host from running ahead. If the last step called the graph of the one before, with the
same tensors but for the noisy ones, this step probably will too. The results are used only if
Dynamo then asks for exactly that call. The graph is pure, so otherwise only time is lost.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, repeat
from typing import Any

import torch

from fuser_dist.runtime.signature import signature_of

Outputs = Sequence[torch.Tensor]

_version = operator.attrgetter("_version")


@dataclass(frozen=True)
class _Call:
    run: partial[Outputs]
    arguments: Sequence[Any]

    def is_same(self, other: _Call) -> bool:
        pairs = map(operator.is_, self.arguments, other.arguments)
        return self.run.func == other.run.func and all(pairs)


class HeadStart:
    def __init__(self) -> None:
        self._noisy: Sequence[Any] = ()
        self._first: _Call | None = None
        """Of the latest step."""
        self._guess: _Call | None = None
        self._is_regular = False
        """Whether the last guess was right."""
        self._started: tuple[Outputs, list[int]] | None = None
        """The guess's outputs, and the versions of its arguments."""

    def begin_step(self, noisy: Sequence[Any]) -> None:
        last, earlier = self._first, self._noisy
        self._noisy, self._first, self._guess, self._started = noisy, None, None, None
        if last is None or list(map(signature_of, noisy)) != list(map(signature_of, earlier)):
            return
        arguments = list(last.arguments)
        for old, new in zip(earlier, noisy, strict=True):
            # Thousands of weights are among the arguments, too many for a loop in Python.
            for place in compress(count(), map(operator.is_, last.arguments, repeat(old))):
                arguments[place] = new
        self._guess = _Call(last.run, arguments)
        if self._is_regular:
            with torch._C.DisableTorchFunction():
                self._started = last.run(arguments), list(map(_version, arguments))

    def outputs_of(self, run: partial[Outputs], arguments: Sequence[Any]) -> Outputs:
        """Of any pure graph in a step. The function of `run` is known by its identity."""
        if self._first:
            return run(arguments)
        self._first = _Call(run, arguments)
        started, self._started = self._started, None
        is_guessed = self._guess is not None and self._guess.is_same(self._first)
        if is_guessed and started and started[1] == list(map(_version, arguments)):
            return started[0]
        self._is_regular = is_guessed and not started and all(map(_counts_writes, arguments))
        del started
        return run(arguments)


def _counts_writes(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and not argument.is_inference()
