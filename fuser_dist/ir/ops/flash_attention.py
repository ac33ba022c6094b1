"""ATen's flash attention, as two torch ops that take any batch dimensions on either device.

Unlike `Attention`, forward returns each query's log-sum-exp and backward takes it. Both are left to
ATen, and `aten_rules.py` lets them work on tiles of the batch and the heads.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fuser_dist.ir.dtypes import HALVES, widened

_WIDTH_STEP, _MOST_WIDTH = 8, 256
"""The GPU's kernel takes widths of these multiples, up to this."""
_aten = torch.ops.aten


def takes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, is_causal: bool
) -> bool:
    if not query.numel() or not key.numel() or query.shape[-1] != value.shape[-1]:
        return False
    if not query.is_cuda:
        return not dropout
    return (
        query.dtype in HALVES
        and query.shape[-1] <= _MOST_WIDTH
        # The kernel aligns a causal mask with the last key, and torch's attention with the first.
        and (not is_causal or query.shape[-2] == key.shape[-2])
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def blank_state(device: torch.device) -> list[torch.Tensor]:
    """Zeros in the place of the Philox seed and offset, which only dropout has."""
    return [torch.zeros(shape, dtype=torch.uint64, device=device) for shape in ((2,), ())]


def _forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    is_causal: bool,
    scale: float,
) -> list[torch.Tensor]:
    """The result and the log-sum-exp. With dropout, which draws from torch's generator, also the
    seed and the offset."""
    heads = map(_packed, (query, key, value))
    if query.is_cpu:
        output, sums, *state = _aten._scaled_dot_product_flash_attention_for_cpu(
            *heads, dropout, is_causal, scale=scale
        )
    else:
        output, sums, _, _, _, _, *state, _ = _aten._scaled_dot_product_flash_attention(
            *heads, dropout, is_causal, scale=scale
        )
    results = [_unpacked(output, query), sums.reshape(query.shape[:-1])]
    return results + state if dropout else results


def _backward(
    cotangent: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    sums: torch.Tensor,
    state: Sequence[torch.Tensor],
    dropout: float,
    is_causal: bool,
    scale: float,
) -> list[torch.Tensor]:
    heads = list(map(_packed, (cotangent, query, key, value, output)))
    sums = sums.reshape(heads[0].shape[:-1]).contiguous()
    if query.is_cpu:
        gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *heads, sums, dropout, is_causal, scale=scale
        )
    else:
        lengths = None, None, query.shape[-2], key.shape[-2]
        state = state or blank_state(query.device)
        gradients = _aten._scaled_dot_product_flash_attention_backward(
            *heads, sums, *lengths, dropout, is_causal, *state, scale=scale
        )
    return list(map(_unpacked, gradients, (query, key, value)))


def _packed(x: torch.Tensor) -> torch.Tensor:
    """As [batch, heads, sequence, width]. Zeros that pad the width change no logit."""
    x = x.reshape(-1, *x.shape[-3:]).contiguous()
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % _WIDTH_STEP) else x


def _unpacked(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x[..., : like.shape[-1]].reshape(like.shape)


def _forward_types(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, *_: object
) -> list[torch.Tensor]:
    sums = query.new_empty(query.shape[:-1], dtype=widened(query.dtype))
    return [query.new_empty(query.shape), sums, *(blank_state(query.device) if dropout else ())]


def _backward_types(*arguments: torch.Tensor) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in arguments[1:4]]


_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define(
    "flash_attention(Tensor query, Tensor key, Tensor value, float dropout, bool is_causal, "
    "float scale) -> Tensor[]"
)
_LIBRARY.define(
    "flash_attention_backward(Tensor cotangent, Tensor query, Tensor key, Tensor value, "
    "Tensor output, Tensor sums, Tensor[] state, float dropout, bool is_causal, float scale) "
    "-> Tensor[]"
)
_LIBRARY.impl("flash_attention", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("flash_attention", _forward_types, "Meta")
_LIBRARY.impl("flash_attention_backward", _backward, "CompositeExplicitAutograd")
_LIBRARY.impl("flash_attention_backward", _backward_types, "Meta")
