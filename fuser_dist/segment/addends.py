"""Has cuBLAS add a bias to its product, which then need not be stored in float32.

    %p: float32 = contract(%x, %w)
    %b: float32 = cast(%bias)          ->    %y: float16 = add_product(%x, %w, %bias)
    %y: float16 = cast(add(%p, %b))

It also adds a product to an earlier one in place, where a kernel would be launched only for that.
A row tile does as much in its registers, so the products that it takes are left as they are.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import AddProduct, Contract, Elementwise
from fuser_dist.schedulers import choose
from fuser_dist.schedulers.scheduler import Segment, Target
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.tiles import loop_of


def fold_addends(graph: Graph, target: Target) -> Graph:
    folder = _Folder(graph, target)
    folded = {
        node: new for node in graph.nodes if (new := folder.bias(node) or folder.products(node))
    }
    return graph.with_replaced(folded)


@dataclass(frozen=True)
class _Folder:
    graph: Graph
    target: Target

    def bias(self, rounding: Node) -> Node | None:
        if rounding.op != Elementwise("cast"):
            return None
        total = self._private_maker(rounding.operands[0])
        if total is None or total.op != Elementwise("add"):
            return None
        widening = self.graph.producers.get(total.operands[1])
        if widening is None or widening.op != Elementwise("cast"):
            return None
        return self._added(total.operands[0], widening.operands[0], rounding.result)

    def products(self, total: Node) -> Node | None:
        """For one of the additions in a sum of products, if no kernel reads that sum."""
        if not self._sums_products(total):
            return None
        last = total
        while self._private_maker(last.result):
            (user,) = self.graph.users[last.result]
            if not self._sums_products(user):
                break
            last = user
        if not all(
            isinstance(user.op, Contract | Reshard) for user in self.graph.users[last.result]
        ):
            return None
        return self._added(total.operands[1], total.operands[0], total.result)

    def _sums_products(self, node: Node) -> bool:
        if node.op != Elementwise("add") or loop_of(node) or len(set(node.operands)) < 2:
            return False
        earlier, later = node.operands
        if not (maker := self._private_maker(earlier)) or not self._by_cublas(later):
            return False
        return bool(self._by_cublas(earlier)) or self._sums_products(maker)

    def _added(self, value: Value, addend: Value, result: Value) -> Node | None:
        product = self._by_cublas(value)
        if product is None or any(x.dtype != result.dtype for x in (*product.operands, addend)):
            return None
        assert isinstance(product.op, Contract)
        return Node(AddProduct(product.op), (*product.operands, addend), (result,), product.source)

    def _by_cublas(self, value: Value) -> Node | None:
        """The product that makes a value for one user, if no scheduler takes it."""
        product = self._private_maker(value)
        if product is None or not isinstance(product.op, Contract):
            return None
        alone = Graph(tuple(dict.fromkeys(product.operands)), (product,), product.results)
        return None if choose(Segment(alone), self.target).scheduler else product

    def _private_maker(self, value: Value) -> Node | None:
        is_private = len(self.graph.users[value]) == 1 and value not in self.graph.outputs
        return self.graph.producers.get(value) if is_private else None
