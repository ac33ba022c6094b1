"""Train a stack of triangle updates to complete distance maps."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math

import torch
from torch.distributed.tensor import Shard, distribute_tensor
from tqdm import tqdm

import fuser_dist
from fuser_dist.cli import options as shared
from fuser_dist.cli import ranks
from fuser_dist.cli.benchmarks import sizes
from fuser_dist.cli.chains import DistanceModel, distance_maps
from fuser_dist.cli.files import checkpoint, outputs
from fuser_dist.cli.files.checkpoint import Checkpoint, Settings
from fuser_dist.errors import FuserError

MOST_LEARNING_RATE = 1e30
"""Not far above it, AdamW's step size overflows float32."""


def main(options: argparse.Namespace) -> int:
    mesh, prepared = ranks.start(options, lambda _: _prepare(options))
    settings, saved = ranks.from_all(prepared)[0]  # Only rank 0 need see the checkpoint.
    tiles = [Shard(0), Shard(1), Shard(2)]
    dtype = options.dtype or shared.default_dtype(options.device)
    wide = torch.promote_types(dtype, torch.float32)

    torch.manual_seed(settings.seed)  # The same weights on every rank.
    model = DistanceModel(settings.channels, settings.blocks).to(options.device, wide)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    losses = saved.restore(model, optimizer) if saved else []
    loss_of = fuser_dist.compile(
        model, strategy=options.strategy, memory_limit=options.memory_limit
    )

    steps = range(len(losses), options.steps)
    # With a delay the bar waits for the first step, so that a refusal to compile stands alone.
    progress = tqdm(
        steps, initial=steps.start, total=steps.stop, delay=0.1, disable=not ranks.is_first()
    )
    for step in progress:
        maps = distance_maps(settings.batch, settings.tokens, seed=settings.seed * 1_000_003 + step)
        batch = [distribute_tensor(t.to(wide), mesh, tiles, src_data_rank=None) for t in maps]
        with torch.autocast(options.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        if not math.isfinite(losses[-1]):
            raise FuserError(f"the loss of step {step + 1} is not finite: lower --learning-rate")
        if options.checkpoint and ((step + 1) % options.save_every == 0 or step == steps[-1]):
            if not all(parameter.isfinite().all() for parameter in model.parameters()):
                raise FuserError(
                    f"the weights of step {step + 1} are not finite: lower --learning-rate"
                )
            checkpoint.save(options.checkpoint, settings, model, optimizer, losses)

    if ranks.is_first():
        report = {"mesh": list(mesh.shape), "resumed_at": steps.start, "losses": losses}
        summary = f"loss {losses[0]:.4f} at step 1, {losses[-1]:.4f} at step {len(losses)}"
        print(json.dumps(dataclasses.asdict(settings) | report) if options.json else summary)
    return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    shared.add_mesh(parser, default="the ranks that were launched, or one")
    add("--steps", type=shared.positive, default=200, help="in all, those of earlier runs included")
    add("--tokens", type=shared.positive, metavar="N", help=f"default: {usual.tokens}")
    add("--channels", type=shared.positive, metavar="C", help=f"default: {usual.channels}")
    add("--blocks", type=shared.positive, metavar="K", help=f"default: {usual.blocks}")
    add("--batch", type=shared.positive, metavar="B", help=f"default: {usual.batch}")
    add("--learning-rate", type=float, metavar="RATE", help=f"default: {usual.learning_rate}")
    add("--seed", type=shared.seed, help=f"default: {usual.seed}")
    add("--dtype", type=shared.dtype, help="default: bf16 (by autocast) on a GPU, else fp32")
    add(
        "--checkpoint",
        type=shared.file,
        metavar="FILE",
        help="saved to, and resumed from if it exists",
    )
    add("--save-every", type=shared.positive, default=10, metavar="STEPS", help="default: 10")
    shared.add_compiler_options(parser)
    shared.add_device(parser)
    shared.add_json(parser)


def _prepare(options: argparse.Namespace) -> tuple[Settings, Checkpoint | None]:
    if options.dtype == torch.float16:
        raise FuserError("float16 needs loss scaling, which this loop leaves out: use bfloat16")
    if options.learning_rate is not None and not 0 < options.learning_rate <= MOST_LEARNING_RATE:
        raise FuserError(
            f"--learning-rate must be positive and at most {MOST_LEARNING_RATE}, "
            f"not {options.learning_rate}"
        )
    path, saved = options.checkpoint, None
    if path and ranks.is_first():
        outputs.prepare(path)
        saved = checkpoint.load(path) if path.exists() else None
    asked = {
        field.name: value
        for field in dataclasses.fields(Settings)
        if (value := getattr(options, field.name)) is not None
    }
    settings = saved.settings if saved else Settings(**asked)
    for name, value in asked.items():
        if value != (before := getattr(settings, name)):
            raise FuserError(f"{path} was trained with {name} {before}, not {value}")
    _check_sizes(settings)
    return settings, saved


def _check_sizes(settings: Settings) -> None:
    pairs = settings.batch, settings.tokens, settings.tokens
    sizes.check_elements((*pairs, settings.channels))
    sizes.check_weights(
        lambda: DistanceModel(settings.channels, 1), settings.channels, settings.blocks
    )
    # Every rank draws the whole maps: three features and a distance for each pair, in float32.
    needed = math.prod(pairs) * 4 * torch.float32.itemsize
    sizes.check_memory(
        "the distance maps", needed, sizes.host_memory(), "lower --tokens or --batch"
    )
