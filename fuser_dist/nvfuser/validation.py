"""Compares a fusion's results with those of eager PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.executor import Device, FusionExecutorCache, as_returned
from fuser_dist.nvfuser.fusion import RANKS, evaluate, in_order
from fuser_dist.nvfuser.tensor_view import TensorView


def validate(
    executor: FusionExecutorCache,
    inputs: Sequence[Any],
    references: Sequence[torch.Tensor] | None,
    device: Device,
    **options: Any,
) -> list[torch.Tensor]:
    """Without `references`, the inputs that are overwritten are compared too."""
    fusion, given = executor.fusion(), executor.bind(inputs)
    views, updated = fusion.returned, []
    if references is None:
        views, updated = fusion.results, [given[old] for old in fusion.updates]
        references = _eager_results(executor, inputs, device)
    outputs = executor.execute(inputs, device=device, **options)
    if len(references) != len(views):
        raise AssertionError(f"there are {len(views)} outputs, but {len(references)} references")
    for index, compared in enumerate(zip(views, outputs + updated, references, strict=True)):
        _compare(index, *compared)
    return outputs


def _eager_results(
    executor: FusionExecutorCache, inputs: Sequence[Any], device: Device
) -> list[torch.Tensor]:
    fusion, given = executor.fusion(), executor.bind(inputs)
    replayed, executable, *_ = executor.compiled(given, device)
    team = executable.team
    if len(team.ranks) > 1 or replayed.traced.capture.random:
        raise Unsupported(
            "eager PyTorch cannot repeat a fusion that is sharded, or that draws without a seed: "
            "give validate its reference_outputs"
        )
    # The copies keep a result that is a view from changing when its input is overwritten.
    for view in fusion.shapes:
        given[view] = given[view].to(team.device, copy=view in fusion.updates)
    with torch.no_grad(), torch.autocast(team.device.type, enabled=False), team.device:
        wanted = [fusion.updates.get(view, view) for view in fusion.returned]
        results = evaluate([*wanted, *fusion.updates.values()], {**given, RANKS: 1})
    return list(map(as_returned, fusion.results, results))


def _compare(index: int, view: TensorView, actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Relative to the largest expected value, since the error of a sum does not shrink with it."""
    expected, tolerance = expected.detach().to(actual.device), 0.0
    if view.type == float4.CODE:
        codes = (float4.unpacked(x, view.order) for x in (actual, expected))
        actual, expected = map(float4.decoded, codes)
    if is_inexact(actual.dtype):
        if actual.dtype.itemsize == 1:
            actual, expected = actual.float(), expected.float()
        magnitudes = expected.abs().nan_to_num(0, 0)
        tolerance = _precision(view) * float(magnitudes.max()) if expected.numel() else 0
    torch.testing.assert_close(
        actual.detach(),
        expected,
        rtol=0,
        atol=tolerance,
        equal_nan=True,
        check_dtype=False,
        msg=lambda message: f"result {index} of the fusion: {message}",
    )


def _precision(view: TensorView) -> float:
    """That of the narrowest type that is rounded to on the way. Narrow types are computed in
    float32 and may round the other way, and wide ones also lose digits in their sums."""

    def precision(dtype: torch.dtype) -> float:
        if not is_inexact(dtype):
            return float4.WIDEST_STEP / float4.LARGEST if dtype == float4.CODE else 0
        return torch.finfo(dtype).eps * {1: 1, 2: 4}.get(dtype.itemsize, 1000)

    computed = [x for x in in_order([view]) if x.is_tensor() and x.function]
    return max((precision(x.type) for x in computed), default=0)
