"""The kernel of the output and its statistics.

A step takes its exponentials from the peak that each query has so far. Only if their sum is large
does the warp find the true maximum, scale down what it has summed, and take them again. That is
always so in the first step, which therefore looks for its peaks at once if `Plan.looks_first`.

For half types an exponent is one instruction, `fma(logit, log2(e), offset)`. That is inexact beside
a large peak, so the offset is then infinite, and each step is taken again.
"""

from __future__ import annotations

import math

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.ops.attention_scores import Part
from fuser_dist.kernel.expressions import Buffer, Expression, Formula, Operand, equal, lift, select
from fuser_dist.kernel.threads import AnyLane, ShuffleXor
from fuser_dist.kernel.tiles.layout import half_of
from fuser_dist.kernel.tiles.strips import Strips, fill
from fuser_dist.schedulers.attention.logits import LOG2_E, Logits, Reader, exp2, power
from fuser_dist.schedulers.attention.results import Results
from fuser_dist.schedulers.attention.staging import Staging, Step

LOWEST = torch.finfo(torch.float32).min
_LARGEST_SUM = 4096.0
"""Of a query's exponentials in one step. Each then fits float16."""
_LARGEST_FOLDED_PEAK = 4096.0
"""Rounding its offset then errs no more than float16 does."""


class Forward:
    def __init__(self, staging: Staging) -> None:
        position, grid = staging.position, staging.position.grid
        self._build, self._plan, self._warp = build, plan, warp = grid.build, grid.plan, grid.warp
        self._staging, self._results = staging, Results(position)
        self._logits = Logits(staging)
        self._value = plan.task.inputs[2]
        self._output = warp.zeros("output", plan.task.fragments(self._value), plan.rows)
        self._own = 2 * plan.strips
        """A thread's queries in one row."""
        self._peaks = build.registers("peaks", torch.float32, plan.rows * self._own)
        self._totals = build.registers("totals", torch.float32, plan.rows * self._own)
        self._offsets = build.registers("offsets", torch.float32, plan.rows * self._own)
        fill(build, self._peaks, LOWEST)
        fill(build, self._offsets, math.inf)
        fill(build, self._totals, 0.0)

    def write(self) -> None:
        """A row's values are added while the next row's logits are found."""
        build, warp, rows = self._build, self._warp, self._plan.rows
        weights = warp.operand("weights", self._plan.across)
        if self._plan.lags:
            fill(build, weights.registers, 0)
        with self._staging.steps() as step:
            shared = self._logits.shared_bias(step)
            logits = warp.matrix("logits", self._plan.across)
            self._logits.start(logits, 0, step, shared)
            if step.previous:
                self._add_values(weights, rows - 1, step.previous, logits)
            else:
                warp.wait(logits)
            self._staging.release_previous()
            with build.loop("row", rows, unroll=True) as row:
                self._logits.finish(logits, row, step, shared)
                self._weigh_keys(weights, logits, row, step)
                with build.when(row + 1 < rows):
                    build.comment("Start the next row's logits.")
                    self._logits.start(logits, (row + 1) % rows, step, shared)
                    self._add_values(weights, row, step, logits)
                with build.otherwise(), build.when(step.adds_last_row):
                    self._add_values(weights, row, step)
        with build.loop("row", rows, unroll=True) as row:
            self._store(row)

    def _add_values(self, weights: Strips, row: Operand, step: Step, *started: Strips) -> None:
        """It also waits for the products that have been `started`."""
        self._build.comment("Add the values.")
        values = self._staging.sheet(self._value, row, step)
        self._warp.multiply(self._output[row], weights, values, transposed=True)
        self._warp.wait(*started, weights, self._output[row])

    def _weigh_keys(self, weights: Strips, logits: Strips, row: Expression, step: Step) -> None:
        build, warp, task = self._build, self._warp, self._plan.task
        build.comment("Weigh the keys.")
        with build.when(step.is_first if self._plan.looks_first else lift(False)):
            self._raise_peaks(logits, row)
            if self._plan.lags:
                build.comment("What has been added so far is of no step.")
                with warp.elements(self._output.across) as place:
                    build.assign(self._output[row].element(*place), 0.0)
        sums = build.registers("sums", torch.float32, 2 * self._own)
        self._weigh(weights, sums, self._powers(logits, row, task.precision.dtype in HALVES))
        # A NaN is not small: it may be what is left of an infinity that was split in two.
        are_small = lift(True)
        for register in range(0, 2 * self._own, 2):
            are_small &= sums[register] <= _LARGEST_SUM
        with build.when(AnyLane(~are_small)):
            build.comment("Raise the peaks, and weigh them again.")
            self._raise_peaks(logits, row)
            self._weigh(weights, sums, self._powers(logits, row))
        with build.loop("own", self._own, unroll=True) as own:
            total = self._totals[row * self._own + own]
            build.assign(total, total + sums[2 * own])
        if task.op.scores.dropout:
            warp.pack(weights, self._powers(logits, row, kept=self._logits.kept(row, step)))

    def _weigh(self, weights: Strips, sums: Buffer, powers: Strips) -> None:
        self._warp.pack(weights, powers)
        self._warp.sum_rows(sums, powers, weights)

    def _powers(
        self, logits: Strips, row: Expression, is_quick: bool = False, kept: Reader | None = None
    ) -> Strips:
        powers = self._warp.matrix("powers", logits.across)
        with self._warp.elements(logits.across) as place:
            strip, _, i = place
            logit, own = logits.element(*place), row * self._own + 2 * strip + half_of(i)
            if is_quick:
                value = exp2(logit * LOG2_E + self._offsets[own])
            else:
                value = power(logit, self._peaks[own])
            value = select(kept(*place), value, 0.0) if kept else value
            self._build.assign(powers.element(*place), value)
        return powers

    def _raise_peaks(self, logits: Strips, row: Expression) -> None:
        build = self._build
        with build.loop("own", self._own, unroll=True) as own:
            peak, total = (each[row * self._own + own] for each in (self._peaks, self._totals))
            highest = build.variable("highest", peak)
            with self._warp.line(logits, own) as logit:
                build.assign(highest, _larger(highest, logit))
            for bit in (1, 2):
                build.assign(highest, _larger(highest, ShuffleXor(highest, bit)))
            factor = build.let("factor", power(peak, highest))
            build.assign(peak, highest)
            is_small = (highest <= _LARGEST_FOLDED_PEAK) & (highest >= -_LARGEST_FOLDED_PEAK)
            offset = select(is_small, highest * -LOG2_E, math.inf)
            build.assign(self._offsets[row * self._own + own], offset)
            build.assign(total, total * factor)
            self._scale_output(row, own, factor)

    def _store(self, row: Expression) -> None:
        build, task, first = self._build, self._plan.task, row * self._own
        build.comment("Store the results.")
        dropout = task.op.scores.dropout
        growth = build.scalar("growth", dropout.factor, torch.float32) if dropout else lift(1.0)
        with build.loop("own", self._own, unroll=True) as own:
            total = self._totals[first + own]
            build.assign(total, self._warp.whole_sum(total))
            build.assign(total, select(equal(total, 0.0), 1.0, total))
            self._scale_output(row, own, build.let("factor", growth / total))
        self._results.store_heads(task.results[Part.OUTPUT], row, self._output[row])
        for part, values in ((Part.PEAK, self._peaks), (Part.TOTAL, self._totals)):
            if part in task.results:
                self._results.store_vector(task.results[part], row, values.at(first))

    def _scale_output(self, row: Expression, own: Expression, factor: Expression) -> None:
        with self._warp.line(self._output[row], own) as element:
            self._build.assign(element, element * factor)


def _larger(a: Expression, b: Expression) -> Expression:
    """It passes over a NaN, which reaches the output through its own exponential."""
    return Formula("fmax({0}, {1})", (a, b), torch.float32)
