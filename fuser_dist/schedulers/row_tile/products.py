"""A consumer's multiplications by weights, which it takes from the pipeline and gives back."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser_dist.kernel.expressions import Buffer
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.mma import Factor, Matrix, PanelProduct
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.pipelines.pipeline import Pipeline
from fuser_dist.schedulers.row_tile.plan import Multiplication


class TensorCores:
    def __init__(self, frame: Frame, lanes: Lanes, pipeline: Pipeline) -> None:
        self._frame, self._pipeline = frame, pipeline
        self.mma = frame.plan.architecture.mma(frame.build, lanes)
        self.mma.prepare("weight", frame.weights)
        self._holds_weight = False
        self._begun: set[Buffer] = set()
        """The sums that the next multiplication adds to, and does not overwrite."""

    def clear(self, sums: Buffer) -> None:
        """For sums that a loop adds to, which has no first multiplication to overwrite them."""
        self.mma.clear(sums)
        self._begun.add(sums)

    def multiply(self, work: Sequence[tuple[Multiplication, Factor, Buffer]]) -> None:
        """Starts each multiplication of an operand, into its sums."""
        plan, mma = self._frame.plan, self.mma
        if not work:
            return
        mma.begin(each for _, operand, sums in work for each in (operand, sums))
        if not plan.weight_slots:
            numbers = [plan.weight_boxes.index(multiplication.box) for multiplication, *_ in work]
            boxes = [Box(self._frame.weights, number) for number in numbers]
            mma.start([self._product(*each, box) for each, box in zip(work, boxes, strict=True)])
            mma.commit()
            return
        for each in work:
            mma.start([self._product(*each, self._pipeline.acquire_weight())])
            mma.commit()
            # A box goes back to the ring while the next one is being multiplied.
            if self._holds_weight:
                mma.wait(pending=1)
                self._pipeline.release_weight()
            self._holds_weight = True

    def add_outer_product(
        self, sums: Buffer, dtype: torch.dtype, panel: Box, other: Box, panels: int
    ) -> None:
        """Starts `sums += panel.T @ other`, which has so many `panels`. Rows are the terms."""
        self.mma.begin([sums])
        self.mma.start_outer(sums, dtype, panel, other, panels)
        self.mma.commit()

    def settle(self) -> None:
        """After this, threads may touch the registers and boxes of all that was started."""
        self.mma.wait()
        if self._holds_weight:
            self._pipeline.release_weight()
            self._holds_weight = False

    def _product(
        self, multiplication: Multiplication, operand: Factor, sums: Buffer, box: Box
    ) -> PanelProduct:
        weight, adds = multiplication.weight, sums in self._begun
        self._begun.add(sums)
        transposed = self._frame.along_lines[weight.tensor] == weight.kept
        return PanelProduct(sums, operand, Matrix(box, weight.tensor.dtype, transposed), adds)
