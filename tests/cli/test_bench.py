import pytest
import torch

from fuser_dist.cli.benchmarks import floor, peers, reference
from fuser_dist.cli.benchmarks.workloads import WORKLOADS
from fuser_dist.runtime import executable
from tests.cli.command import command

BENCH = "bench --tokens 9 --channels 8 --dtype fp32 --milliseconds 1 --json --peers eager"
ERRORS = ("error", "input_gradient_error", "weight_gradient_error")


@pytest.mark.parametrize(
    "name", ["triangle", "gated", "transition", "cross_entropy", "gnn", "variance"]
)
def test_outputs_and_gradients_are_checked(name):
    rows = command(BENCH, "--workload", name).report["results"]
    assert [(row["pass"], row["implementation"]) for row in rows] == [
        (which, who) for which in ("forward", "step") for who in ("floor", "fuser_dist", "eager")
    ]
    for row in rows[4:]:
        assert 0 < row["input_gradient_error"] < 1e-5
        assert all(row[key] is None or row[key] < 1e-5 for key in ERRORS)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_a_sample_finds_a_wrong_gradient(direction, monkeypatch):
    def implementation(name, workload, module, options):
        return module if name == "eager" else lambda z, mask: module(2 * z - z.detach(), mask)

    monkeypatch.setattr(reference, "sample", lambda work, module, _: work.sample(module, 250))
    monkeypatch.setattr(peers, "implementation", implementation)
    _, wrong, right = command(BENCH, "--passes", "step", "--direction", direction).report["results"]
    assert max(right[key] for key in ERRORS) < 1e-5
    assert wrong["error"] < 1e-5 and wrong["input_gradient_error"] == pytest.approx(1, abs=1e-4)


def test_an_architecture_is_imitated_and_named(monkeypatch):
    targets, fit = [], executable.fit

    def noting(problem, machine):
        targets.append(machine.backend.target)
        return fit(problem, machine)

    monkeypatch.setattr(executable, "fit", noting)
    outcome = command(BENCH, "--passes", "forward", "--imitate", "sm_86")
    assert outcome.report["imitates"] == "sm_86" and "imitate sm_86" in outcome.stderr
    assert outcome.report["results"][1]["error"] < 1e-5
    (target,) = targets
    assert (target.capability, target.shared_memory, target.is_imitated) == ((8, 6), 99 << 10, True)


def test_a_failure_does_not_stop_the_others(monkeypatch):
    monkeypatch.setattr(
        peers, "implementation", lambda name, _, module, __: {"eager": module}[name]
    )
    outcome = command(BENCH)
    assert outcome.status == 1
    assert outcome.stdout.count("failed with KeyError") == outcome.stdout.count('"eager"') == 2


def test_the_floor_of_a_triangle_update(monkeypatch):
    monkeypatch.setattr(floor, "rates", lambda *_: floor.Rates(4e12, 7e14))
    monkeypatch.setattr(floor, "_product_seconds", lambda *_: 4e-4)
    workload = WORKLOADS["triangle"](1024, 128, torch.bfloat16)
    tensor, projection = 2**28 / 4e12, 2**35 / 7e14
    forward = floor.floor_seconds(workload, workload.forward, None)
    backward = floor.floor_seconds(workload, workload.backward, None)
    assert forward == pytest.approx(6 * tensor + 4e-4)
    assert backward == pytest.approx(5 * tensor + 8e-4 + 12 * projection)
