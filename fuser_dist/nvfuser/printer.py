"""Prints a fusion as the Python function that defines it again, in nvFuser's format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from fuser_dist.nvfuser.domain import IterDomain
from fuser_dist.nvfuser.enums import DataType, ParallelType
from fuser_dist.nvfuser.fusion import Fusion
from fuser_dist.nvfuser.pytorch_utils import python_scalar_to_nvfuser_dtype
from fuser_dist.nvfuser.tensor_view import Call, Scalar, TensorView, Val

Names = Mapping[Val, str]


def format_fusion(fusion: Fusion) -> str:
    values = [x for x in fusion.vals() if not _is_literal(x)]
    calls = list(dict.fromkeys(x.call for x in values if x.call))
    made = sorted((x for call in calls for x in call.results if x), key=lambda x: x.serial)
    names = {x: f"tv{n}" for n, x in enumerate(filter(Val.is_tensor, made))}
    names |= {x: f"c{n}" for n, x in enumerate(filter(Val.is_scalar, made))}
    lines = [_statement(call, names) for call in calls]
    lines += [f"fd.add_output({names[x]})" for x in fusion.returned]
    for old, new in fusion.updates.items():
        lines.append(f"fd.add_output({names[new]}, alias_input={names[old]})")
    views = [x for x in values if isinstance(x, TensorView)]
    if annotations := [f"{names[x]}.{line}" for x in views for line in _annotations(x, names[x])]:
        lines += ["import torch", "from fuser_dist import MemoryType, ParallelType, multidevice"]
        lines += annotations
    body = "".join(f"    {line}\n" for line in lines or ["pass"])
    return f"def nvfuser_fusion(fd : FusionDefinition) -> None :\n{body}"


def format_script(fusion: Fusion, inputs: str | None) -> str:
    """`inputs` is from `format_inputs`."""
    script = (
        f"# torch {torch.__version__}\n"
        "import torch\n"
        "from fuser_dist import FusionDefinition, DataType\n"
        f"{format_fusion(fusion)}"
        "with FusionDefinition() as fd:\n"
        "    nvfuser_fusion(fd)\n"
    )
    return script if inputs is None else f"{script}\ninputs = {inputs}\nfd.execute(inputs)\n"


def format_inputs(inputs: Sequence[Any]) -> str:
    """A list of the same numbers, and of random tensors with the same types and strides."""
    plain = (x.item() if isinstance(x, np.generic) else x for x in inputs)
    items = (_random_like(x) if torch.is_tensor(x) else _expression(x, {}) for x in plain)
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"


def _random_like(x: torch.Tensor) -> str:
    def random(shape: Sequence[int]) -> str:
        as_bytes = x.dtype in (torch.float8_e8m0fnu, DataType.Float4_e2m1fn_x2.value)
        dtype = torch.uint8 if as_bytes else x.dtype
        made = f"torch.testing.make_tensor({tuple(shape)}, dtype={dtype}, device='{x.device}')"
        return f"{made}.view({x.dtype})" if as_bytes else made

    if x.is_contiguous():
        return random(x.shape)
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return f"{random([last + 1])}.as_strided({tuple(x.shape)}, {x.stride()})"


def _is_literal(x: Val) -> bool:
    """Whether a Python number means the same."""
    if not isinstance(x, Scalar) or x.value is None:
        return False
    return python_scalar_to_nvfuser_dtype(x.value) is x.dtype()


def _statement(call: Call, names: Names) -> str:
    results = ", ".join(names[x] if x else "_" for x in call.results)
    arguments = [_expression(x, names) for x in call.arguments]
    arguments += [f"{name}={_expression(x, names)}" for name, x in call.keywords.items()]
    return f"{results} = fd.{call.name}({', '.join(arguments)})"


def _expression(x: Any, names: Names) -> str:
    match x:
        case Scalar() if _is_literal(x):
            return _expression(x.value, names)
        case Val():
            return names[x]
        case list() | tuple():
            return f"[{', '.join(_expression(item, names) for item in x)}]"
        case Enum():
            return f"{type(x).__name__}.{x.name}"
        case None | bool() | int():
            return repr(x)
        case float() if not math.isfinite(x):
            return f'float("{x}")'
        case float():
            return f"{x:#.6g}" if float(f"{x:.6g}") == x else repr(x)
        case complex():
            return f"complex({_expression(x.real, names)}, {_expression(x.imag, names)})"
    raise TypeError(f"a {type(x).__name__} cannot be printed as an argument")


def _annotations(view: TensorView, name: str) -> Iterator[str]:
    """Calls of its methods. Those on reduced axes are left out, as the operands decide there."""
    if mesh := view.mesh:
        ranks = torch.tensor(mesh.ranks).view(mesh.shape).tolist()
        yield f"set_device_mesh(multidevice.DeviceMesh(torch.tensor({ranks})))"
    if view.memory_type:
        yield f"set_memory_type({_expression(view.memory_type, {})})"
    if view.allocation_order:
        axes = ", ".join(f"{name}.axis({view.places[dim]})" for dim in view.allocation_order)
        yield f"set_allocation_domain([{axes}], True)"
    # From the last axis to the first, so that no split renumbers those that are still to come.
    for domain, place in reversed(list(zip(view.dimensions, view.places, strict=True))):
        yield from _transformations(domain, place)


def _transformations(domain: IterDomain, place: int) -> Iterator[str]:
    if domain.parts:
        yield f"{'inner' if domain.is_factor_inner else 'outer'}_split({place}, {domain.factor})"
        yield from _transformations(domain.parts[1], place + 1)
        yield from _transformations(domain.parts[0], place)
    if domain.swizzle:
        yield f"swizzle1d({place}, {_expression(domain.swizzle, {})})"
    if domain.type is not ParallelType.serial:
        yield f"axis({place}).parallelize({_expression(domain.type, {})})"
