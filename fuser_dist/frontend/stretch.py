"""Dynamo's graph as stretches of nodes that we compile, between nodes that torch runs itself."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from fuser_dist.errors import Unsupported
from fuser_dist.frontend import dynamo
from fuser_dist.frontend.sources import users_line_of
from fuser_dist.frontend.wholes import whole

_SWITCH = re.compile(r"^_?(set|enter|exit)_[a-z]|^(clear_)?autocast_|_hooks_(dis|en)able$")
_TRANSFORM = re.compile(r"_(vmap|grad|jvp)_increment_nesting|enter_dual_level")
_PLACES_TILES = re.compile(r"^(prim[ _])?(to_local|from_local|full_tensor)$")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
CONSTANTS = (
    *(type(None), type(...), bool, int, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""The types of the operands that are always compiled in."""


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive nodes, with what they need of earlier ones and what later ones need of them."""

    inputs: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...]
    outputs: tuple[Any, ...]

    def users_of(self, value: fx.Node) -> list[fx.Node]:
        return [node for node in self.nodes if node in value.users]

    def split(self, alone: Collection[fx.Node]) -> list[Stretch | fx.Node]:
        """The nodes that are to run `alone`, and stretches of the others, in order.

        Switches of torch's modes run alone as well, since each part is compiled for the modes in
        which it is called.
        """
        apart = {*alone, *filter(is_switch, self.nodes)}
        apart |= {node for node in self.nodes if _unpacks(node) and node.args[0] in apart}
        parts: list[Stretch | fx.Node] = []
        for is_apart, group in itertools.groupby(self.nodes, apart.__contains__):
            nodes = list(group)
            parts += nodes if is_apart else [stretch_of(nodes)]
        return parts

    def hoisted(self) -> list[Stretch | fx.Node]:
        """First the arithmetic on Python's numbers and the arguments' `data`, and then one stretch
        of all else."""
        numeric = {x: None for x in self.inputs if dynamo.is_wrapped_number(x) or _is_number(x)}
        for node in self.nodes:
            is_returned = node.target is torch.scalar_tensor and all(
                user.op == "output" for user in node.users
            )
            if (_is_number(node) or is_returned) and numeric.keys() >= {*node.all_input_nodes}:
                numeric[node] = None
        first = {*numeric, *filter(_is_arguments_data, self.nodes)}
        rest = stretch_of([node for node in self.nodes if node not in first])
        return [*(node for node in self.nodes if node in first), rest]


def stretch_of(nodes: Sequence[fx.Node]) -> Stretch:
    own = set(nodes)
    inputs = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own)
    outputs = (node for node in nodes if not own.issuperset(node.users))
    return Stretch(tuple(inputs), tuple(nodes), tuple(outputs))


def whole_graph(graph: fx.Graph) -> Stretch:
    inputs = tuple(node for node in graph.nodes if node.op == "placeholder")
    nodes = tuple(node for node in graph.nodes if node.op not in ("placeholder", "output"))
    (output,) = graph.find_nodes(op="output")
    (returned,) = output.args
    return Stretch(inputs, nodes, (returned,) if isinstance(returned, fx.Node) else tuple(returned))


def tidy(module: fx.GraphModule) -> None:
    """Takes out what was there for Dynamo alone, and keeps a tuple's items next to it.

    `Tensor.data` is read as an attribute, which our tracer can follow, and once for an argument.
    """
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                if node.target is whole:
                    node.replace_all_uses_with(node.args[0])
                    part.graph.erase_node(node)
                elif name_of(node) == "_get_data_attr":
                    node.target, node.args = getattr, (node.args[0], "data")
                elif _unpacks(node) and node.args[0].op != "placeholder":
                    node.args[0].append(node)
            for node in list(filter(_is_arguments_data, part.graph.nodes)):
                if (first := min(node.all_input_nodes[0].users)) is not node:
                    node.replace_all_uses_with(first)
                    part.graph.erase_node(node)
            part.recompile()


def refuse_placing(nodes: Iterable[fx.Node]) -> None:
    """A tile would be taken for a tensor that all ranks share."""
    for node in nodes:
        if method := _PLACES_TILES.match(name_of(node)):
            where = users_line_of(node)
            raise Unsupported(
                f"{method[2]} handles a DTensor's tiles, at {where}. "
                "Compile single-device code, and place its inputs and parameters outside."
            )


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def function_of(node: fx.Node) -> Callable[..., Any]:
    """What takes the node's arguments and gives its value."""
    if callable(node.target):
        return node.target
    name = node.target
    if node.op == "call_method":
        return lambda self, *arguments, **keywords: getattr(self, name)(*arguments, **keywords)
    attribute = operator.attrgetter(name)(node.graph.owning_module)
    return attribute if node.op == "call_module" else lambda: attribute


def operands_of(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[Any, Any]:
    """Its arguments and keywords."""
    found: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return found[0], found[1]


def is_switch(node: fx.Node) -> bool:
    """Whether it changes one of torch's modes, such as grad or autocast."""
    return node.op == "call_function" and bool(_SWITCH.search(name_of(node)))


def switch(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    arguments, keywords = operands_of(node, values)
    # A tracer would record the switch without making it.
    with torch._C.DisableTorchFunction():
        return function_of(node)(*arguments, **keywords)


def switch_back(rest: Iterable[fx.Node], values: dict[fx.Node, Any]) -> None:
    """After an error, leaves the `with` blocks that were entered."""
    for node in filter(is_switch, rest):
        if values.keys() >= {*node.all_input_nodes}:
            values[node] = switch(node, values)


def is_transform(node: fx.Node) -> bool:
    """Whether one of `torch.func`'s transforms starts here, whose tensors we cannot read."""
    return bool(_TRANSFORM.search(name_of(node)))


def may_attend(node: fx.Node) -> bool:
    """Whether it calls torch's attention, or is a graph within the graph."""
    return "attention" in name_of(node) or node.op == "get_attr"


def reads_data(node: fx.Node) -> bool:
    """It gives the same memory as a tensor of its own, whose writes autograd does not count."""
    return node.target is getattr and node.args[1] == "data"


def may_change_unseen(node: fx.Node) -> bool:
    """Whether Dynamo's graph reads or sets the `data` of this tensor."""
    return any(reads_data(user) or name_of(user) == "set_" for user in node.users)


def _is_arguments_data(node: fx.Node) -> bool:
    """Of a plain one, before any other use of it, so that it may as well be read first of all."""
    if not reads_data(node):
        return False
    (tensor,) = node.all_input_nodes
    if tensor.op != "placeholder" or isinstance(tensor.meta.get("example_value"), DTensor):
        return False
    return all(map(reads_data, sorted(tensor.users)[: sum(map(reads_data, tensor.users))]))


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), _NUMBERS)


def _unpacks(node: fx.Node) -> bool:
    if node.target is not operator.getitem or not isinstance(node.args[0], fx.Node):
        return False
    packed = node.args[0].meta.get("example_value")
    return isinstance(packed, tuple | list) and isinstance(node.args[1], int)
