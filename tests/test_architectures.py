"""Which GPUs get row tiles, and whether each architecture's fit it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser_dist
from fuser_dist.codegen.targets import imitating, imitation
from fuser_dist.errors import FuserError
from fuser_dist.explain import Explanation
from fuser_dist.ir.ops.contract import HAS_WIDE_RESULTS, MANY_ROWS
from fuser_dist.kernel.ampere import WaitForCopies
from fuser_dist.kernel.architectures import BY_NAME
from fuser_dist.kernel.threads import SyncWarp
from fuser_dist.kernel.tiles.layout import FRAGMENT, Digit, Layout
from fuser_dist.lower.kernels import Backend
from fuser_dist.schedulers.row_tile.pipelines import cp_async
from fuser_dist.schedulers.scheduler import Target
from tests.architectures import OTHERS, backend_for
from tests.cli.command import command
from tests.ranks import ON_GPU, assert_near, check, compile_for

BF16 = torch.bfloat16


def real(name):
    return Target(BY_NAME[name].capability, 108, BY_NAME[name].shared_memory)


def explained(target, dtype=BF16):
    x, weight = (torch.empty(rows, 128, dtype=dtype, device="meta") for rows in (MANY_ROWS, 256))
    compilation, *_ = compile_for(
        lambda x, weight: F.linear(x, weight).sigmoid(), [x, weight], backend=Backend(target)
    )
    return str(Explanation(compilation))


@pytest.mark.parametrize("name", BY_NAME)
def test_every_architecture_gets_row_tiles(name):
    assert "row_tile" in explained(real(name))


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


@pytest.mark.parametrize(
    ("name", "allows_tf32", "said"),
    [
        ("sm_86", True, "row_tile"),
        ("sm_90", True, "row_tile"),
        ("sm_80", False, "row_tile"),
        ("sm_86", False, "as torch's TF32 setting says"),
    ],
)
def test_floats_are_split_where_that_is_quicker(name, allows_tf32, said):
    target = imitation(replace(real(name), allows_tf32=allows_tf32), BY_NAME[name])
    text = explained(target, torch.float32)
    assert said in text
    assert ("row_tile" in text) == (said == "row_tile")


def test_a_compiled_function_follows_the_tf32_setting(compilations, device):
    compiled = fuser_dist.compile(lambda x, weight: F.linear(x, weight).sigmoid())
    arguments = [torch.randn(rows, 64, device=device) / 4 for rows in (MANY_ROWS, 128)]
    before = torch.get_float32_matmul_precision()
    try:
        with imitating(BY_NAME["sm_86"]):
            for precision in ("highest", "high", "highest"):
                torch.set_float32_matmul_precision(precision)
                tolerance = 1e-3 if precision == "high" else None
                expected = F.linear(*(x.double() for x in arguments)).sigmoid()
                assert_near(compiled(*arguments), expected, tolerance)
                assert ("row_tile" in str(compiled.explain(*arguments))) == (precision == "high")
    finally:
        torch.set_float32_matmul_precision(before)
    assert len(compilations) == 2


def test_a_large_product_of_floats_is_split_for_cublas(device):
    x, weight = (torch.randn(1024, 1024, device=device, requires_grad=True) for _ in range(2))
    compiled = fuser_dist.compile(F.linear)
    assert ("bfloat16" in str(compiled.explain(x, weight).compilation.forward.program)) == (
        HAS_WIDE_RESULTS
    )
    cotangent = torch.randn_like(x)

    def errors(function):
        results = []
        for each, dtype in ((function, torch.float32), (F.linear, torch.float64)):
            out = each(x.to(dtype), weight.to(dtype))
            results.append([out, *torch.autograd.grad(out, [x, weight], cotangent.to(dtype))])
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)])

    assert (errors(compiled) <= 1.1 * errors(F.linear)).all()


def test_a_layout_checks_itself():
    twice = (Digit("lane", 1, 4, step=2), *[Digit("register", 1, 2, step) for step in (1, 8)])
    with pytest.raises(ValueError, match="leaves elements out"):
        Layout(8, FRAGMENT.rows, twice)


@pytest.mark.skipif(ON_GPU, reason="a GPU may win the race")
@pytest.mark.parametrize("fault", ["a late wait", "no meeting of the block"])
def test_the_simulator_finds_a_fault_in_the_pipeline(fault, monkeypatch):
    """The weight is too large for 99 KB, so it streams."""
    arguments = [torch.randn(200, 256).to(BF16), torch.randn(256, 256).to(BF16)]
    check(F.linear, arguments, backend=backend_for("sm_86"))
    if fault == "a late wait":
        monkeypatch.setattr(cp_async, "WaitForCopies", lambda n: WaitForCopies(n and n + 1))
    else:
        monkeypatch.setattr(cp_async, "SyncBlock", SyncWarp)
    with pytest.raises(AssertionError, match="output 0"):
        check(F.linear, arguments, backend=backend_for("sm_86"))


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
