"""Small functions of torch, each with the shapes and kinds of its arguments.

A kind is a letter before the shape: `f` is a float, `p` a positive one, `b` a bool, `n` an integer
and `i` an index below 5.
"""

from functools import partial

import torch
import torch.nn.functional as F

X, ROW, CUBE = "f5x7", "f7", "f3x5x6"
SAMPLES = {}


def sample(name, function, *kinds):
    SAMPLES[name] = function, kinds


def arguments_for(kinds, dtype=torch.float64, trained=True):
    def draw(kind):
        shape = [int(n) for n in kind[1:].split("x") if n]
        match kind[0]:
            case "b":
                return torch.rand(shape) > 0.4
            case "n":
                return torch.randint(1, 20, shape) * (2 * torch.randint(0, 2, shape) - 1)
            case "i":
                return torch.randint(0, 5, shape)
        drawn = torch.rand(shape) * 0.8 + 0.1 if kind[0] == "p" else torch.randn(shape)
        return drawn.to(dtype).requires_grad_(trained)

    return [draw(kind) for kind in kinds]


for name in """abs neg exp expm1 exp2 sin cos tan tanh sinh cosh atan erf erfc sigmoid relu square
    sign floor ceil round trunc frac isnan isinf isfinite signbit""".split():  # noqa: SIM905
    sample(name, getattr(torch, name), X)
for name in "log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh logit".split():  # noqa: SIM905
    sample(name, getattr(torch, name), "p5x7")
for name in "gelu silu softplus leaky_relu elu hardtanh logsigmoid mish hardswish glu".split():  # noqa: SIM905
    sample(name, getattr(F, name), "f5x6")
for name in "add sub mul div maximum minimum atan2 eq ne lt le gt ge remainder fmod".split():  # noqa: SIM905
    sample(name, getattr(torch, name), X, ROW)
for name in "add mul floor_divide remainder fmod bitwise_and bitwise_xor true_divide".split():  # noqa: SIM905
    sample(f"integer_{name}", getattr(torch, name), "n5x7", "n7")

sample("scalars", lambda x: (2 - x) * 3 / 7 + 1.5 - 1 / (x * x + 1), X)
sample("powers", lambda x, y: x**2 + x**0.5 + x**-1 + 2**x + x**y + x**3, "p5x7", ROW)
sample("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), X)
sample("where", torch.where, "b5x7", X, ROW)
sample("masked_fill", lambda x, m: x.masked_fill(~m, -3), X, "b7")
sample("clamp", lambda x, y: x.clamp(-0.5, 0.5) + x.clamp(min=y), X, ROW)
sample("lerp", lambda x, y: torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2), X, X)
sample("logical", lambda a, b: (a & b) | (~a ^ b), "b5x7", "b7")
sample("promotion", lambda x, n, b: x * n + b, X, "n7", "b5x1")
sample("casts", lambda x: (x.long(), x.bool(), (x * 9).to(torch.int8), x.to(torch.int32) * 2), X)

sample("sum", lambda x: (x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.sum(-1)), CUBE)
sample("mean", lambda x: (x.mean(), x.mean(1)), CUBE)
sample("amax", lambda x: (x.amax(0), x.amin((1, 2)), x.max()), CUBE)
sample("max_dim", lambda x: (*x.max(1), *x.min(-1, keepdim=True)), CUBE)
sample("argmax", lambda x: (x.argmax(), x.argmin(1), x.argmax(-1, keepdim=True)), CUBE)
sample("prod", lambda x: (x.prod(1), x.prod()), "f3x4")
sample("any", lambda b: (b.any(0), b.all(1), b.sum(), b.any()), "b5x3")
sample("var", lambda x: (x.var(), x.std(1), *torch.var_mean(x, 0, correction=0)), CUBE)
sample("norm", lambda x: (x.norm(dim=-1), torch.linalg.vector_norm(x, 1), F.normalize(x)), X)
sample("softmax", lambda x: (x.softmax(-1), x.log_softmax(0), x.logsumexp(1)), X)
sample("layer_norm", lambda x, w, b: F.layer_norm(x, (6,), w, b), CUBE, "f6", "f6")
sample("layer_norm_2d", lambda x: F.layer_norm(x, (5, 6)), CUBE)
sample("norm_of_transposed", lambda x: F.layer_norm(x.transpose(0, 2), (3,)), CUBE)
sample("rms_norm", lambda x, w: F.rms_norm(x, (6,), w, 1e-6), CUBE, "f6")
sample("group_norm", lambda x, w: F.group_norm(x, 2, w), "f3x4x5", "f4")
# Eager has its slope only to float32, whatever the dtype.
sample("hardsigmoid", lambda x: F.hardsigmoid(x.detach() * 3) * x, X)
sample("sgn", lambda x: x.sgn() * x, X)
sample("prelu", F.prelu, CUBE, "f5")
sample("logaddexp", torch.logaddexp, X, ROW)
sample("logits_loss", F.binary_cross_entropy_with_logits, X, "p5x7")
sample(
    "weighted_logits_loss",
    lambda x, y, w: F.binary_cross_entropy_with_logits(
        x, y, w.detach(), reduction="sum", pos_weight=w.detach() + 1
    ),
    X,
    "p5x7",
    "p7",
)
sample(
    "shifts",
    lambda x, n: (x << n, x >> n, x.byte() >> 4, x.int() << 30, x.char() >> n.char() * 2),
    "n5x7",
    "n7",
)
sample(
    "complex_rotation",
    lambda x, angles: torch.view_as_real(
        torch.view_as_complex(x.unflatten(-1, (3, 2)))
        * torch.polar(torch.ones_like(angles), angles)[None]
    ).flatten(-2),
    CUBE,
    "f5x3",
)
sample("mse_loss", F.mse_loss, X, X)
sample("l1_loss", lambda x, y: F.l1_loss(x, y, reduction="sum"), X, X)
sample("cross_entropy", F.cross_entropy, "f7x5", "i7")
sample("ignored_class", lambda x, t: F.cross_entropy(x, t, ignore_index=2), "f7x5", "i7")

sample("linear", F.linear, CUBE, "f4x6", "f4")
sample("matmul", torch.matmul, CUBE, "f3x6x4")
sample("matmul_broadcast", torch.matmul, "f2x1x5x6", "f3x6x4")
sample("matvec", lambda x, v: (x @ v, v @ v, v @ x.T), X, ROW)
sample("addmm", lambda b, x, y: torch.addmm(b, x, y, beta=2, alpha=3), "f4", X, "f7x4")
sample("einsum_three", lambda *x: torch.einsum("ij,jk,kl->li", *x), X, "f7x4", "f4x3")
sample("einsum_outer", lambda a, b: torch.einsum("sic,sjd->ijcd", a, b), "f4x5x2", "f4x5x3")
sample("einsum_trace", lambda x: (torch.einsum("ii->", x), torch.einsum("ii->i", x)), "f5x5")
sample("gram", lambda x: x @ x.T, X)
sample("attention", F.scaled_dot_product_attention, *["f2x3x5x4"] * 3, "f3x5x5")
sample("causal", lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), "f2x5x4")

sample(
    "reshape", lambda x: (x.reshape(15, 6) * 2, x.reshape(3, 30), x.view(9, 10), x.flatten()), CUBE
)
sample("permute", lambda x: (x.permute(2, 0, 1), x.mT.contiguous(), x.movedim(0, -1) + 1), CUBE)
sample("slice", lambda x: (x[1:], x[:, ::2, 1:5], x[-1], x[..., 2], x[:, 4:2]), CUBE)
sample("chunk", lambda x: (*x.chunk(2, -1), *x.split([1, 4], 1), *x.unbind(0)), CUBE)
sample("cat", lambda x, y: (torch.cat([x, y, x], 0) * 2, torch.stack([x, y], -1)), X, X)
sample("expand", lambda x: (x.unsqueeze(1).expand(5, 3, 7), x.repeat(2, 1), x[None].squeeze()), X)
sample("flip_roll_pad", lambda x: (x.flip(0), x.roll(2, 1), F.pad(x, (1, 2, 0, 1), value=3)), X)
sample("triangles", lambda x: (x.triu(), x.tril(-1), x.diagonal(1)), X)
sample("factories", lambda x: x + torch.arange(7) * torch.ones_like(x) + x.new_full((5, 1), 2), X)
sample("eye", lambda v: (torch.eye(7).to(v) * v, torch.diag(v), torch.diag_embed(v, 1)), ROW)
sample("constant", lambda x: x * x.new_tensor([1.0, 2, 3, 4, 5, 6, 7]) + torch.tensor(2.0), X)
sample("detach", lambda x: x.detach() * x, X)
sample("identity", lambda x: (x, x), X)

sample("embedding", F.embedding, "i3x4", X)
sample("index_select", lambda x, i: x.index_select(1, i) * 2, CUBE, "i4")
sample("take_along_dim", lambda x, i: x.take_along_dim(i, 1), CUBE, "i3x2x6")
sample("gather_turned", lambda x, i: x.exp().permute(2, 0, 1).gather(2, i), CUBE, "i6x3x2")
sample("gather_smaller", lambda x, i: x.gather(1, i), CUBE, "i2x7x3")
sample("index", lambda x, i: (x[:, i], x[:, i - 5], x[:, i, i], x[i % 3, :, i]), CUBE, "i4")
sample("index_broadcast", lambda x, i, j: x[i, j], X, "i3x1", "i4")
sample("one_hot", lambda i: F.one_hot(i, 5), "i3x4")
sample("index_add", lambda x, i, y: x.index_add(0, i, y, alpha=2), X, "i9", "f9x7")
sample("scatter_add", lambda x, i, y: x.scatter_add(0, i, y), X, "i3x7", "f3x7")
sample("accumulate", lambda x, i, y: x.index_put((i,), y, accumulate=True), X, "i9", "f9x7")
sample("scatter", lambda x, y: x.scatter(1, (torch.arange(15).view(5, 3) * 2) % 7, y), X, "f5x3")
sample("scatter_number", lambda x, i: x.scatter(1, i, 2.5), X, "i5x2")
sample("index_put", lambda x, y: x.index_put((torch.tensor([3, -1, 0]),), y), X, "f3x7")
for name in ("sum", "prod", "mean", "amax", "amin"):
    sample(
        f"scatter_{name}",
        lambda x, i, y, name=name: (
            x.scatter_reduce(0, i, y, name),
            x.scatter_reduce(0, i, y, name, include_self=False),
        ),
        X,
        "i4x7",
        "f4x7",
    )
sample(
    "edges", lambda x, s, d, w: torch.zeros_like(x).index_add(0, d, x[s] * w), X, "i9", "i9", "f9x7"
)

sample("cumsum", lambda x: x.cumsum(1) * 2, X)
sample("sort", lambda x: (*x.sort(1), *x.topk(2, 0)), X)
sample("conv", lambda x, w: F.conv1d(x, w).relu(), CUBE, "f2x5x3")


def _in_place(x, y):
    z = x.clone()
    z[1:3] += y
    z[:, 0] = 5
    view = z.T
    view.mul_(2)
    return z.relu_(), view


def _without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


def _assigned(x, i, m):
    z = x * 1
    z[i] = 0
    z[m] = 1.5
    return z


sample("in_place", _in_place, X, ROW)
sample("no_grad", _without_gradient, X)
sample("assigned", _assigned, X, "i2", "b5x7")


def _max_pool(x, **options):
    """With ties."""
    return F.max_pool2d(x.relu() * (x < 0.3), return_indices=True, **options)


def _average_pools(x, **options):
    return [F.avg_pool2d(x, count_include_pad=each, **options) for each in (True, False)]


IMAGES = "f2x4x4x6"
sample("shuffles", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)), IMAGES)
sample("channel_shuffle", lambda x: F.channel_shuffle(x, 2), IMAGES)
sample("upsample", lambda x: F.interpolate(x, scale_factor=(2, 4)).relu(), IMAGES)
for mode in ("reflect", "replicate"):
    sample(mode, lambda x, mode=mode: F.pad(x.exp(), (1, 5, 2, 0), mode), IMAGES)
    sample(f"{mode}_line", lambda x, mode=mode: F.pad(x[..., :2], (1, 0), mode), CUBE)
sample("bilinear", lambda x: F.interpolate(x, scale_factor=(2, 1.6), mode="bilinear"), IMAGES)
sample("corners", lambda x: F.interpolate(x, (1, 9), mode="bilinear", align_corners=True), IMAGES)
sample("linear_line", lambda x: F.interpolate(x, 4, mode="linear"), CUBE)
sample("im2col", lambda x: F.unfold(x, (3, 2), (1, 2), (1, 2), (2, 1)).softmax(1), IMAGES)
sample("im2col_of_one_image", lambda x: F.unfold(x[0], 2, stride=2), IMAGES)
sample("adaptive_pool", lambda x: [F.adaptive_avg_pool2d(x, n) for n in (2, (3, 4))], IMAGES)
sample("global_max_pool", lambda x: F.adaptive_max_pool2d(x.relu() * (x < 0.3), 1, True), IMAGES)
sample("average_pool", lambda x: (F.avg_pool2d(x, (2, 3)), F.avg_pool2d(x, 3)), IMAGES)
for name, options in {
    "stem": {"kernel_size": 3, "stride": 2, "padding": 1},
    "dense": {"kernel_size": 3, "stride": 1, "padding": 1},
    "overhanging": {"kernel_size": (3, 2), "stride": 2, "padding": (0, 1), "ceil_mode": True},
    "short": {"kernel_size": (3, 2)},
}.items():
    sample(f"{name}_max_pool", partial(_max_pool, **options), IMAGES)
    sample(f"{name}_average_pool", partial(_average_pools, **options), IMAGES)
sample(
    "wide_max_pool", partial(_max_pool, kernel_size=4, stride=3, padding=1, ceil_mode=True), IMAGES
)
sample("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGES, "f4", "f4")
sample("celu", lambda x: F.celu(x, 0.5), X)
sample("kl_div", lambda x, y: F.kl_div(x, (y - 0.3).relu().detach(), reduction="sum"), X, "p5x7")
sample("xlogy", torch.xlogy, X, "p7")
sample("cross", torch.linalg.cross, "f5x4x3", "f5x1x3")
sample("pairwise_distance", F.pairwise_distance, X, ROW)
