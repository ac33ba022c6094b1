"""Measures what only long runs show: memory over many steps and sizes, and compile time."""

import argparse
import resource
import time

import torch
from torch import nn

import fuser_dist
from fuser_dist.alphafold import Architecture, PairformerBlock, TriangleMultiplication

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, CHANNELS = (torch.bfloat16, 128) if DEVICE.type == "cuda" else (torch.float32, 2)


def update() -> nn.Module:
    return fuser_dist.compile(TriangleMultiplication(CHANNELS).to(DEVICE, DTYPE))


def pair(tokens: int) -> torch.Tensor:
    return torch.randn(1, tokens, tokens, CHANNELS, device=DEVICE, dtype=DTYPE)


def memory() -> str:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"peak resident {host:.0f} MiB, on the GPU {torch.cuda.memory_allocated() / 2**20:.1f} MiB"
    )


def steps() -> None:
    layer, z = update(), pair(16).requires_grad_()
    for step in range(1, 10_001):
        layer(z).sum().backward()
        if step in (1000, 10_000):
            print(f"after {step} steps: {memory()}")


@torch.no_grad()
def sizes() -> None:
    layer = update()
    for count in range(1, 501):
        layer(pair(509 - count))  # Longest first, so that only a leak raises the peak.
        if count % 100 == 0:
            print(f"after {count} sizes: {memory()}")


@torch.no_grad()
def lengths() -> None:
    layer = update()
    for tokens in (256, 320):
        start = time.perf_counter()
        layer(pair(tokens)).sum().item()
        print(f"the first call at N = {tokens}: {time.perf_counter() - start:.2f} s")


@torch.no_grad()
def blocks() -> None:
    sizes = Architecture()
    update()(pair(4))  # Pays for the imports.
    for count in (1, 10):
        stack = nn.ModuleList(PairformerBlock(sizes) for _ in range(count)).to(DEVICE)

        def whole(s: torch.Tensor, z: torch.Tensor, stack: nn.ModuleList = stack) -> torch.Tensor:
            for block in stack:
                s, z = block(s, z, None, None)
            return z

        s = torch.randn(1, 32, sizes.single_channels, device=DEVICE)
        start = time.perf_counter()
        fuser_dist.compile(whole).explain(s, torch.randn(1, 32, 32, 128, device=DEVICE))
        print(f"{count} blocks as one graph: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, sizes, lengths, blocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
