"""Keeps a stack's pair and MSA tensors in bf16, where the model keeps them in float32.

The model's code never sees that. A block's graph widens them first and narrows them last, and the
stack's results are widened again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from fuser_dist.frontend.trace import pytree

Shapes = Collection[tuple[int, ...]]


def call_widened(
    method: Callable[..., Any], shapes: Shapes, arguments: Any, keywords: dict[str, Any]
) -> Any:
    """Dynamo traces this with the block. `shapes` are those of the tensors that were narrowed."""
    arguments = [_cast(x, shapes, torch.float32) for x in arguments]
    keywords = {name: _cast(x, shapes, torch.float32) for name, x in keywords.items()}
    result = method(*arguments, **keywords)
    if isinstance(result, tuple):
        return tuple(_cast(x, shapes, torch.bfloat16) for x in result)
    return _cast(result, shapes, torch.bfloat16)


def widened(result: Any, shapes: Shapes) -> Any:
    return pytree.tree_map(lambda x: _cast(x, shapes, torch.float32), result)


def _cast(x: Any, shapes: Shapes, dtype: torch.dtype) -> Any:
    is_among = isinstance(x, torch.Tensor) and x.is_floating_point() and tuple(x.shape) in shapes
    return x.to(dtype) if is_among else x
