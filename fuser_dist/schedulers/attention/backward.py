"""The kernels of the gradients. With P the probabilities and dO the output's cotangent:

    dP = dO @ V.T                  dQ = scale * dS @ K       dV = P.T @ dO
    dS = P * (dP - mean)           dK = scale * dS.T @ Q

A block that owns queries sums dQ. One that owns keys has P.T and dS.T, and sums dK and dV. So each
of those is summed by one thread, in one order, and only a plane's gradient is shared among blocks.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fuser_dist.ir.ops.attention_scores import Part
from fuser_dist.kernel.expressions import Expression, Operand, select
from fuser_dist.kernel.threads import ShuffleXor
from fuser_dist.kernel.tiles.layout import half_of
from fuser_dist.kernel.tiles.strips import Strips, fill
from fuser_dist.schedulers.attention.logits import Logits, power
from fuser_dist.schedulers.attention.results import Results
from fuser_dist.schedulers.attention.staging import Staging, Step


class Backward:
    def __init__(self, staging: Staging) -> None:
        position, grid = staging.position, staging.position.grid
        self._build, self._plan, self._warp = build, plan, warp = grid.build, grid.plan, grid.warp
        self._task = task = plan.task
        self._has_row = position.has_row
        self._staging, self._results = staging, Results(position)
        self._logits = Logits(staging)
        self._scale, self._growth = grid.scale, None
        if dropout := task.op.scores.dropout:
            self._growth = build.scalar("growth", dropout.factor, torch.float32)
        query, key = task.inputs[:2]
        self._right = {Part.D_VALUE: task.inputs[-4], Part.D_QUERY: key, Part.D_KEY: query}
        """What each gradient's product streams."""
        self._sums = {
            part: warp.zeros(part.value, task.fragments(x), plan.rows)
            for part, x in self._right.items()
            if part in task.results
        }
        self._own = 2 * plan.strips
        """A thread's positions in one row."""
        if Part.D_KEY_BIAS in task.results:
            self._key_sums = build.registers("key_sums", torch.float32, plan.rows * self._own)
            fill(build, self._key_sums, 0.0)

    def write(self) -> None:
        """A row's gradients are added up while the next row's logits are found."""
        build, warp, plan, task = self._build, self._warp, self._plan, self._task
        plane = task.results.get(Part.D_PLANE)
        lefts = {part: warp.operand("packed", plan.across) for part in self._sums}
        for left in lefts.values() if plan.lags else ():
            fill(build, left.registers, 0)
        with self._staging.steps() as step:
            shared = self._logits.shared_bias(step)
            d_plane = warp.zeros("d_plane", plan.across) if plane else None
            names = ["logits", "d_logits"][: len(task.products)]
            products = [warp.matrix(name, plan.across) for name in names]
            started = self._add(lefts, plan.rows - 1, step.previous) if step.previous else []
            self._start(products, 0, step, shared)
            warp.wait(*products, *started)
            self._staging.release_previous()
            with build.loop("row", plan.rows, unroll=True) as row:
                self._logits.finish(products[0], row, step, shared)
                self._differentiate(lefts, products, row, step, d_plane)
                with build.when(row + 1 < plan.rows):
                    started = self._add(lefts, row, step)
                    build.comment("Start the next row's logits.")
                    self._start(products, (row + 1) % plan.rows, step, shared)
                    warp.wait(*products, *started)
                with build.otherwise(), build.when(step.adds_last_row):
                    warp.wait(*self._add(lefts, row, step))
            if plane and d_plane:
                build.comment("Add the rows' share of the bias's gradient.")
                self._results.add_to_plane(plane, d_plane, step.first)
        with build.loop("row", plan.rows, unroll=True) as row:
            self._store(row)

    def _add(self, lefts: Mapping[Part, Strips], row: Operand, step: Step) -> list[Strips]:
        """Starts the gradients' products, and gives the registers that those take."""
        for part, left in lefts.items():
            right = self._staging.sheet(self._right[part], row, step)
            self._warp.multiply(self._sums[part][row], left, right, transposed=True)
        return [*lefts.values(), *(sums[row] for sums in self._sums.values())]

    def _start(
        self, products: list[Strips], row: Operand, step: Step, shared: Strips | None
    ) -> None:
        self._logits.start(products[0], row, step, shared)
        if self._task.needs_d_logits:
            self._logits.start_product(products[1], 1, row, step)

    def _differentiate(
        self,
        lefts: Mapping[Part, Strips],
        products: list[Strips],
        row: Expression,
        step: Step,
        d_plane: Strips | None,
    ) -> None:
        """Finds the left operand of each gradient's product."""
        build, warp, task = self._build, self._warp, self._task
        build.comment("Find the probabilities again.")
        probabilities = products[0]
        peak, log_total = (self._logits.read(x, row, step) for x in task.inputs[-3:-1])
        with warp.elements(probabilities.across) as place:
            element = probabilities.element(*place)
            build.assign(element, power(element, peak(*place), log_total(*place)))
        kept = self._logits.kept(row, step)
        if Part.D_VALUE in self._sums:
            weights = warp.matrix("weights", probabilities.across)
            with warp.elements(weights.across) as place:
                weight = select(kept(*place), probabilities.element(*place), 0.0)
                build.assign(weights.element(*place), weight)
            warp.pack(lefts[Part.D_VALUE], weights)
        if not task.needs_d_logits:
            return

        build.comment("The logits' gradient.")
        d_logits = products[1]
        mean = self._logits.read(task.inputs[-1], row, step)
        with warp.elements(d_logits.across) as place:
            strip, _, i = place
            element = d_logits.element(*place)
            if self._growth is not None:
                build.assign(element, select(kept(*place), element * self._growth, 0.0))
            build.assign(element, probabilities.element(*place) * (element - mean(*place)))
            if d_plane:
                with build.when(self._has_row(row)):
                    build.assign(d_plane.element(*place), d_plane.element(*place) + element)
            if Part.D_KEY_BIAS in task.results:
                total = self._key_sums[row * self._own + 2 * strip + half_of(i)]
                build.assign(total, total + element)
        for part in (Part.D_QUERY, Part.D_KEY):
            if part in self._sums:
                warp.pack(lefts[part], d_logits)

    def _store(self, row: Expression) -> None:
        build, results = self._build, self._task.results
        build.comment("Store the results.")
        for part, sums in self._sums.items():
            factor = self._growth if part is Part.D_VALUE else self._scale
            if factor is not None:
                with self._warp.elements(sums.across) as place:
                    element = sums[row].element(*place)
                    build.assign(element, element * factor)
            self._results.store_heads(results[part], row, sums[row])
        if Part.D_KEY_BIAS in results:
            first = row * self._own
            with build.loop("own", self._own, unroll=True) as own:
                total = self._key_sums[first + own]
                for bit in (1, 2):
                    build.assign(total, total + ShuffleXor(total, bit))
            self._results.store_vector(results[Part.D_KEY_BIAS], row, self._key_sums.at(first))
