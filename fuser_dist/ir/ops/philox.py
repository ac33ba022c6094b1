"""Philox 4x32-10 (Salmon et al., 2011) in ATen, bit for bit what the generated kernels compute."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(key: Sequence[torch.Tensor], counter: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Four random words from two words of key and four of counter, each held in an int64."""
    a, b, c, d = counter
    for _ in range(10):
        low_a, high_a = _words(a * _MULTIPLIERS[0])
        low_c, high_c = _words(c * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = [(word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def uniform(key: torch.Tensor, stream: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """A float32 in [0, 1) for each index. Four neighbouring indices share one counter."""
    words = philox(_words(key), _words(index >> 2) + _words(stream))
    word = torch.stack(words).gather(0, (index & 3)[None])[0]
    return (word >> 8).float() * 2.0**-24


def _words(value: torch.Tensor) -> list[torch.Tensor]:
    return [value & _WORD, (value >> 32) & _WORD]
