"""Random programs that read and write Python's state, compiled and in eager.

    python -m tests.stateful FIRST COUNT

A seed gives a module's source, and changes to make between its calls. Each is run in two worlds of
its own, and after every call the results, the gradients and all the state must agree.
"""

import itertools
import random
import sys
import traceback
import types
from textwrap import indent

import numpy as np
import torch

import fuser_dist
from tests.ranks import DEVICE

CALLS = 4
WORLDS = itertools.count()

WORLD = """
import collections, dataclasses, random, types
import numpy as np
import torch
from torch import nn

def vector():
    return torch.randn(3, dtype=torch.float64, device=DEVICE)

def layer():
    return nn.Linear(3, 3, dtype=torch.float64, device=DEVICE)

@dataclasses.dataclass(slots=True)
class Slots:
    scale: float
    shift: torch.Tensor

def counter():
    count = 1
    def bump(by):
        nonlocal count
        count += by
        return count
    return bump

def record(module, arguments, output):
    SEEN.append(output.detach())

def double(module, arguments, output):
    return output * RATE

def count_call(module, arguments):
    bump(1)

def shift(module, arguments):
    return (arguments[0] + 1,)

RATE, COUNT, FLAG, TENSOR, SEEN = 0.5, 1, True, vector(), []
TABLE = {"scale": 1.5, "count": 2, "shift": vector()}
config = types.ModuleType("config")
config.scale, config.flag = 0.75, False
bump, handles = counter(), []

class Model(nn.Module):
    factor, turns = 1.25, 1

    def __init__(self):
        super().__init__()
        self.layer, self.norm = layer(), nn.BatchNorm1d(3, dtype=torch.float64, device=DEVICE)
        self.stack = nn.Sequential(layer(), nn.Tanh())
        self.weight = nn.Parameter(vector())
        self.register_buffer("average", vector())
        self.scale, self.count, self.flag, self.plain = 2.0, 0, False, vector()
        self.history, self.queue = [vector()], collections.deque([1, 2], maxlen=3)
        self.slots, self.names = Slots(0.25, vector()), {"a"}

    @property
    def derived(self):
        return self.scale / 2

    def helper(self, x, by=0.5):
        return x * RATE + by

    def forward(self, x, cache, array):
        global RATE, COUNT, FLAG, TENSOR
{body}
        return x, {"mean": x.mean(), "count": self.count}

model, cache, array = Model(), {"scale": 3.0, "past": vector()}, np.arange(3.0)
"""

FLOATS = ["RATE", "self.scale", "self.slots.scale", "config.scale", "Model.factor"]
FLOATS += ['TABLE["scale"]', 'cache["scale"]']
INTEGERS = ["COUNT", "self.count", 'TABLE["count"]', "Model.turns"]
FLAGS = ["FLAG", "self.flag", "config.flag"]
TENSORS = ["TENSOR", "self.average", "self.plain", "self.slots.shift", "self.history[-1]"]
TENSORS += ['TABLE["shift"]', 'cache["past"]']

PLACES = {
    "float": FLOATS,
    "integer": INTEGERS,
    "flag": FLAGS,
    "tensor": TENSORS,
    "number": [
        *("<float>", "<float>", "<integer>", "self.derived", "self.factor", "len(self.history)"),
        *("len(SEEN)", "sum(self.queue)", "len(self.names)", "bump(1)", "bump(0)"),
        *('cache.get("extra", 0.5)', 'getattr(self, "extra", 1.5)', "float(array[1])"),
        *("random.random()", "random.randint(1, 3)", "random.choice([0.5, 2])"),
        *("np.random.rand()", "x.detach().mean().item()"),
    ],
    "operand": ["<tensor>", "<tensor>", "self.weight", "torch.from_numpy(array).to(x)"],
    "fresh": ["x.detach().mean(0)", "x.detach()[0].sin()", "<tensor> * 0.5 + x.detach()[1]"],
    "condition": [
        *("<flag>", "not <flag>", "<integer> % 2", "<float> > 1", "self.training"),
        *('"extra" in cache', 'hasattr(self, "extra")', "random.random() < 0.5", "x.sum() > 0"),
    ],
    "turns": ["<integer> % 3", "random.randint(0, 2)", "2"],
    "call": ["self.layer(x)", "self.stack(x)", "self.norm(x)", "self.helper(x)"],
    "hook": [
        *("register_forward_hook(record)", "register_forward_hook(double)"),
        "register_forward_pre_hook(shift)",
    ],
    "part": ["self.layer", "self.stack[0]", "self.norm"],
}

READS = ["x = (x * <number>).tanh()", "x = x + <number>", "x = x + <operand>", "x = <call>"]
WRITES = [
    *("<float> = <float> * 0.5 + 0.25", "<integer> += 1", "<flag> = not <flag>"),
    *("<tensor> = <fresh>", "<tensor> = <fresh>", "<tensor> = <tensor>", "<tensor> += <fresh>"),
    *("<tensor>.mul_(0.5)", "<tensor>[1:].copy_(x.detach()[0, :2])", "<tensor>.data = <fresh>"),
    *("self.history.append(<fresh>)", "self.queue.append(<integer>)", "self.names.add(COUNT)"),
    *('cache["extra"] = <float>', 'cache.pop("extra", None)', "self.extra = <float>"),
    *("SEEN.clear()", "array[1] += 1", "<part>.train(<flag>)", "handles.append(<part>.<hook>)"),
]
BLOCKS = ["if <condition>:\n{}", "if <condition>:\n{}\nelse:\n{}", "for _ in range(<turns>):\n{}"]
BLOCKS += ["with torch.no_grad():\n{}", "try:\n{}\nfinally:\n{}"]

CHANGES = [
    *("<float> += 0.125", "<float> = <float> * -1.5", "<integer> += 1", "<integer> = 0"),
    *("<flag> = not <flag>", "<tensor> = vector()", "<tensor>.add_(1)", "<tensor> = <tensor>"),
    *("<tensor>.data = vector()", "self.history.append(vector())", "self.queue.append(4)"),
    *('cache["extra"] = 2.5', "self.extra = 0.75", "self.factor = 3.0", 'self.names.add("b")'),
    *("cache = TABLE | cache", "TABLE.update(cache); cache = TABLE"),
    *("array += 1", "array = array * 2", "bump(2)", "self.train(not self.training)"),
    *("handles.append(<part>.<hook>)", "handles and handles.pop().remove()"),
    "handles.append(nn.modules.module.register_module_forward_pre_hook(count_call))",
    *("self.layer = layer()", "self.stack.append(nn.Softsign())", "self.weight.data.mul_(2)"),
    *("self.weight.requires_grad_(not self.weight.requires_grad)", "self.zero_grad()"),
    *("Model.helper = lambda self, x: x.cos()", "Model.helper.__defaults__ = (COUNT + 1.0,)"),
]  # fmt: skip


def expanded(template, rng):
    """With a random choice for each <kind>."""
    for kind, choices in PLACES.items():
        if f"<{kind}>" in template:
            return expanded(template.replace(f"<{kind}>", rng.choice(choices), 1), rng)
    return template


def statements(rng, count, depth=0):
    lines = []
    for _ in range(count):
        template = rng.choice(rng.choices([READS, WRITES, BLOCKS], [5, 4, 2 * (depth < 2)])[0])
        bodies = (
            statements(rng, rng.randint(1, 2), depth + 1) for _ in range(template.count("{}"))
        )
        lines.append(expanded(template, rng).format(*(indent(body, "    ") for body in bodies)))
    return "\n".join(lines)


def program(seed):
    """The body of `forward`, and the changes before each call."""
    rng = random.Random(seed)
    body = statements(rng, rng.randint(2, 6))

    def change():
        """Mostly of what the program names."""
        drawn = [expanded(rng.choice(CHANGES), rng) for _ in range(6)]
        named = [each for each in drawn if each.replace(".add_", " ").split()[0] in body]
        return (named if named and rng.random() < 0.6 else drawn)[0]

    return body, [[change() for _ in range(rng.randint(0, 3))] for _ in range(CALLS)]


def state_of(world):
    """As numbers and tensors, with which of the tensors are one."""
    model = world["model"]
    tensors = [eval(each, world) for each in TENSORS]
    names = [*FLOATS, *INTEGERS, *FLAGS, "bump(0)", "list(self.queue)", "len(self.names)"]
    names += ['cache.get("extra")', 'getattr(self, "extra", None)', "len(handles)"]
    return {
        "numbers": {name: eval(name, world) for name in names},
        "tensors": dict(zip(TENSORS, tensors, strict=True)),
        "sharing": [[a.data_ptr() == b.data_ptr() for a in tensors] for b in tensors],
        "lists": [model.history, world["SEEN"], torch.from_numpy(world["array"])],
        "module": [model.state_dict(), [each.training for each in model.modules()]],
        "gradients": {name: x.grad for name, x in model.named_parameters()},
        "draws": [random.getstate()[1][-1], np.random.get_state()[2]],
    }


def snapshot(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone(), value.requires_grad
    if isinstance(value, dict):
        return {name: snapshot(x) for name, x in value.items()}
    return [snapshot(x) for x in value] if isinstance(value, list | tuple) else value


def play(seed, wrap):
    """What each call gave and left behind."""
    body, changes = program(seed)
    for generator in (torch.manual_seed, random.seed, np.random.seed):
        generator(seed)
    name = f"world_{next(WORLDS)}"
    world = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    world["DEVICE"] = DEVICE
    exec(WORLD.replace("{body}", indent(body, " " * 8)), world)
    world["self"] = called = wrap(world["model"])
    seen = []
    try:
        for before in changes:
            exec("\n".join(before), world)
            x = torch.randn(4, 3, dtype=torch.float64, device=DEVICE, requires_grad=True)
            result = called(x * 1, world["cache"], world["array"])
            if result[0].requires_grad:
                result[0].square().sum().backward()
            seen.append(snapshot({"result": result, "x.grad": x.grad, **state_of(world)}))
    finally:
        for handle in world["handles"]:
            handle.remove()
    return seen


def check(seed):
    body, changes = program(seed)
    expected, actual = play(seed, lambda model: model), play(seed, fuser_dist.compile)
    for call, pair in enumerate(zip(actual, expected, strict=True)):
        where = f"seed {seed}, call {call} of\n{body}\nwith {changes[: call + 1]}"
        torch.testing.assert_close(*pair, msg=lambda text, where=where: f"{where}\n{text}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}", *program(seed), traceback.format_exc(-4), sep="\n", flush=True)
    print(f"{count - len(failed)} of {count} agree; failed: {failed}")
    sys.exit(bool(failed))
