"""Finds a segment's rows, and restates it as what it does to one of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from fuser_dist.ir.dtypes import HALVES, QUARTERS
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise, Full, Iota, Rearrange, Reduce
from fuser_dist.kernel.types import NAMES
from fuser_dist.schedulers.axes import Axes, Dimension
from fuser_dist.schedulers.row_tile.program import (
    PANEL,
    ColumnSum,
    Folded,
    Generated,
    Input,
    Mapped,
    OuterSum,
    Output,
    Product,
    Result,
    RowProgram,
    RowValue,
    Vector,
    View,
    Weight,
    panels_in,
)
from fuser_dist.schedulers.scheduler import Refused

# A larger gradient would be split among so many blocks that each repeats too much row work.
LARGEST_GRADIENT = 128 * 128


def lift(graph: Graph) -> RowProgram:
    """The segment's first product says which dimensions are rows. Raises `Refused`."""
    first = next(node for node in graph.nodes if isinstance(node.op, Contract))
    for node in graph.nodes:
        if not isinstance(node.op, Contract | Elementwise | Full | Iota | Rearrange | Reduce):
            raise Refused(f"{node.op} is not local to a row")
    for value in graph.values:
        if value.dtype not in NAMES or value.dtype.is_complex or value.dtype in QUARTERS:
            raise Refused(f"{value} is a {value.dtype}")
        if 0 in value.shape:
            raise Refused(f"{value} is empty")
    axes = Axes(graph)
    refusals = []
    for rows in _possible_rows(first):
        try:
            return _Lifter(graph, axes, rows).program()
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else Refused("neither operand is one matrix for all rows")


def _possible_rows(node: Node) -> Iterator[list[Dimension]]:
    """A product's matrix is an operand or its result. The labels that it lacks are the rows."""
    assert isinstance(node.op, Contract)
    labels = (node.op.left, node.op.right, node.op.result)
    tensors = list(zip(node.operands + node.results, labels, strict=True))
    for _, matrix in sorted(tensors, key=lambda tensor: math.prod(tensor[0].shape)):
        value, own = next(tensor for tensor in tensors if tensor[1] is not matrix)
        if len(matrix) == 2 and len(set(own) & set(matrix)) == 1 < len(own):
            yield [(value, dim) for dim, label in enumerate(own) if label not in matrix]


class _Lifter:
    def __init__(self, graph: Graph, axes: Axes, rows: list[Dimension]) -> None:
        self._graph, self._axes = graph, axes
        self._rows = [axes.find(dimension) for dimension in rows]
        self._extents = tuple(value.shape[dim] for value, dim in rows)
        self._lifted: dict[Value, RowValue] = {}
        self._values: list[RowValue] = []
        self._uses = Counter(operand for node in graph.nodes for operand in node.operands)
        self._uses.update(graph.outputs)

    def program(self) -> RowProgram:
        if len(self._rows) > 4:
            raise Refused("a tensor map has at most four dimensions of rows")
        results = tuple(map(self._result, self._graph.outputs))
        program = RowProgram(self._extents, tuple(self._values), results)
        for result in results:
            if isinstance(result, Output) and not program.is_complete(result.view):
                raise Refused(f"{result.view.tensor} has neither all of the rows nor their sum")
        return program

    def _result(self, output: Value) -> Result:
        if output in self._axes.constants:
            raise Refused(f"{output} is a constant")
        node = self._graph.producers[output]
        while self._only_moves(node) or node.op == Elementwise("cast"):
            (operand,) = node.operands
            if operand not in self._graph.producers or not operand.dtype.is_floating_point:
                break
            node = self._graph.producers[operand]
        if not self._sums_rows(node):
            return Output(self._vector(output), self._view(output, 1))
        if math.prod(node.result.shape) != math.prod(output.shape):
            raise Refused(f"{output} is a broadcast of a sum over rows")
        if isinstance(node.op, Contract):
            return self._outer_sum(node, output)
        vector, view = self._vector(node.operands[0]), self._view(output, 1)
        if node.op != Reduce("sum", node.op.dims) or not view.columns:  # type: ignore[attr-defined]
            raise Refused(f"{node.op} of rows is not a column sum")
        if vector.dtype not in (*HALVES, torch.float32):
            raise Refused(f"column sums are kept in float32, not {vector.dtype}")
        return ColumnSum(vector, view)

    def _outer_sum(self, node: Node, output: Value) -> OuterSum:
        left, right = map(self._vector, node.operands)
        if len(self._view(node.result, 2).columns) != 2 or not left.width or not right.width:
            raise Refused(f"{node.op} is not an outer product of two vectors")
        if max(left.width, right.width) < PANEL:
            raise Refused(f"a weight's gradient needs {PANEL} rows or columns")
        if math.prod(self._extents) < max(left.width, right.width):
            raise Refused("it has too few rows for a weight's gradient")
        if panels_in(left.width) * panels_in(right.width) * PANEL**2 > LARGEST_GRADIENT:
            raise Refused(f"cuBLAS is faster for a {left.width} x {right.width} weight gradient")
        assert isinstance(node.op, Contract)
        flipped = self._origin(output, node)[self._view(output, 2).columns[0]]
        view = self._view(output, 2)
        if node.op.result[flipped] not in node.op.left:
            view = replace(view, columns=view.columns[::-1])
        return OuterSum(left, right, view)

    def _origin(self, value: Value, node: Node | None) -> dict[int, int]:
        """Which dimension each of `value`'s is, in the result of `node` or else in an input."""
        dims = {dim: dim for dim in range(value.ndim)}
        while (producer := self._graph.producers.get(value)) is not node:
            assert producer is not None
            if isinstance(producer.op, Rearrange):
                moved = ((dim, producer.op.dims[own]) for dim, own in dims.items())
                dims = {dim: own for dim, own in moved if own is not None}
            (value,) = producer.operands
        return dims

    def _sums_rows(self, node: Node) -> bool:
        """Whether the node reduces the rows, of which it must then leave nothing."""
        if not isinstance(node.op, Contract | Reduce):
            return False
        before, after = (self._view(value, 2).rows for value in (node.operands[0], node.result))
        if all(new is not None or old is None for old, new in zip(before, after, strict=True)):
            return False
        for operand in node.operands:
            axes = zip(self._view(operand, 1).rows, after, self._extents, strict=True)
            if any(extent > 1 and (old is None or new is not None) for old, new, extent in axes):
                raise Refused(f"{node.op} reduces only some of the row dimensions")
        return True

    def _view(self, value: Value, most_columns: int) -> View:
        if value in self._axes.constants:
            raise Refused(f"{value} is a constant")
        axes = [self._axes.find((value, dim)) for dim in range(value.ndim)]
        if any(axes.count(axis) > 1 for axis in self._rows):
            raise Refused(f"{value} mixes rows with each other or with columns")
        rows = tuple(axes.index(axis) if axis in axes else None for axis in self._rows)
        columns = tuple(d for d, extent in enumerate(value.shape) if d not in rows and extent > 1)
        if len(columns) > most_columns:
            raise Refused(f"{value} is more than a vector for each row")
        return View(value, rows, columns)

    def _vector(self, value: Value) -> Vector:
        source = self._lift(value)
        # Whoever takes a vector rounds it anyway.
        if (
            isinstance(source, Mapped)
            and source.node.op == Elementwise("cast")
            and source.value.dtype == value.dtype in HALVES
            and source.node.operands[0].dtype == torch.float32
        ):
            source = source.operands[0]
        return Vector(source, self._width(value), value.dtype)

    def _width(self, value: Value) -> int:
        return self._view(value, 1).width

    def _lift(self, value: Value) -> RowValue:
        if value not in self._lifted:
            self._lifted[value] = self._translate(value)
        return self._lifted[value]

    def _translate(self, value: Value) -> RowValue:
        node = self._graph.producers.get(value)
        if node is None:
            return self._add(Input(value, self._width(value), (), self._view(value, 1)))
        if isinstance(node.op, Full):
            return self._add(Generated(value, 0, (), node, View(value, (), ())))
        width = 0 if value in self._axes.constants else self._width(value)
        if self._sums_rows(node):
            raise Refused(f"{value} is a sum over rows, which only a cast may follow")
        if self._only_moves(node):
            return self._lift(node.operands[0])
        match node.op:
            case Iota():
                return self._add(Generated(value, width, (), node, self._view(value, 1)))
            case Contract():
                return self._add(Product(value, width, (), (self._term(node),)))
            case Reduce() if width == self._width(node.operands[0]):
                return self._lift(node.operands[0])
            case Reduce():
                (operand,) = node.operands
                vector = Vector(self._lift(operand), self._width(operand), operand.dtype)
                return self._add(Folded(value, 0, (), node, vector))
            case Elementwise("add") if width:
                return self._sum(node, width)
        return self._map(node, tuple(map(self._lift, node.operands)))

    def _sum(self, node: Node, width: int) -> RowValue:
        """Products that are only added up become one, with one accumulator."""
        addends = [each for operand in node.operands for each in self._addends(operand)]
        products = [product for each in addends if (product := self._own_product(each))]
        if len(products) < 2:
            return self._map(node, tuple(map(self._lift, node.operands)))
        total = self._add(Product(node.result, width, (), tuple(map(self._term, products))))
        for addend in addends:
            if not self._own_product(addend):
                total = self._map(node, (total, self._lift(addend)))
        return total

    def _addends(self, value: Value) -> list[Value]:
        node = self._graph.producers.get(value)
        is_own = self._uses[value] == 1 and value not in self._axes.constants
        if node and is_own and (node.op == Elementwise("add") or self._only_moves(node)):
            self._view(value, 1)
            return [each for operand in node.operands for each in self._addends(operand)]
        return [value]

    def _own_product(self, value: Value) -> Node | None:
        node = self._graph.producers.get(value)
        if node and isinstance(node.op, Contract) and self._uses[value] == 1:
            return None if self._sums_rows(node) else node
        return None

    def _term(self, node: Node) -> tuple[Vector, Weight]:
        assert isinstance(node.op, Contract)
        sides = zip(node.operands, (node.op.left, node.op.right), strict=True)
        (matrix, labels), (rows, row_labels) = sorted(
            sides, key=lambda side: self._view(side[0], 2).has_rows
        )
        summed = [label for label in labels if label in row_labels]
        if len(labels) != 2 or len(summed) != 1 or summed[0] in node.op.result:
            raise Refused(f"{node.op} is not a product of rows with a weight")
        tensor = matrix
        while (producer := self._graph.producers.get(tensor)) is not None:
            if not isinstance(producer.op, Rearrange):
                raise Refused(f"the weight {matrix} is computed, and can only be copied")
            (tensor,) = producer.operands
        view, dims = self._view(matrix, 2), self._origin(matrix, None)
        if view.has_rows or len(view.columns) != 2 or len(dims) != 2:
            raise Refused(f"{matrix} is not a matrix that all rows share")
        if math.prod(matrix.shape) > Contract.largest_fused_weight(node):
            raise Refused(f"cuBLAS is faster for a weight as large as {matrix.type}")
        row_bytes = tensor.shape[max(dims.values())] * tensor.dtype.itemsize
        if max(matrix.shape) < PANEL or row_bytes % 16:
            raise Refused(f"a weight needs {PANEL} rows or columns, and rows of whole 16 bytes")
        dim = labels.index(summed[0])
        return self._vector(rows), Weight(tensor, dims[dim], dims[1 - dim])

    def _map(self, node: Node, operands: tuple[RowValue, ...]) -> RowValue:
        return self._add(Mapped(node.result, max(each.width for each in operands), operands, node))

    def _add(self, value: RowValue) -> RowValue:
        self._values.append(value)
        return value

    @staticmethod
    def _only_moves(node: Node) -> bool:
        """Whether the node leaves a thread's registers as they are."""
        if node.op == Elementwise("cast"):
            return node.operands[0].dtype in HALVES and node.result.dtype == torch.float32
        return isinstance(node.op, Rearrange) or node.op == Elementwise("copy")
