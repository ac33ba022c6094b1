"""The commands that plan for a mesh without its ranks."""

import pytest

from tests.cli.command import command


@pytest.mark.parametrize("transport", ["", "--symmetric"])
def test_one_rank_runs_the_plan_that_explain_shows(transport):
    problem = "--mesh 2x4 --tokens 16 --dtype fp32 --json"
    explained = command(f"explain {problem}").report
    line = f"bench --one-rank {transport} --passes forward --milliseconds 1 {problem}"
    (ran,) = command(line).report["results"]
    assert ran["bytes_sent"] == explained["bytes_sent"] == 3 * 7 / 8 * ran["tile_bytes"]


@pytest.mark.parametrize(
    "problem", ["2x4 --tokens 16384", "8x8 --tokens 45000", "2x4 --tokens 12000 --step"]
)
def test_long_sequences_fit(problem):
    report = command(f"explain --json --mesh {problem}").report
    assert report["peak_memory"] < 60e9
    assert report["longest_tokens"] > report["tokens"]


def test_the_page_stands_alone(tmp_path):
    assert command("explain --mesh 2x2 --tokens 64 --html", tmp_path / "plan.html").status == 0
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert page.count("<svg") >= 3
    assert not any(link in page for link in ("src=", "<link", "@import"))
