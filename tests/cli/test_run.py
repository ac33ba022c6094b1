import argparse
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fuser_dist.cli.benchmarks import reference
from fuser_dist.cli.benchmarks.sources import grid
from fuser_dist.cli.benchmarks.workloads import PAIR_WORKLOADS
from tests.cli.command import FILES, Trap, assert_output, command, openfold_names, random_update

pytestmark = pytest.mark.usefixtures("pairs")


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_random_run_reports_its_error(direction):
    report = command(
        "run --tokens 7 --channels 8 --dtype fp32 --json --direction", direction
    ).report
    assert 0 < report["error"] < 1e-5
    assert (report["direction"], report["pairs_checked"]) == (direction, 49)


def fused_names(module):
    theirs = {k: t for k, t in openfold_names(module).items() if k[7:9] not in ("a_", "b_")}
    return theirs | {f"linear_ab_{k}.weight": getattr(module, f"{k}_in").weight for k in "pg"}


def cuequivariance_names(module):
    return {key.replace(".", "_"): tensor for key, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    "names", [torch.nn.Module.state_dict, openfold_names, fused_names, cuequivariance_names]
)
def test_every_naming_of_the_weights(pairs, names):
    module = random_update()
    torch.save(names(module), "weights.pt")
    assert command(FILES).status == 0
    assert_output(module(**pairs))


@pytest.mark.parametrize(
    ("leading", "mask"),
    [((), None), ((), (5, 5)), ((2,), (5, 5)), ((2, 3), (2, 1, 5, 5))],
)
def test_safetensors_of_any_rank(leading, mask):
    module, given = random_update(), {"z": torch.randn(*leading, 5, 5, 6, dtype=torch.float64)}
    if mask:
        given["mask"] = torch.randint(2, mask)
    safetensors.torch.save_file(given, "z.safetensors")
    safetensors.torch.save_file(module.state_dict(), "weights.safetensors")
    assert command(FILES.replace(".pt", ".safetensors")).status == 0
    assert_output(module(**given), "out.safetensors")


def test_a_layer_is_chosen_from_a_whole_checkpoint(pairs):
    modules = {
        f"module.trunk.layers.{block}.tri_mul_{name}": random_update(direction=direction)
        for block in (1, 11)
        for name, direction in (("out", "outgoing"), ("in", "incoming"))
    }
    state = {f"{p}.{k}": t for p, module in modules.items() for k, t in module.state_dict().items()}
    settings = {"options": argparse.Namespace(data=Path("data")), "code": Trap()}
    torch.save({"state_dict": state, "hyper_parameters": settings, "epoch": 3}, "weights.pt")

    assert "holds 4 triangle updates" in command(FILES).error
    assert "choose one with --layer" in command(FILES, "--layer", "layers.1").error
    assert "no triangle update at layers.2" in command(FILES, "--layer", "layers.2").error
    assert "is incoming" in command(f"{FILES} --layer 1.tri_mul_in --direction outgoing").error
    for choice in ("--layer layers.1.tri_mul_in", "--layer layers.1 --direction incoming"):
        assert command(f"{FILES} {choice}").status == 0
        assert_output(modules["module.trunk.layers.1.tri_mul_in"](**pairs))
    assert not Path("ran").exists()


def weights_with(**changes):
    weights = openfold_names(random_update()) | {
        k.replace("__", "."): t for k, t in changes.items()
    }
    return {key: tensor for key, tensor in weights.items() if tensor is not None}


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("z.pt", torch.ones(5, 4, 6), "shape [5, 4, 6], not [..., N, N, channels]"),
        ("z.pt", torch.ones(5, 5, 8), "8 from z in z.pt, 6 from weights.pt"),
        ("z.pt", torch.ones(5, 5, 6, dtype=torch.int64), "is int64"),
        ("z.pt", {"z": torch.ones(1, 5, 5, 6), "mask": torch.ones(1, 5)}, "a mask of pairs"),
        ("z.pt", {"z": torch.ones(5, 5, 6), "Mask": torch.ones(5, 5)}, "must be named mask"),
        ("z.pt", {"s": torch.ones(5), "x": torch.ones(5)}, "no tensor named z; it has s, x"),
        ("z.pt", b"", "is empty"),
        ("z.pt", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("z.pt", b"PK\x03\x04 and no more", "damaged"),
        ("z.pt", None, "does not exist"),
        ("weights.pt", weights_with(linear_b_g__weight=None), "lacks linear_b_g.weight"),
        ("weights.pt", weights_with(linear_z__weight=torch.ones(4, 6)), "call for [6, 4]"),
        ("weights.pt", weights_with(linear_g__bias=torch.ones(6)), "has linear_g.bias"),
        ("weights.pt", {"weight": torch.ones(2)}, "holds no triangle update"),
        ("weights.pt", torch.nn.Linear(2, 2), "neither a tensor nor a dictionary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_one_line_and_keeps_the_output(path, content, message):
    torch.save(weights_with(), "weights.pt")
    Path("out.pt").write_text("precious")
    if content is None:
        Path(path).unlink()
    elif isinstance(content, bytes):
        Path(path).write_bytes(content)
    else:
        torch.save(content, path)
    assert message in command(FILES).error
    assert Path("out.pt").read_text() == "precious"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --mesh 2x0", "not a mesh"),
        ("run --tokens 1,5", "not a positive whole number"),
        ("run --input z.pt --tokens 6", "5 from z in z.pt, 6 from --tokens"),
        ("run --output missing/out.pt", "cannot write missing/out.pt"),
        ("run --output .", "not a file"),
        ("run --layer 0", "--weights"),
        ("walk", "invalid choice"),
    ],
)
def test_a_bad_request_is_one_line(line, message):
    assert message in command(line).error


def test_a_mesh_that_does_not_fit_is_reported_by_one_rank(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    assert "needs 8 ranks, but mpirun started 4" in command("run --mesh 2x2x2").error
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    assert command("run --mesh 2x2x2").stderr == ""


def test_a_wrong_result_fails_and_is_not_written(pairs, monkeypatch):
    monkeypatch.setitem(reference.TOLERANCES, torch.float32, 1e-12)
    outcome = command("run --input z.pt --output out.pt --dtype fp32")
    assert outcome.status == 1 and "over the tolerance" in outcome.stderr
    pairs["z"][0, 1, 2, 3] = torch.nan
    torch.save(pairs, "z.pt")
    outcome = command("run --input z.pt --output out.pt")
    assert outcome.status == 1 and "not finite" in outcome.stderr
    assert os.listdir() == ["z.pt"]


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("name", ["triangle", "gated", "transition"])
def test_a_sampled_reference_is_part_of_the_whole_one(name, direction):
    workload = PAIR_WORKLOADS[name](11, 4, torch.float64, batch=2, direction=direction)
    module, cpu = workload.random_module().double(), torch.device("cpu")
    whole = module(*(source.read((), cpu) for source in workload.inputs()))
    sample = workload.sample(module, elements=300)
    assert len(sample.output[1]) < 11 and sample.output[1][-1] == 10
    part = sample.module(*reference.read_inputs(sample, workload.inputs(), cpu))
    torch.testing.assert_close(part, whole[grid(sample.output)])
