"""A Llama layer in plain PyTorch, and how Megatron places it."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.ranks import S

MEGATRON = {"q": S(0), "k": S(0), "v": S(0), "o": S(1), "gate": S(0), "up": S(0), "down": S(1)}


class LlamaLayer(nn.Module):
    def __init__(self, width, heads=8, hidden=None):
        super().__init__()
        self.heads, hidden = heads, hidden or 4 * width
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        def rotated(t):
            first, second = t.chunk(2, -1)
            return t * cos + torch.cat([-second, first], -1) * sin

        y = self.attention_norm(x)
        q, k, v = (
            p(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def parallel_call(layers, x, style):
    """A function, its arguments and their placements on one axis. The weights are arguments."""
    names = [name for name, _ in layers[0].named_parameters()]
    weights = [each for layer in layers for each in layer.parameters()]

    def llama(x, cos, sin, *weights):
        for number, layer in enumerate(layers):
            own = dict(zip(names, weights[number * len(names) :], strict=False))
            x = torch.func.functional_call(layer, own, (x, cos, sin))
        return x

    width = x.shape[-1] // layers[0].heads
    cos, sin = (torch.randn(x.shape[1], width, dtype=x.dtype, device=x.device) for _ in range(2))
    split = [MEGATRON.get(name.removesuffix(".weight")) for name in names] * len(layers)
    split = [[each] if each and style != "data" else None for each in split]
    first = {"tensor": None, "sequence": [S(1)], "data": [S(0)]}[style]
    return llama, [x, cos, sin, *weights], [first, None, None, *split]
