"""A transformer block as nvFuser's users write it: one fusion forward and one backward, with
Megatron's shardings on their inputs alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fuser_dist.multidevice import DeviceMesh

from fuser_dist import FusionDefinition
from tests.nvfuser.definitions import shard

EPSILON = 1e-5
SWAP = [0, 2, 1, 3]
WEIGHT_DIMS = [0, 1, 0, 1]


@dataclass
class Block:
    ranks: int
    sequence_parallel: bool
    batch: int = 2

    def __post_init__(self):
        self.heads, self.sequence, self.width = 2 * self.ranks, 3 * self.ranks, 8 * self.ranks
        e = self.width
        self.x, self.cotangent = torch.randn(2, self.batch, self.sequence, e)
        shapes = (3 * e, e), (e, e), (4 * e, e), (e, 4 * e)
        self.weights = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes]
        self.row_dim = 1 if self.sequence_parallel else None

    def reference(self):
        """The output, and the gradients of the input and the weights."""
        x, *weights = leaves = [t.double().requires_grad_() for t in (self.x, *self.weights)]
        packed = F.linear(F.layer_norm(x, [self.width], eps=EPSILON), weights[0])
        heads = packed.unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        y = x + F.linear(attended.transpose(1, 2).flatten(2), weights[1])
        hidden = F.linear(F.layer_norm(y, [self.width], eps=EPSILON), weights[2])
        out = y + F.linear(hidden.relu(), weights[3])
        return [out.detach(), *torch.autograd.grad(out, leaves, self.cotangent.double())]

    def step(self, run):
        """The same. `run` takes a definition and whole inputs, and gives whole outputs."""
        given, dims = [self.x, *self.weights], [self.row_dim, *WEIGHT_DIMS]
        out, *saved = run(self._define(self._forward, given, dims), given)
        given += [self.cotangent, *saved]
        dims += [self.row_dim, 2, 1, 1, None, None, self.row_dim, 2]
        return [out, *run(self._define(self._backward, given, dims), given)]

    def _define(self, function, tensors, dims):
        mesh = DeviceMesh(range(self.ranks))
        with FusionDefinition() as fd:
            views = [fd.from_pytorch(x, static_sizes=True) for x in tensors]
            for result in function(fd.ops, *views):
                fd.add_output(result)
            for view, dim in zip(views, dims, strict=True):
                shard(view, mesh, **{} if dim is None else {"mesh_x": dim})
        return fd

    def _forward(self, o, x, w_qkv, w_out, w_up, w_down):
        packed = o.linear(self._norm(o, x)[0], w_qkv)
        attended, *kept = o.sdpfa_fwd(*self._split(o, packed), is_causal=True)
        y = o.add(x, o.linear(self._merge(o, attended), w_out))
        hidden = o.linear(self._norm(o, y)[0], w_up)
        return o.add(y, o.linear(o.relu(hidden), w_down)), packed, attended, *kept, y, hidden

    def _backward(self, o, x, w_qkv, w_out, w_up, w_down, g, packed, attended, *saved):
        sums, seed, offset, y, hidden = saved
        (normed_x, scale_x), (normed_y, scale_y) = self._norm(o, x), self._norm(o, y)
        d_hidden = o.where(o.gt(hidden, 0), o.matmul(g, w_down), 0)
        d_y = o.add(g, self._norm_gradient(o, o.matmul(d_hidden, w_up), normed_y, scale_y))
        d_attended = self._by_head(o, o.matmul(d_y, w_out))
        heads = self._split(o, packed)
        d_heads = o.sdpfa_bwd(d_attended, *heads, attended, sums, 0.0, True, seed, offset, None)
        d_packed = self._merge(o, o.cat(d_heads, -1))
        d_x = o.add(d_y, self._norm_gradient(o, o.matmul(d_packed, w_qkv), normed_x, scale_x))
        cotangents = d_packed, d_y, d_hidden, g
        activations = normed_x, self._merge(o, attended), normed_y, o.relu(hidden)
        return d_x, *map(self._weight_gradient, [o] * 4, cotangents, activations)

    def _norm(self, o, x):
        variance, mean = o.var_mean(x, [2], correction=0, keepdim=True)
        scale = o.rsqrt(o.add(variance, EPSILON))
        return o.mul(o.sub(x, mean), scale), scale

    def _norm_gradient(self, o, g, normed, scale):
        def mean(x):
            return o.broadcast_in_dim(o.div(o.sum(x, [2]), self.width), x.shape(), [0, 1])

        return o.mul(o.sub(o.sub(g, mean(g)), o.mul(normed, mean(o.mul(g, normed)))), scale)

    def _weight_gradient(self, o, g, x):
        g, x = (o.reshape(each, [self.batch * self.sequence, -1]) for each in (g, x))
        return o.matmul(o.permute(g, [1, 0]), x)

    def _by_head(self, o, x):
        return o.permute(o.reshape(x, [self.batch, self.sequence, self.heads, -1]), SWAP)

    def _split(self, o, packed):
        x, n = self._by_head(o, packed), self.width // self.heads
        return [o.slice(x, [0, 0, 0, i * n], [*x.shape()[:3], (i + 1) * n]) for i in range(3)]

    def _merge(self, o, x):
        return o.reshape(o.permute(x, SWAP), [self.batch, self.sequence, -1])
