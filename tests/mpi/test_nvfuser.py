"""Programs as they are written for nvFuser, on all the ranks of the job."""

import pytest
import torch
import torch.nn.functional as F
from fuser_dist.multidevice import Communicator, DeviceMesh, shard_tensor

import fuser_dist as nvfuser
from fuser_dist import DataType, FusionDefinition, ParallelType
from tests.mpi.tiles import assert_tiles_near, tile
from tests.nvfuser.definitions import define, shard
from tests.nvfuser.test_grouped import by_loop
from tests.nvfuser.transformer import Block
from tests.ranks import DEVICE, S, assert_near, pairs
from tests.test_triangle import DIRECTIONS, update

pytestmark = pytest.mark.mpi
X, Y, Z = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z


@pytest.fixture
def d():
    return Communicator.instance().size()


@pytest.fixture
def line(d):
    return DeviceMesh(torch.arange(d))


def execute(fd, wholes, **options):
    views = fd.fusion.inputs()
    shards = [shard_tensor(x, tv).to(DEVICE) for x, tv in zip(wholes, views, strict=True)]
    return fd.execute(shards, **options), fd.explain(shards).forward.collectives


def layer_norm(fd, x, weight, bias):
    dtype, shape = x.dtype(), fd.ops.shape(x)
    x = fd.ops.cast(x, dtype=DataType.Float)
    var, mean = fd.ops.var_mean(x, dims=[-1], correction=0, keepdim=True)
    y = fd.ops.mul(fd.ops.sub(x, mean), fd.ops.rsqrt(fd.ops.add(var, fd.define_scalar(1e-5))))
    weight, bias = (
        fd.ops.broadcast_in_dim(t, shape=shape, broadcast_dims=[-1]) for t in (weight, bias)
    )
    return fd.ops.cast(fd.ops.add(fd.ops.mul(y, weight), bias), dtype=dtype)


def gated(fd, x, projection, z, gate):
    product = fd.ops.mul(fd.ops.linear(x, projection), fd.ops.sigmoid(fd.ops.linear(z, gate)))
    return fd.ops.cast(product, dtype=x.dtype())


@pytest.mark.parametrize("annotated", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_triangle_update(d, direction, annotated):
    mesh, c = DeviceMesh(torch.arange(d).reshape(-1, 2, 2)), 8
    module, (z, mask) = update(c, direction, torch.bfloat16), pairs(6, c, 2, torch.bfloat16, False)
    weights = [x.detach() for x in module.parameters()]
    with FusionDefinition() as fd:
        z_in = fd.define_tensor([-1, -1, -1, c], contiguity=True, dtype=DataType.BFloat16)
        keep = fd.define_tensor([-1, -1, -1], contiguity=True, dtype=DataType.Bool)
        w = [fd.define_tensor(x.shape, contiguity=True, dtype=DataType.BFloat16) for x in weights]
        b, n = fd.ops.size(z_in, 0), fd.ops.size(z_in, 1)
        x = layer_norm(fd, z_in, *w[:2])
        spread = fd.ops.broadcast_in_dim(keep, shape=[b, n, n, c], broadcast_dims=[0, 1, 2])
        edges = fd.ops.where(spread, gated(fd, x, w[2], x, w[3]), 0.0)
        halves = (fd.ops.slice(edges, [0, 0, 0, i * c], [b, n, n, (i + 1) * c]) for i in range(2))
        orders = ([0, 3, 1, 2], [0, 3, 2, 1])[:: 1 if direction == "outgoing" else -1]
        product = fd.ops.matmul(*map(fd.ops.permute, halves, orders))
        t = layer_norm(fd, fd.ops.permute(product, [0, 2, 3, 1]), *w[4:6])
        fd.add_output(gated(fd, t, w[6], x, w[7]))
        for tv in (z_in, keep):
            shard(tv, mesh, mesh_z=0, mesh_y=1, mesh_x=2)
        if annotated:
            product.outer_split(-1, 2).axis(-2).parallelize(X if direction == "outgoing" else Y)
            shard(product, mesh, mesh_z=0, mesh_y=2, mesh_x=3)
    (out,), _ = execute(fd, [z, mask.bool(), *weights])
    expected = module.double()(z.double(), mask.double()).detach()
    assert_near(out, shard_tensor(expected, z_in), 5e-2)


def test_a_permute_resharded_on_three_axes(d):
    mesh, x = DeviceMesh(torch.arange(d).reshape(-1, 2, 2)), torch.randn(4, 6, 8, 3)
    with FusionDefinition() as fd:
        given = fd.define_tensor([-1] * 4)
        fd.add_output(out := fd.ops.permute(given, [3, 2, 0, 1]))
        shard(given, mesh, mesh_z=0, mesh_y=1, mesh_x=2)
        shard(out, mesh, mesh_y=1, mesh_x=2, mesh_z=3)
    assert torch.equal(execute(fd, [x])[0][0].cpu(), shard_tensor(x.permute(3, 2, 0, 1), out))


def linear(d):
    wholes = torch.randn(2 * d, 3 * d), torch.randn(4 * d, 3 * d)
    with FusionDefinition() as fd:
        x, weight = (fd.define_tensor([-1, -1], contiguity=True) for _ in range(2))
        fd.add_output(out := fd.ops.linear(x, weight))
    return fd, x, weight, out, wholes, F.linear(*wholes)


def test_a_column_parallel_linear(d, line):
    fd, x, weight, _, wholes, expected = linear(d)
    shard(x, line), shard(weight, line, mesh_x=0)
    (out,), collectives = execute(fd, wholes)
    assert_near(out, line.shard_tensor(expected, -1))
    assert collectives == []


def test_a_row_parallel_linear(d, line):
    fd, x, weight, out, wholes, expected = linear(d)
    shard(x, line, mesh_x=1), shard(weight, line, mesh_x=1)
    out.outer_split(-1, d).rfactor(axes=[-1]).axis(-2).parallelize(X)
    (result,), collectives = execute(fd, wholes)
    assert_near(result, expected)
    assert collectives == ["AllReduce"]


def test_a_linear_that_reduce_scatters(d, line):
    fd, x, weight, out, wholes, expected = linear(d)
    shard(x, line, mesh_x=1), shard(weight, line, mesh_x=1), shard(out, line, mesh_x=0)
    out.outer_split(-1, d).axis(-2).parallelize(X)
    (result,), collectives = execute(fd, wholes)
    assert_near(result, line.shard_tensor(expected, 0))
    assert collectives == ["ReduceScatter"]


def test_in_a_sequence_parallel_linear_the_weight_wins(d, line):
    fd, x, weight, _, wholes, expected = linear(d)
    shard(x, line, mesh_x=0), shard(weight, line, mesh_x=0)
    assert_near(execute(fd, wholes)[0][0], line.shard_tensor(expected, 1))


def test_a_streamed_input(d, line):
    fd, x, weight, _, wholes, expected = linear(d)
    shard(x, line, mesh_x=1), shard(weight, line, mesh_x=1)
    x.outer_split(0, 2).axis(0).parallelize(ParallelType.stream)
    (result,), collectives = execute(fd, wholes, _enable_options=["host_ir_lowering"])
    assert_near(result, expected)
    assert collectives == ["AllReduce"] * 2


@pytest.mark.parametrize(("swizzled", "collective"), [(True, "SendReceive"), (False, "Broadcast")])
def test_a_streamed_gather(d, line, swizzled, collective):
    wholes = torch.randn(2 * d, 5), torch.randn(3 * d, 5)
    with FusionDefinition() as fd:
        x, weight = (fd.define_tensor([-1, 5]) for _ in range(2))
        fd.add_output(fd.ops.linear(gathered := fd.ops.set(x), weight))
        shard(x, line, mesh_x=0), shard(weight, line, mesh_x=0)
        gathered.set_device_mesh(line)
        gathered.outer_split(0, d)
        if swizzled:
            gathered.swizzle1d(0, X)
        gathered.axis(0).parallelize(ParallelType.stream)
    (result,), collectives = execute(fd, wholes)
    assert_near(result, line.shard_tensor(F.linear(*wholes), 1))
    assert collectives == [collective] * d


def test_an_mlp_on_two_axes(d):
    mesh = DeviceMesh(torch.arange(d).reshape(2, -1))
    wholes = torch.randn(4, 3, 5), torch.randn(2 * d, 5), torch.randn(5, 2 * d)
    with FusionDefinition() as fd:
        x, up, down = (fd.define_tensor([-1] * t.ndim) for t in wholes)
        fd.add_output(fd.ops.add(fd.ops.linear(fd.ops.relu(fd.ops.linear(x, up)), down), x))
        shard(x, mesh, mesh_y=0), shard(up, mesh, mesh_x=0), shard(down, mesh, mesh_x=1)
    expected = F.linear(F.linear(*wholes[:2]).relu(), wholes[2]) + wholes[0]
    assert_near(execute(fd, wholes)[0][0], shard_tensor(expected, x))


def test_unsplit_axes_and_inner_splits(d, line):
    whole = torch.randn(d, 3 * d)
    with FusionDefinition() as fd:
        x = fd.define_tensor([d, -1])
        fd.add_output(total := fd.ops.sum(x, [0]))
        fd.add_output(dealt := fd.ops.set(x))
        for tv in (x, total, dealt):
            tv.set_device_mesh(line)
        x.axis(0).parallelize(X)
        dealt.inner_split(1, d).reorder({-1: 0}).axis(0).parallelize(X)
    (summed, columns), _ = execute(fd, [whole])
    assert_near(summed, whole.sum(0))
    assert torch.equal(columns.cpu(), whole[:, Communicator.instance().rank() :: d])


def test_dtensors(d):
    mesh, whole = nvfuser.init_mesh((d,)), torch.randn(2 * d + 1, 3)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.define_tensor([-1, 3])))
    (out,) = nvfuser.execute_with_dtensors(fd, [tile(whole, mesh, [S(0)])])
    assert out.placements == (S(0),)
    assert_tiles_near(out, whole.exp())


def test_two_meshes_are_refused(d, line):
    fd, x, _, out, wholes, _ = linear(d)
    shard(x, line), shard(out, DeviceMesh([0]))
    with pytest.raises(nvfuser.Unsupported, match="one mesh"):
        execute(fd, wholes)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("sequence_parallel", [True, False], ids=["sequence", "tensor"])
def test_a_transformer_block(d, sequence_parallel):
    def run(fd, wholes):
        shards, _ = execute(fd, wholes)
        dims = [each.axis_sharded_on(X) for each in fd.fec.get_output_shardings()]
        return list(map(gathered, shards, dims))

    def gathered(tensor, dim):
        if dim == -1:
            return tensor.cpu()
        parts = [None] * d
        torch.distributed.all_gather_object(parts, tensor.cpu())
        return torch.cat(parts, dim)

    block = Block(d, sequence_parallel)
    for actual, expected in zip(block.step(run), block.reference(), strict=True):
        assert_near(actual, expected)


def test_experts_on_their_own_ranks(d, line):
    stops = [*sorted(torch.randint(4 * d, [2 * d - 1]).tolist()), 4 * d]
    wholes = torch.randn(4 * d, 32), torch.randn(2 * d, 32, 48), torch.tensor(stops).int()
    fd = define(lambda o, *given: o.grouped_mm(*given), wholes)
    for tv in fd.fusion.inputs():
        shard(tv, line, mesh_x=0)
    (out,), collectives = execute(fd, wholes)
    assert_near(out, line.shard_tensor(by_loop(*wholes[:2], stops), 0))
    assert collectives[-1] == "ReduceScatter"


def test_a_seed_for_backward_is_the_same_on_all_ranks(d, line):
    torch.manual_seed(Communicator.instance().rank())
    q = torch.randn(1, 1, 4, 8, device=DEVICE)
    forward = define(lambda o, q: o.sdpfa_fwd(q, q, q, 0.5), [torch.empty(1, 2, 4, 8)])
    shard(forward.fusion.inputs()[0], line, mesh_x=1)
    out, sums, seed, offset = forward.execute([q])
    backward = define(
        lambda o, q, out, sums, *state: o.sdpfa_bwd(q, q, q, q, out, sums, 0.5, False, *state)[2],
        [torch.empty(1, 2, 4, 8), torch.empty(1, 2, 4, 8), torch.empty(1, 2, 4), seed, offset],
    )
    for tv in backward.fusion.inputs()[:3]:
        shard(tv, line, mesh_x=1)
    (d_value,) = backward.execute([q, out, sums, seed, offset])
    # The result is linear in the values, so both sums are the same quadratic form.
    torch.testing.assert_close((d_value * q).sum(), (out * q).sum())


def test_an_update_in_place_by_a_multidevice_executor(d, line):
    weight, gradients = torch.randn(2 * d, 3), torch.randn(d, 2 * d, 3)
    with FusionDefinition() as fd:
        w, g, rate = fd.define_tensor([-1, 3]), fd.define_tensor([d, -1, 3]), fd.define_scalar()
        fd.add_output(fd.ops.sub(w, fd.ops.mul(fd.ops.sum(g, [0]), rate)), alias_input=w)
        shard(w, line, mesh_x=0), shard(g, line, mesh_x=0)
    params = nvfuser.multidevice.MultiDeviceExecutorParams()
    params.backend_type, params.use_allocation_cache = nvfuser.CommunicatorBackend.nccl, True
    executor = nvfuser.multidevice.MultiDeviceExecutor(fd.fusion, params)
    shards = [line.shard_tensor(x, 0).to(DEVICE, copy=True) for x in (weight, gradients)]
    assert [executor.run([*shards, rate]) for rate in (0.5, 0.25)] == [[], []]
    assert_near(shards[0], line.shard_tensor(weight - 0.75 * gradients.sum(0), 0))


def test_a_dtensor_is_updated_in_place(d):
    mesh, whole = nvfuser.init_mesh((d,)), torch.randn(2 * d + 1, 3)
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        fd.add_output(fd.ops.cumsum(x, 1), alias_input=x)
        fd.add_output(fd.ops.permute(x, [1, 0]))
    (out,) = nvfuser.execute_with_dtensors(fd, [given := tile(whole.clone(), mesh, [S(0)])])
    assert_tiles_near(given, whole.cumsum(1))
    assert_tiles_near(out, whole.T)
