"""An all-reduce of a few numbers between the ranks' CPUs, which names a rank that is missing."""

from __future__ import annotations

import torch

from host_ir import Network


def maxima(network: Network, ranks: tuple[int, ...], numbers: torch.Tensor) -> torch.Tensor:
    """In each round a rank hears from one twice as far away."""
    here, size, heard = ranks.index(network.rank), len(ranks), torch.empty_like(numbers)
    for distance in (1 << power for power in range((size - 1).bit_length())):
        sends, receives = {(here + distance) % size: numbers}, {(here - distance) % size: heard}
        network.exchange(ranks, numbers.device, sends, receives)
        numbers = torch.maximum(numbers, heard)
    return numbers
