"""The kernels of the gradients. With P the probabilities and dO the output's cotangent:

    dP = dO @ V.T                  dQ = scale * dS @ K       dV = P.T @ dO
    dS = P * (dP - mean)           dK = scale * dS.T @ Q

A block that owns queries sums dQ. One that owns keys has P.T and dS.T, and sums dK and dV. So each
of those is summed by one thread, in one order, and only a plane's gradient is shared among blocks.
"""

from __future__ import annotations

import torch

from fuser_dist.ir.ops.attention_scores import Part
from fuser_dist.kernel.expressions import Expression, select
from fuser_dist.kernel.threads import ShuffleXor
from fuser_dist.kernel.tiles.layout import half_of
from fuser_dist.kernel.tiles.strips import Strips, fill
from fuser_dist.schedulers.attention.logits import Logits, Reader, power
from fuser_dist.schedulers.attention.position import Position
from fuser_dist.schedulers.attention.results import Results
from fuser_dist.schedulers.attention.staging import Staging, Step


class Backward:
    def __init__(self, position: Position) -> None:
        grid = position.grid
        self._build, self._plan, self._warp = build, plan, warp = grid.build, grid.plan, grid.warp
        self._task = task = plan.task
        self._has_row = position.has_row
        self._staging, self._results = Staging(position), Results(position)
        self._logits = Logits(position, self._staging)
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
        build, plan, plane = self._build, self._plan, self._task.results.get(Part.D_PLANE)
        with self._staging.steps() as step:
            shared = self._logits.shared_bias(step)
            d_plane = self._warp.zeros("d_plane", plan.across) if plane else None
            with build.loop("row", plan.rows, unroll=True) as row:
                self._differentiate(row, step, shared, d_plane)
            if plane and d_plane:
                build.comment("Add the rows' share of the bias's gradient.")
                self._results.add_to_plane(plane, d_plane, step.first)
        with build.loop("row", plan.rows, unroll=True) as row:
            self._store(row)

    def _differentiate(
        self, row: Expression, step: Step, shared: list[Reader], d_plane: Strips | None
    ) -> None:
        build, warp, task = self._build, self._warp, self._task
        build.comment("Find the probabilities again.")
        probabilities = self._logits.of(row, step, shared)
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
            self._add_product(Part.D_VALUE, weights, row, step)
        if not task.needs_d_logits:
            return

        build.comment("The logits' gradient.")
        d_logits = self._logits.product("d_logits", 1, row, step)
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
                self._add_product(part, d_logits, row, step)

    def _add_product(self, part: Part, floats: Strips, row: Expression, step: Step) -> None:
        left = self._warp.operand("packed", floats.across)
        self._warp.pack(left, floats)
        right = self._staging.sheet(self._right[part], row, step)
        self._warp.multiply(self._sums[part][row], left, right, transposed=True)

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
