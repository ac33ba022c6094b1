"""Runs the command in this process, and gives it files such as users have."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch

from fuser_dist.alphafold import TriangleMultiplication
from fuser_dist.cli.chains import DistanceModel, distance_maps
from fuser_dist.cli.files import reading
from fuser_dist.cli.main import main

FILES = "run --input z.pt --weights weights.pt --output out.pt"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        assert (self.status, self.stdout) == (2, "")
        (line,) = self.stderr.splitlines()
        return line


def command(line, *arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = main([*line.split(), *map(str, arguments)])
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def assert_output(expected, path="out.pt"):
    torch.testing.assert_close(reading.read_tensors(Path(path))["z"], expected)


class Trap:
    """Makes the file `ran` if it is unpickled."""

    def __init__(self, function=open, *arguments):
        self.call = function, arguments or ("ran", "w")

    def __reduce__(self):
        return self.call


def random_update(channels=6, hidden=4, direction="outgoing"):
    module = TriangleMultiplication(channels, hidden, direction).double().requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_()
    return module


def openfold_names(module):
    ours = module.state_dict()
    (a_p, b_p), (a_g, b_g) = ours["p_in.weight"].chunk(2), ours["g_in.weight"].chunk(2)
    return {
        **{f"layer_{key}": tensor for key, tensor in ours.items() if key.startswith("norm")},
        "linear_a_p.weight": a_p.clone(),
        "linear_b_p.weight": b_p.clone(),
        "linear_a_g.weight": a_g.clone(),
        "linear_b_g.weight": b_g.clone(),
        "linear_z.weight": ours["p_out.weight"],
        "linear_g.weight": ours["g_out.weight"],
    }


def eager_losses(steps, tokens, channels):
    """What `train` does by default, on one device with no compiler."""
    torch.manual_seed(0)
    model = DistanceModel(channels, blocks=1).double()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    losses = []
    for step in range(steps):
        loss = model(*(tensor.double() for tensor in distance_maps(2, tokens, seed=step)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
