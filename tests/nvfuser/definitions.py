"""Defines fusions, and runs them here or on simulated ranks."""

import copy
from dataclasses import dataclass

import torch

from fuser_dist import DataType, FusionDefinition, ParallelType
from fuser_dist.explain import Explanation
from fuser_dist.nvfuser.domain import sharding_of
from fuser_dist.nvfuser.replay import replay
from fuser_dist.problem import Machine, cluster
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.signature import signature_of
from host_ir import simulate
from tests.ranks import DEVICE, QUICKEST, join, split
from tests.samples import arguments_for


def tensors_for(*kinds, dtype=torch.float32):
    return [x.to(DEVICE) for x in arguments_for(kinds, dtype, trained=False)]


def define(function, tensors):
    """`function` takes `fd.ops` and a view of each tensor."""
    with FusionDefinition() as fd:
        results = function(fd.ops, *map(fd.from_pytorch, tensors))
        for result in results if isinstance(results, list | tuple) else [results]:
            fd.add_output(result)
    return fd


def rebuilt(fd):
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    return again


def execute(fd, inputs):
    """The outputs, which must be as the views foretold and as those of the printed program."""
    again, copies = rebuilt(fd), copy.deepcopy(inputs)
    torch.manual_seed(0)
    outputs = fd.execute(inputs)
    torch.manual_seed(0)
    torch.testing.assert_close(again.execute(copies), outputs, rtol=0, atol=0, equal_nan=True)
    foretold = [(view.dtype().value, view.ndim) for view in fd.fusion.outputs()]
    assert foretold == [(x.dtype, x.ndim) for x in outputs]
    return outputs


def results_of(function, *tensors):
    return execute(define(function, tensors), list(tensors))


def shard(tv, mesh, **dims):
    """Such as `mesh_x=1`."""
    tv.set_device_mesh(mesh)
    for name, dim in sorted(dims.items(), key=lambda each: -each[1]):
        tv.outer_split(dim, mesh.shape[ParallelType[name].value])
        tv.axis(dim).parallelize(ParallelType[name])


@dataclass
class Simulation:
    outputs: list
    """Whole."""
    tiles: list
    """The shape of each output on the first rank."""
    explanation: Explanation

    @property
    def collectives(self):
        return self.explanation.forward.collectives


def on_ranks(fd, wholes, shape, backend=QUICKEST):
    """Steps all the ranks of a mesh of this shape. The fusion takes only tensors."""
    machine = Machine(cluster(shape), backend, "nccl" if backend.generated else "gloo")
    mesh, wholes = machine.mesh, [x.to(DEVICE).contiguous() for x in wholes]
    tiles = [
        split(x, sharding_of(view.dimensions, tuple(x.shape), mesh).outside_loops(), mesh)
        for x, view in zip(wholes, fd.fusion.inputs(), strict=True)
    ]
    signatures = [signature_of(each[0]) for each in tiles]
    replayed = replay(fd.fusion, signatures, mesh, wholes[0].device, returns_dtensors=False)
    traced = replayed.traced
    compilation = fit(traced.problem, machine)
    key = [torch.tensor(7, device=DEVICE)] * traced.capture.random
    given = [[tiles[index][rank] for index in traced.used] + key for rank in range(mesh.size)]
    tiles += zip(*simulate(compilation.forward.program, given, DEVICE).results, strict=True)
    shardings = [*replayed.shardings, *compilation.sharded.outputs]
    joined = [join(*each, mesh) for each in zip(tiles, shardings, strict=True)]
    first = [each[0] for each in tiles]
    return Simulation(
        [output.among(joined) for output in replayed.outputs],
        [list(output.among(first).shape) for output in replayed.outputs],
        Explanation(compilation),
    )
