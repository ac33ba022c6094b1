"""Which GPUs get row tiles, and whether each architecture's fit it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser_dist
from fuser_dist.codegen.targets import imitating, imitation
from fuser_dist.errors import FuserError
from fuser_dist.explain import Explanation
from fuser_dist.kernel.architectures import ARCHITECTURES, BY_NAME
from fuser_dist.kernel.tiles.layout import FRAGMENT, Digit, Layout
from fuser_dist.lower.kernels import Backend
from fuser_dist.schedulers.scheduler import Target
from tests.architectures import OTHERS, backend_for
from tests.cli.command import command
from tests.ranks import assert_near, compile_for

BF16 = torch.bfloat16


def real(name):
    return Target(BY_NAME[name].capability, 108, BY_NAME[name].shared_memory)


def explained(target):
    x, weight = (torch.empty(rows, 128, dtype=BF16, device="meta") for rows in (4096, 256))
    compilation, *_ = compile_for(
        lambda x, weight: F.linear(x, weight).sigmoid(), [x, weight], backend=Backend(target)
    )
    return str(Explanation(compilation))


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("is_proven", [False, True])
def test_the_record_says_whether_a_real_gpu_gets_row_tiles(name, is_proven, monkeypatch):
    record = replace(BY_NAME[name], is_proven=is_proven)
    monkeypatch.setitem(ARCHITECTURES, record.capability, record)
    text = explained(real(name))
    assert ("row_tile" in text) == is_proven
    assert (f"off on {name}, since those for it have not yet run on a GPU" in text) != is_proven
    assert "row_tile" in explained(imitation(real(name), record))


@pytest.mark.parametrize(
    ("own", "other", "lack"),
    [
        ("sm_80", "sm_120", "instructions"),
        ("sm_100", "sm_90", "instructions"),
        ("sm_89", "sm_80", "101376 bytes"),
    ],
)
def test_a_gpu_imitates_only_what_it_can_run(own, other, lack):
    with pytest.raises(FuserError, match=f"which is {own}, cannot imitate {other}: .*{lack}"):
        imitation(real(own), BY_NAME[other])


def test_an_imitation_has_compilations_of_its_own(compilations, device):
    x = torch.randn(70, device=device)
    for architecture in (None, BY_NAME["sm_86"], BY_NAME["sm_86"], None):
        with imitating(architecture):
            assert_near(fuser_dist.compile(torch.sigmoid)(x), x.sigmoid())
    assert len(compilations) == 2


def test_a_layout_checks_itself():
    twice = (Digit("lane", 1, 4, step=2), *[Digit("register", 1, 2, step) for step in (1, 8)])
    with pytest.raises(ValueError, match="leaves elements out"):
        Layout(8, FRAGMENT.rows, twice)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["triangle", "gated", "transition"])
@pytest.mark.parametrize("name", OTHERS)
def test_a_whole_gpu_is_as_accurate_as_eager_and_repeats_its_bits(name, workload):
    """Through `compile`, on every multiprocessor, for many turns. A race would change bits."""
    backend_for(name)
    line = f"bench --imitate {name} --workload {workload} --tokens 384 1001 --passes step --json"
    rows = command(
        line, *["--peers", "eager", "--repeats", "8", "--milliseconds", "20", "--profile"]
    )
    ours, eager = (
        [row for row in rows.report["results"] if row["implementation"] == who]
        for who in ("fuser_dist", "eager")
    )
    assert len(ours) == 2
    for own, theirs in zip(ours, eager, strict=True):
        assert own["same_bits"]
        assert any(kernel.startswith("row_tile") for kernel, _ in own["kernels"])
        for key in ("error", "input_gradient_error", "weight_gradient_error"):
            assert own[key] <= theirs[key], key
