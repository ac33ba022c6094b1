"""An attention op's tensors and axes, as a block sees them. An axis is known by its label.

In triangle attention the batch axes are the pair's rows and the heads. The bias has the heads and
lacks the rows, so the rows are the `row_axis`: a block takes a few, and loads the bias once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops.attention_scores import KEY, KEY_WIDTH, QUERY, VALUE_WIDTH, Labels, Part
from fuser_dist.ir.ops.online_attention import Online, OnlineGradient
from fuser_dist.kernel.architectures import ARCHITECTURES
from fuser_dist.kernel.tiles.box import PIECE_BYTES
from fuser_dist.kernel.tiles.strips import SIDE, Precision
from fuser_dist.kernel.tiles.warpgroup_mma import WarpgroupMma
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.scheduler import Placement, Segment, Target

WIDTHS = (KEY_WIDTH, VALUE_WIDTH)
_MOST_MAPPED_AXES = 5
_OF_KEYS = (Part.D_KEY, Part.D_VALUE, Part.D_KEY_BIAS)


@dataclass(frozen=True, eq=False)
class Labelled:
    """One of the op's operands or results."""

    value: Value
    labels: Labels
    access: Access

    @staticmethod
    def of(value: Value, labels: Labels, segment: Segment) -> Labelled:
        placement = segment.placements.get(value) or Placement.contiguous(value.shape)
        axes = [(label, dim) for dim, label in enumerate(labels) if value.shape[dim] > 1]
        return Labelled(value, labels, Access.of(value, placement, axes))

    @property
    def is_plane(self) -> bool:
        return QUERY in self.labels and KEY in self.labels

    @cached_property
    def sheet_axes(self) -> tuple[int | None, int | None]:
        """Those of its sheet's lines and of their elements. A plane is copied as it lies."""
        if self.is_plane and self.access.stride(QUERY) == 1:
            return KEY, QUERY
        *_, lines, elements = None, None, *(label for label in self.labels if label >= QUERY)
        return lines, elements

    @cached_property
    def mapped_axes(self) -> list[int | None]:
        """As TMA takes them: those of its sheet from the innermost, and then the others."""
        lines, elements = self.sheet_axes
        others = [axis for axis in self.access.strides if axis not in self.sheet_axes]
        return [elements, *([lines] if lines is not None or not others else []), *others]

    @property
    def suits_tma(self) -> bool:
        lines, elements = self.sheet_axes
        is_aligned = self.access.is_vector(elements, PIECE_BYTES // self.value.dtype.itemsize)
        is_broadcast = lines is not None and not self.access.stride(lines)
        return is_aligned and not is_broadcast and len(self.mapped_axes) <= _MOST_MAPPED_AXES


@dataclass(frozen=True, eq=False)
class Task:
    op: Online
    extents: Mapping[int, int]
    inputs: tuple[Labelled, ...]
    results: Mapping[Part, Labelled]
    precision: Precision
    is_deterministic: bool
    has_wgmma: bool

    @staticmethod
    def of(segment: Segment, target: Target) -> Task:
        (node,) = segment.graph.nodes
        op, dtype = node.op, node.operands[0].dtype
        assert isinstance(op, Online)
        inputs, results = (
            [Labelled.of(x, own, segment) for x, own in zip(values, labels, strict=True)]
            for values, labels in zip(
                (node.operands, node.results), op.labels(node.operands[0].ndim), strict=True
            )
        )
        precision = Precision(dtype, is_split=dtype == torch.float32 and not target.allows_tf32)
        parts = dict(zip(op.parts, results, strict=True))
        has_wgmma = ARCHITECTURES[target.capability].mma is WarpgroupMma and dtype in HALVES
        extents = op.extents(node)
        return Task(op, extents, tuple(inputs), parts, precision, target.deterministic, has_wgmma)

    @property
    def is_backward(self) -> bool:
        return isinstance(self.op, OnlineGradient)

    @cached_property
    def owns_keys(self) -> bool:
        return any(part in _OF_KEYS for part in self.results)

    @property
    def owned(self) -> int:
        return KEY if self.owns_keys else QUERY

    @property
    def streamed(self) -> int:
        return QUERY if self.owns_keys else KEY

    def streams(self, x: Labelled) -> bool:
        return self.streamed in x.labels

    @property
    def suits_warpgroups(self) -> bool:
        """One of them owns 64 positions, and most would be idle in atoms' windows of 32."""
        is_long = self.extents[self.owned] > 32
        return self.has_wgmma and is_long and all(x.suits_tma for x in self.staged)

    @property
    def adds_pairs(self) -> bool:
        """Whether the biases are summed in the heads' half type, as eager sums them."""
        dtype, biases = self.precision.dtype, self.biases
        are_alike = all(x.value.dtype == dtype and x.sheet_axes[1] is not None for x in biases)
        return bool(biases) and dtype in HALVES and are_alike

    @property
    def starts_from_biases(self) -> bool:
        """Whether the tensor cores add the products to the biases."""
        return bool(self.biases) and self.precision.dtype in HALVES and self.op.scores.scale == 1

    @property
    def biases(self) -> tuple[Labelled, ...]:
        return self.inputs[3 : 3 + len(self.op.scores.biases)]

    @property
    def needs_d_logits(self) -> bool:
        return self.is_backward and self.op.parts != (Part.D_VALUE,)

    @cached_property
    def products(self) -> list[tuple[Labelled, Labelled]]:
        """The owned and the streamed operand of the logits, and of the probabilities' gradient."""
        query, key, value = self.inputs[:3]
        pairs = [(query, key), (self.inputs[-4], value)] if self.needs_d_logits else [(query, key)]
        return [(b, a) for a, b in pairs] if self.owns_keys else pairs

    @cached_property
    def staged(self) -> list[Labelled]:
        """The inputs that the kernel reads."""
        if self.is_backward and not self.needs_d_logits:
            return [x for x in self.inputs if x not in (self.inputs[2], self.inputs[-1])]
        return list(self.inputs)

    @cached_property
    def batch(self) -> list[int]:
        """From the innermost out, but for those of extent 1."""
        labels = (label for label, n in self.extents.items() if label < QUERY and n > 1)
        return sorted(labels, reverse=True)

    @cached_property
    def summed(self) -> list[int]:
        """The batch axes along which blocks add to the same gradient of a plane."""
        plane = self.results.get(Part.D_PLANE)
        return [label for label in self.batch if plane and label not in plane.labels]

    @cached_property
    def row_axis(self) -> int | None:
        """The one along which most of what streams is shared."""

        def shared(axis: int) -> tuple[int, int]:
            streams = filter(self.streams, self.staged)
            nbytes = sum(self._weight(x) for x in streams if not x.access.stride(axis))
            return nbytes, self.extents[axis]

        if self.summed:
            return max(self.summed, key=shared)
        return max((axis for axis in self.batch if shared(axis)[0]), key=shared, default=None)

    @property
    def rows(self) -> int:
        return 1 if self.row_axis is None else self.extents[self.row_axis]

    def varies_by_row(self, x: Labelled) -> bool:
        return self.row_axis in x.access.strides

    @cached_property
    def shared_planes(self) -> int:
        """How many biases, from the first on, are planes that all rows share."""
        is_shared = [x.is_plane and not self.varies_by_row(x) for x in self.biases]
        return [*is_shared, False].index(False)

    def fragments(self, x: Labelled) -> int:
        """Across a head's width."""
        return -(-self.extents[x.labels[-1]] // SIDE)

    def _weight(self, x: Labelled) -> int:
        """About its bytes for each streamed position."""
        sizes = {self.owned: 64} | {label: self.extents[label] for label in WIDTHS}
        return x.value.dtype.itemsize * math.prod(sizes.get(label, 1) for label in x.labels)
