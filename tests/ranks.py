"""Steps all the ranks of a compiled function in one process, and compares with PyTorch."""

import copy
from dataclasses import dataclass

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils import _pytree as pytree

from fuser_dist.codegen import current_target
from fuser_dist.explain import Explanation
from fuser_dist.ir.ops import Accumulate
from fuser_dist.lower.kernels import Backend
from fuser_dist.problem import Machine, cluster
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.projection import project
from fuser_dist.runtime.tracing import Options
from host_ir import simulate
from host_ir.integers import evaluate
from tests.nccl import assert_calls_match
from tests.simulator import SimulatedKernel

R, S = Replicate(), Shard
TILES = (S(0), S(1), S(2))
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ATEN = Backend(generated=None)
KERNELS = Backend(current_target(DEVICE)) if ON_GPU else Backend(generated=SimulatedKernel)
"""The generated kernels themselves: on the GPU, or else on the CPU's model of one."""
QUICKEST = KERNELS if ON_GPU else ATEN


def positions(sharding, mesh, rank):
    """For each dimension, the indices that a rank holds, shaped to index a tensor together."""
    bindings, found = mesh.bindings(rank), []
    for dim, tiling in enumerate(sharding.dimensions):
        index = torch.zeros(1, dtype=torch.int64)
        for piece in tiling:
            start, length = (evaluate(n, bindings) for n in (piece.span.start, piece.span.length))
            index = (index[:, None] * piece.extent + torch.arange(start, start + length)).flatten()
        found.append(index.view(-1, *[1] * (len(sharding.dimensions) - dim - 1)))
    return tuple(found)


def _bits(tensor):
    """Indexing lacks some unsigned types."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(signed.get(tensor.dtype, tensor.dtype))


def split(tensor, sharding, mesh):
    tensor = tensor.detach()
    if not sharding.axes:
        return [tensor if mesh.size == 1 else tensor.contiguous()] * mesh.size
    tiles = (_bits(tensor)[positions(sharding, mesh, rank)] for rank in range(mesh.size))
    return [tile.contiguous().view(tensor.dtype) for tile in tiles]


def join(tiles, sharding, mesh, atomic=False):
    """Ranks that hold copies must hold the same bits, unless a GPU's atomics have added them."""
    whole = tiles[0].new_empty(sharding.shape)
    for rank, tile in enumerate(tiles):
        _bits(whole)[positions(sharding, mesh, rank)] = _bits(tile)
    for tile, expected in zip(tiles, split(whole, sharding, mesh), strict=True):
        if atomic:
            assert_near(tile, expected)
        else:
            torch.testing.assert_close(_bits(tile), _bits(expected), rtol=0, atol=0, equal_nan=True)
    return whole


@dataclass
class Result:
    outputs: list
    gradients: dict
    """By the `id` of the argument or parameter."""
    explanation: Explanation
    bytes_sent: list
    """By the busiest rank, in forward and in backward."""

    @property
    def kernels(self):
        return [kernel for each in self.explanation.passes for kernel in each.kernels]

    def runs_as(self):
        return {kernel.runs_as for kernel in self.kernels}


def cotangent_for(output, index):
    generator = torch.Generator().manual_seed(1000 + index)
    drawn = torch.randn(output.shape, generator=generator).bfloat16()
    return drawn.to(output.device, output.dtype)


def compile_for(function, arguments, placements=None, shape=(1,), backend=QUICKEST, **options):
    transport = options.get("transport") or ("nccl" if backend.generated else "gloo")
    machine = Machine(cluster(shape), backend, transport)
    placements = placements or [None] * len(arguments)
    traced, tensors = project(function, arguments, placements, machine.mesh, Options(**options))
    return fit(traced.problem, machine), traced, tensors


def run(function, arguments, placements=None, shape=(1,), backend=QUICKEST, key=7, **options):
    compilation, traced, tensors = compile_for(
        function, arguments, placements, shape, backend, **options
    )
    sharded = compilation.sharded
    problem, joint, mesh = sharded.problem, sharded.joint, sharded.machine.mesh
    device = DEVICE if backend is not ATEN else torch.device("cpu")
    atomic = device.type == "cuda" and any(isinstance(x.op, Accumulate) for x in joint.graph.nodes)
    inputs = [*tensors, *[torch.tensor(key)] * traced.capture.random]
    inputs = [_moved(x, device) for x in inputs]
    tiles = [split(x, each, mesh) for x, each in zip(inputs, problem.shardings, strict=True)]
    for index in problem.mutated:
        tiles[index] = list(map(copy.deepcopy, tiles[index]))
    known = [[each[rank] for each in tiles] for rank in range(mesh.size)]
    forward = _simulate(compilation.forward.program, known, device, sharded.machine)
    results = zip(*forward.results, strict=True)
    outputs = [
        join(each, sharding, mesh, atomic)
        for sharding, each in zip(sharded.outputs, results, strict=False)
    ]
    gradients, sent = {}, [max(forward.bytes_sent)]
    if joint.gradients:
        lowered, kept = compilation.backward((True,) * len(joint.differentiable))
        cotangents = [
            split(cotangent_for(outputs[i], i) * (i < problem.returned), sharded.outputs[i], mesh)
            for i in joint.differentiable
        ]
        given = [
            [(known[rank] + forward.results[rank])[i] for i in compilation.saved]
            + [each[rank] for each in cotangents]
            for rank in range(mesh.size)
        ]
        backward = _simulate(lowered.program, given, device, sharded.machine)
        sent.append(max(backward.bytes_sent))
        indices = [index for index, is_kept in zip(joint.gradients, kept, strict=True) if is_kept]
        for index, each in zip(indices, zip(*backward.results, strict=True), strict=True):
            gradients[id(tensors[index])] = join(each, problem.shardings[index], mesh, atomic).cpu()
    outputs = [x.cpu() for x in outputs[: problem.returned]]
    return Result(outputs, gradients, Explanation(compilation), sent)


def _simulate(program, arguments, device, machine):
    if program.mesh.size > 1:
        assert_calls_match(program, "symmetric" if machine.transport == "symmetric" else "nccl")
    return simulate(program, arguments, device)


def _moved(tensor, device):
    """With its strides and its offset."""
    if tensor.device.type == device.type:
        return tensor
    storage = tensor.untyped_storage().to(device=device)
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def reference(function, arguments, wide=True):
    """Eager's outputs, and its gradients by the `id` of the arguments and parameters."""

    def widened(x):
        if not isinstance(x, torch.Tensor):
            return x
        dtype = torch.float64 if wide and x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    originals, leaves = list(arguments), list(map(widened, arguments))
    if isinstance(function, torch.nn.Module):
        originals += function.parameters()
        function = copy.deepcopy(function)
        leaves += (function.double() if wide else function).parameters()
    given = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves[: len(arguments)]]
    outputs = [x for x in pytree.tree_leaves(function(*given)) if isinstance(x, torch.Tensor)]
    trained = [(x, cotangent_for(x, i)) for i, x in enumerate(outputs) if x.requires_grad]
    if trained:
        torch.autograd.backward(*zip(*trained, strict=True))
    pairs = zip(originals, leaves, strict=True)
    gradients = {id(x): leaf.grad for x, leaf in pairs if getattr(leaf, "grad", None) is not None}
    return [x.detach() for x in outputs], gradients


TOLERANCES = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(actual, expected, tolerance=None, what="a result"):
    """Relative to the largest expected value, which sums need; exact for integers."""
    assert actual.shape == expected.shape, what
    if not actual.is_floating_point():
        assert actual.dtype == expected.dtype, what
        torch.testing.assert_close(_bits(actual), _bits(expected), msg=lambda m: f"{what}: {m}")
        return
    finite = expected[expected.isfinite()].abs()
    scale = max(float(finite.max()) if finite.numel() else 0, 1e-2)
    torch.testing.assert_close(
        actual.double().cpu(),
        expected.double().cpu(),
        rtol=0,
        atol=(tolerance or TOLERANCES[actual.dtype]) * scale,
        equal_nan=True,
        msg=lambda message: f"{what}: {message}",
    )


def check(function, arguments, placements=None, shape=(1,), tolerance=None, wide=True, **options):
    """Outputs and gradients against float64."""
    result = run(function, arguments, placements, shape, **options)
    outputs, gradients = reference(function, arguments, wide)
    for index, pair in enumerate(zip(result.outputs, outputs, strict=True)):
        assert_near(*pair, tolerance, f"output {index}")
    for index, (key, expected) in enumerate(gradients.items()):
        actual = result.gradients.get(key, torch.zeros_like(expected))
        assert_near(actual, expected, tolerance, f"gradient {index}")
    return result


def randomized(module, dtype=torch.float64):
    """Fresh AlphaFold modules give exactly zero, and fresh norms hide their weights."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.uniform_(0.5, 1.5)
    return module.to(dtype)


def pairs(tokens, channels, batch=1, dtype=torch.float64, trained=True):
    """z, and an asymmetric mask."""
    z = torch.randn(batch, tokens, tokens, channels).to(dtype).requires_grad_(trained)
    return [z, (torch.rand(batch, tokens, tokens) > 0.2).to(dtype)]
