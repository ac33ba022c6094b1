"""A differential fuzzer. `python -m tests.fuzz FIRST COUNT` runs those seeds.

A seed draws a graph, its arguments' dtypes, strides and offsets, a mesh, placements, a strategy, a
transport and perhaps a memory limit. Outputs and gradients are compared with eager PyTorch in
float64.
"""

import argparse
import contextlib
import math
import random
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F

from fuser_dist import DoesNotFit
from fuser_dist.sharding.contraction import STRATEGIES
from tests import few_rows
from tests.ranks import KERNELS, ON_GPU, QUICKEST, R, S, check, compile_for

MESHES = [(1,), (1,), (2,), (3,), (5,), (2, 2), (2, 3), (1, 4), (4, 2), (2, 2, 2), (1, 3, 2)]
EXTENTS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 33]
LONG_ROWS = [513, 514, 519, 1024]
FIRST_WITH_SCANS = 1_000_000
"""Smaller seeds keep their graphs, since tests name some."""
# With these thresholds, small tensors take the paths that are meant for large ones.
AS_IF_LARGE = {
    "cut.bucket.BUCKET_BYTES": 64,
    "cut.saving._FREE_SUM": 2,
    "cut.saving._SHORT_ROW": 4,
    "schedulers.nest.tilings.tiling._ONE_WAVE": 1e-6,
    "segment.broadcasts._FEWEST_COPIES": 2,
    "segment.broadcasts._HIDDEN": 0,
    "segment.broadcasts._LAUNCH": 0,
    "lower.products._HEAVY_SIDE": 2,
    "lower.products._HEAVY_WORK": 0,
    "segment.floats._LEAST_SIDE": 2,
    "segment.one_pass.LONG_ROW": 4,
    "sharding.layout._SMALL_SUM": 0,
    "transforms.skewing._FEWEST_ELEMENTS": 0,
    "transforms.skewing._FEWEST_MATRICES": 1,
    "transforms.sparse_sums._FEWEST_ENTRIES": 0,
    "transforms.sparse_sums._SHORTEST_ROW": 1,
    "transforms.splitting.SHORTEST_RUN": 8,
}
# All are smooth, so that rounding cannot flip a branch, and none amplifies errors much.
UNARY = [torch.sin, torch.tanh, torch.sigmoid, torch.neg, F.silu, F.gelu, lambda x: x * 0.5 + 1]
BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 2)]


class Case:
    """Builds its function a step at a time, on example values."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = chance.choice([torch.float64] * 3 + [torch.float32] * 2 + [torch.bfloat16])
        self.extents = chance.choices(EXTENTS, k=3)
        self.arguments, self.steps, self.values = [], [], []
        shape = chance.choices(self.extents, k=chance.randint(1, 4))
        self.argument([*shape[:1], chance.choice(LONG_ROWS)] if chance.random() < 0.1 else shape)
        wanted = chance.randint(1, 4 if self.dtype == torch.bfloat16 else 9)
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        kinds += [self.scan] if seed >= FIRST_WITH_SCANS else []
        for _ in range(wanted):
            floats = [i for i, x in enumerate(self.values) if x.is_floating_point() and x.ndim]
            index = chance.choice(floats[-3:])
            function, *others = chance.choice(kinds)(self.values[index])
            result = function(*(self.values[i] for i in (index, *others)))
            if result.numel() <= 50_000:
                self.steps.append((function, (index, *others)))
                self.values.append(result)
        floats = [i for i, x in enumerate(self.values) if x.is_floating_point()]
        self.outputs = sorted({floats[-1], chance.choice(floats)})
        self.shape = chance.choice(MESHES)
        self.placements = [
            [chance.choice([R, *[S(d) for d in range(x.ndim)] * 2]) for _ in self.shape]
            if chance.random() < 0.75 and self.shape != (1,)
            else None
            for x in self.arguments
        ]
        self.strategy = chance.choice(["auto", *STRATEGIES])

    def function(self):
        steps, outputs = self.steps, self.outputs

        def function(*arguments):
            given, values = iter(arguments), []
            for step, operands in steps:
                values.append(step(*(values[i] for i in operands)) if step else next(given))
            return [values[i] for i in outputs]

        return function

    def argument(self, shape, scale=1, below=None):
        """A float, or with `below` an integer, laid out in any order with gaps and an offset."""
        chance, shape = self.chance, list(shape)
        order = chance.sample(range(len(shape)), len(shape))
        order = order if chance.random() < 0.4 else sorted(order)
        strides, size = [0] * len(shape), chance.choice([1, 1, 1, 2])
        for dim in reversed(order):
            strides[dim], size = size, size * (shape[dim] + chance.choice([0, 0, 0, 1]))
        offset = chance.choice([0, 0, 1, 3])
        if below:
            memory = torch.randint(0, below, (size + offset,))
        else:
            memory = (torch.randn(size + offset) * scale).to(self.dtype)
        tensor = memory.as_strided(shape, strides, offset).detach()
        self.arguments.append(tensor.requires_grad_(not below and chance.random() < 0.7))
        self.steps.append((None, ()))
        self.values.append(tensor.detach())
        return len(self.values) - 1

    def partner(self, x):
        alike = [i for i, y in enumerate(self.values) if (y.shape, y.dtype) == (x.shape, x.dtype)]
        if self.chance.random() < 0.4:
            return self.chance.choice(alike)
        shape = [self.chance.choice([n, n, 1]) for n in x.shape]
        return self.argument(shape[self.chance.choice([0, 0, 1, x.ndim]) :])

    def dim(self, x):
        return self.chance.randrange(x.ndim)

    def step_unary(self, x):
        return (self.chance.choice(UNARY),)

    def step_binary(self, x):
        return self.chance.choice(BINARY), self.partner(x)

    step_another_binary = step_binary

    def step_where(self, x):
        mask = self.argument(x.shape[self.dim(x) :], below=2)
        return (lambda x, m, y: torch.where(m > 0, x, y)), mask, self.partner(x)

    def step_reduce(self, x):
        dims = self.chance.sample(range(x.ndim), self.chance.randint(1, x.ndim))
        reduce, keep = self.chance.choice([torch.mean, torch.logsumexp]), self.chance.random() < 0.5
        return (lambda x: reduce(x, dims, keepdim=keep),)

    def step_normalize(self, x):
        dim = self.dim(x)
        return (
            self.chance.choice(
                [
                    lambda x: x.softmax(dim),
                    lambda x: F.layer_norm(x, x.shape[dim:], eps=0.5),
                    lambda x: x - x.var(dim, correction=0, keepdim=True).tanh(),
                ]
            ),
        )

    def step_affine_norm(self, x):
        row = x.shape[self.dim(x) :]
        kept = [self.chance.choice([n, 1, 1]) for n in x.shape[: x.ndim - len(row)]]
        scale, shift = (self.argument([*kept, *row]) for _ in range(2))
        return (lambda x, a, b: F.layer_norm(x, row, eps=0.5) * a + b), scale, shift

    def step_permute(self, x):
        order = self.chance.sample(range(x.ndim), x.ndim)
        return (lambda x: x.permute(order),)

    def step_reshape(self, x):
        shape, left = [], x.numel()
        for _ in range(self.chance.randint(0, 3)):
            shape.append(self.chance.choice([n for n in range(1, 17) if left % n == 0]))
            left //= shape[-1]
        dim = self.dim(x)
        return (self.chance.choice([lambda x: x.reshape(*shape, left), lambda x: x.flatten(dim)]),)

    def step_slice(self, x):
        dim = self.dim(x)
        start, step = self.chance.randrange(x.shape[dim]), self.chance.choice([1, 1, 2])
        stop = self.chance.randint(start + 1, x.shape[dim])
        return (lambda x: x[(*[slice(None)] * dim, slice(start, stop, step))],)

    def step_cat(self, x):
        dim = self.dim(x)
        return (lambda x, y: torch.cat([x, y.expand_as(x)], dim)), self.partner(x)

    def step_rotate(self, x):
        dim = self.dim(x)
        cut = self.chance.choice([x.shape[dim] // 2, self.chance.randrange(x.shape[dim])])

        def rotate(x, y):
            before, after = x.tensor_split([cut], dim)
            return x * y + torch.cat([-after, before], dim)

        return rotate, self.partner(x)

    def step_interleave(self, x):
        def swap_pairs(x, y):
            even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
            return torch.stack([-odd, even], -1).flatten(-2) * y

        def interleave(x, y):
            return torch.stack([x, y.expand_as(x)], -1).flatten(-2).sin()

        return self.chance.choice(
            [interleave, *[swap_pairs] * (x.shape[-1] % 2 == 0)]
        ), self.partner(x)

    def step_pad(self, x):
        widths = [self.chance.choice([0, 1, 4]) for _ in range(2 * self.chance.randint(1, x.ndim))]
        return (lambda x: F.pad(x, widths[:4], value=0.5),)

    def step_split_in_parts(self, x):
        dim, count = self.dim(x), self.chance.randint(2, 4)
        parts = [(*[slice(None)] * dim, slice(n, None, count)) for n in range(count)]
        if self.chance.random() < 0.5:
            return (lambda x: torch.cat([x[part].tanh() for part in parts], dim),)
        return (lambda x: torch.cat([each.sin() for each in x.chunk(count, dim)][::-1], dim),)

    def step_in_groups(self, x):
        dim = self.dim(x)
        groups = self.chance.choice([n for n in range(1, 9) if x.shape[dim] % n == 0])

        def normalize(x):
            grouped = x.tanh().reshape(*x.shape[:dim], groups, -1)
            return F.layer_norm(grouped, grouped.shape[-1:], eps=0.5).view(x.shape) * x

        return (normalize,)

    def step_expand(self, x):
        dim, extent = self.dim(x), self.chance.choice(self.extents)
        return (lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], extent, *x.shape[dim:]),)

    def step_in_place(self, x):
        dim = self.dim(x)

        def update(x, y):
            x = x.clone()
            x.select(dim, -1).mul_(0.5)
            return x.add_(y)

        return update, self.partner(x)

    def step_linear(self, x):
        weight = self.argument([self.chance.choice(self.extents), x.shape[-1]], x.shape[-1] ** -0.5)
        return F.linear, weight

    def step_sum_of_products(self, x):
        shape = [self.chance.choice(self.extents), x.shape[-1]]
        weights = [self.argument(shape, x.shape[-1] ** -0.5) for _ in range(2)]
        return (lambda x, a, b: F.linear(x, a) + F.linear(x.sin(), b)), *weights

    def step_einsum(self, x):
        chance, left = self.chance, "abcdefghijklm"[: x.ndim]
        shared = chance.sample(left, chance.randint(1, min(x.ndim, 3)))
        right = chance.sample([*shared, "z"], len(shared) + 1)
        result = [label for label in left + "z" if label != shared[0]]
        result = "".join(chance.sample(result, len(result)))
        extents = dict(zip(left, x.shape, strict=True), z=chance.choice(self.extents))
        other = self.argument([extents[label] for label in right], extents[shared[0]] ** -0.5)
        return (lambda x, y: torch.einsum(f"{left},{''.join(right)}->{result}", x, y)), other

    def scan(self, x):
        dim = self.dim(x)
        return (lambda x: x.cumsum(dim) / math.sqrt(x.shape[dim]),)

    def step_take(self, x):
        dim, count = self.dim(x), self.chance.choice(self.extents)
        if self.chance.random() < 0.5:
            return (lambda x, i: x.index_select(dim, i)), self.argument([count], below=x.shape[dim])
        shape = [count if d == dim else self.chance.randint(1, n) for d, n in enumerate(x.shape)]
        return (lambda x, i: x.gather(dim, i)), self.argument(shape, below=x.shape[dim])

    def step_accumulate(self, x):
        dim, count = self.dim(x), self.chance.choice(self.extents)
        shape = [count if d == dim else n for d, n in enumerate(x.shape)]
        scale = min(1, math.sqrt(count / x.shape[dim]))
        index = self.argument([x.shape[dim]], below=count)
        return (lambda x, i: x.new_zeros(shape).index_add(dim, i, x, alpha=scale)), index


def fuzz(seed, backend=QUICKEST):
    with contextlib.ExitStack() as patches:
        for name, threshold in AS_IF_LARGE.items() if seed % 5 == 0 else ():
            patches.enter_context(mock.patch(f"fuser_dist.{name}", threshold))
        if seed % 5 == 1:
            patches.enter_context(few_rows.left_to_cublas())
        _fuzz(seed, backend)


def _fuzz(seed, backend):
    case = Case(seed)
    call = case.function(), case.arguments, case.placements, case.shape
    options = {"backend": backend, "strategy": case.strategy}
    options |= {"transport": "symmetric"} if seed % 4 == 1 else {}
    tolerance = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 0.2}[case.dtype]
    peak = check(*call, tolerance, **options).explanation.peak_memory
    if case.chance.random() < 0.3:
        options["memory_limit"] = limit = max(int(peak * case.chance.uniform(0.6, 1)), 1)
        try:
            compile_for(*call, **options)
        except DoesNotFit:
            return
        assert check(*call, tolerance, **options).explanation.peak_memory <= limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--kernels", action="store_true", help="simulate the CUDA kernels")
    options, failures = parser.parse_args(), 0
    torch.set_num_threads(1)
    for seed in range(options.first, options.first + options.count):
        try:
            fuzz(seed, KERNELS if options.kernels else QUICKEST)
        except Exception as error:
            failures += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {place.name}: {error!r:.200}", flush=True)
    print(f"{options.count} cases on the {'GPU' if ON_GPU else 'CPU'}, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
