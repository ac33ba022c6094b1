"""Calls every op of torch's `op_db` compiled, twice, and compares with eager.

    python -m tests.op_db [--samples N] [--jobs N] [--tiled] [NAME ...]

An op is right, or refused with a `FuserError`. Anything else, a crash too, is a fault.
"""

import argparse
import copy
import functools
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import fuser_dist
from fuser_dist.frontend.dynamo import Break
from tests.ranks import DEVICE, cotangent_for

OPS = {op.full_name: op for op in op_db}
DTYPES = [torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool, torch.float16]
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
"""Their elements are whatever the memory held."""

lone_mesh = functools.cache(fuser_dist.init_mesh)


class Draws(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whether an op uses torch's generator, since we draw other numbers than eager."""

    happened = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = function(*args, **(kwargs or {}))
        self.happened |= not torch.equal(before, torch.get_rng_state())
        return result


def tensors_of(nested):
    return [x for x in pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def sample_of(op, dtype, index):
    """New tensors each time, with the same values, strides and sharing."""
    trained = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE.type)
    torch.manual_seed(index)
    sample = list(op.sample_inputs(DEVICE.type, dtype, requires_grad=trained))[index]
    return (sample.input, *sample.args), sample.kwargs


def observed(function, arguments, keywords):
    """The results, the arguments afterwards, and their gradients."""
    given = tensors_of((arguments, keywords))
    result = function(*arguments, **keywords)
    outputs = [x for x in tensors_of(result) if x.requires_grad]
    outputs = [
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in map(dense, outputs)
    ]
    inputs = [x for x in given if x.requires_grad]
    gradients = []
    if outputs and inputs:
        cotangents = [cotangent_for(x, index) for index, x in enumerate(outputs)]
        found = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
        gradients = [dense(x) * 0 if g is None else g for x, g in zip(inputs, found, strict=True)]
    seen = {"results": pytree.tree_leaves(result), "arguments": given, "gradients": gradients}
    seen["trained"] = [x.requires_grad for x in tensors_of(result)]
    return pytree.tree_map_only(torch.Tensor, lambda x: dense(x.detach()), seen)


def dense(tensor):
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def on_tiles(compiled, mesh):
    """Takes and returns whole tensors."""

    def tiled(x):
        if x.layout is not torch.strided or not x.ndim:
            return x
        return DTensor.from_local(x, mesh, [Shard(0)], shape=x.shape, stride=x.stride())

    def call(first, *arguments, **keywords):
        result = compiled(pytree.tree_map_only(torch.Tensor, tiled, first), *arguments, **keywords)
        return pytree.tree_map_only(DTensor, DTensor.full_tensor, result)

    return call


def as_method(op):
    def call(first, *arguments, **keywords):
        return getattr(first, op.name)(*arguments, **keywords)

    op = copy.copy(op)
    op.op = call if op.method_variant else op.op
    return op


def compare(op, dtype, index, tiled):
    try:
        with Draws() as draws:
            op(*(sample := sample_of(op, dtype, index))[0], **sample[1])
        expected = observed(op, *sample_of(op, dtype, index))
    except Exception:
        return []  # Eager has no answer either.
    compiled = fuser_dist.compile(lambda *arguments, **keywords: op.op(*arguments, **keywords))
    called = on_tiles(compiled, lone_mesh()) if tiled else compiled
    for _ in range(2):
        seen = [observed(called, *sample_of(op, dtype, index)), expected]
        if draws.happened or op.name.startswith(UNDEFINED):
            seen = pytree.tree_map_only(torch.Tensor, torch.zeros_like, seen)
        tolerance = {torch.float32: 1e-4, torch.float16: 1e-2}.get(dtype, 1e-6)
        torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compiled._history.trail


def verdict(name, samples, tiled=False):
    """The kind of outcome, and its reason."""
    op = as_method(OPS[name]) if tiled else OPS[name]
    dtype = next((x for x in DTYPES if x in op.supported_dtypes(DEVICE.type)), None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        count = len(list(op.sample_inputs(DEVICE.type, dtype))) if dtype else 0
        found = "right", ""
        # Spread over the samples, which come in order of their kinds.
        for index in sorted(
            {count * (2 * i + 1) // (2 * samples) for i in range(samples) if count}
        ):
            try:
                for step in compare(op, dtype, index, tiled):
                    if isinstance(step, Break) and found[0] == "right":
                        found = "right outside a graph", f"sample {index}: {step.reason}"
            except fuser_dist.FuserError as error:
                found = "refused", f"sample {index}: {error}"
            except Exception:
                return "wrong", f"sample {index}: {traceback.format_exc(-3)}"
    return found


def sweep(names, samples, tiled):
    """In a process of their own, which is replaced when an op kills it."""
    pool, found = None, []
    for name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            kind, message = pool.submit(verdict, name, samples, tiled).result()
        except BrokenProcessPool:
            pool, kind, message = None, "crashed", ""
        if kind != "right":
            print(f"{name}: {kind} {message}", flush=True)
        found.append(kind)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(OPS))
    parser.add_argument("--samples", type=int, default=4, help="of each op")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--tiled", action="store_true", help="as methods of a DTensor on one rank")
    options = parser.parse_args()
    shares = [options.names[job :: options.jobs] for job in range(options.jobs)]
    with ThreadPoolExecutor(options.jobs) as threads:
        kinds = Counter(
            chain.from_iterable(
                threads.map(lambda x: sweep(x, options.samples, options.tiled), shares)
            )
        )
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    sys.exit(bool(kinds["wrong"] or kinds["crashed"]))
