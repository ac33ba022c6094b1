"""`fuser-dist bench --wide`: a line for each case, and then how far ours is from its peers."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fuser_dist.cli import options as shared
from fuser_dist.cli.benchmarks import measure
from fuser_dist.cli.benchmarks.peers import OURS
from fuser_dist.cli.benchmarks.reference import TOLERANCES
from fuser_dist.cli.benchmarks.wide import PROGRAMS, counts, timing
from fuser_dist.cli.benchmarks.wide.program import SIZES, Case
from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import format_dtype

Row = dict[str, Any]
Saved = dict[tuple[str, ...], Row]
"""By the case and the setting."""

_TIMES = f"{'ms':<40}{OURS:>11}{'eager':>9}{'compile':>9}{'/faster':>9}{'queued':>9}{'error':>9}"
_COUNTS = f"{'':<40}{'launches':>9}{'MB':>10}{'/least':>8}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the wide benchmark").add_argument
    add(
        "--wide",
        nargs="*",
        type=shared.word,
        choices=PROGRAMS,
        metavar="PROGRAM",
        help=f"time pieces of ordinary models; default: all of {', '.join(PROGRAMS)}",
    )
    add("--sizes", nargs="+", type=shared.word, choices=SIZES, default=SIZES[1:])
    add("--save", type=shared.file, metavar="FILE", help="add each result to it; skip those it has")
    add("--jobs", type=shared.positive, default=1, help="processes that first compile all cases")
    add("--count", action="store_true", help="count launches and bytes for an H100; time nothing")


def main(options: argparse.Namespace) -> int:
    table = sys.stderr if options.json else sys.stdout
    dtype = options.dtype or shared.default_dtype("cuda" if options.count else options.device)
    cases = [
        Case(PROGRAMS[name], size, which == "step", dtype)
        for name, size, which in itertools.product(
            options.wide or PROGRAMS, options.sizes, options.passes
        )
        if which == "forward" or PROGRAMS[name].has_step
    ]
    saved = _read(options.save) if options.save else {}
    print(_COUNTS if options.count else _TIMES, file=table)
    rows = []
    for row in map(_counted, cases) if options.count else _timed(cases, saved, options):
        rows.append(row)
        print(_format(row), file=table, flush=True)
    for line in _summary([row for row in rows if OURS in row]):
        print(line, file=table)
    if options.json:
        print(json.dumps({"results": rows}))
    return any("failure" in row for row in rows)


def _counted(case: Case) -> Row:
    return {"case": str(case)} | dataclasses.asdict(counts.count(counts.explain(case)))


def _timed(cases: Sequence[Case], saved: Saved, options: argparse.Namespace) -> Iterator[Row]:
    """A case that fails does not stop the others, and is not saved."""
    device = torch.device(options.device)
    names = [name for name in timing.IMPLEMENTATIONS if name == OURS or name in options.peers]

    def identity(case: Case) -> Row:
        setting = f"{format_dtype(case.dtype)}, {', '.join(names)}, torch {torch.__version__}"
        return {"case": str(case), "setting": f"{measure.device_name(device)}, {setting}"}

    known = {case: saved.get(tuple(identity(case).values())) for case in cases}
    if options.jobs > 1:
        _compile([case for case in cases if not known[case]], names, device, options.jobs)
    for case in cases:
        row = known[case] or identity(case) | _figures(case, names, device, options.milliseconds)
        if options.save and not known[case] and "failure" not in row:
            with options.save.open("a") as file:
                print(json.dumps(row), file=file)
        yield row


def _figures(case: Case, names: Sequence[str], device: torch.device, milliseconds: int) -> Row:
    try:
        figures = timing.time_case(case, names, device, milliseconds / 1000)
    except Exception as error:
        traceback.print_exc()
        return {"failure": f"failed with {type(error).__name__}"}
    # Some programs compute in float32 whatever they are given, and some lose digits in any hands.
    peers = (2 * figures[name]["error"] for name in names if name != OURS)
    allowed = max(TOLERANCES[case.dtype], TOLERANCES[torch.float32], *peers)
    if figures[OURS]["error"] > allowed:
        return {"failure": f"wrong by {figures[OURS]['error']:.1e}"}
    return figures


def _compile(cases: Sequence[Case], names: Sequence[str], device: torch.device, jobs: int) -> None:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        tasks = {case: pool.submit(timing.fill_caches, case, names, device) for case in cases}
    for case, task in tasks.items():
        if error := task.exception():
            print(f"{case} was not compiled ahead: {error!r:.200}", file=sys.stderr)


def _read(path: Path) -> Saved:
    try:
        path.touch()
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        return {(row["case"], row["setting"]): row for row in rows}
    except OSError as error:
        raise FuserError(f"cannot save to {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise FuserError(f"{path} holds something other than this benchmark's results") from None


def _ratio(
    row: Row, peers: Sequence[str] = timing.IMPLEMENTATIONS[1:], key: str = "seconds"
) -> float | None:
    """Our time over that of the fastest of these peers."""
    seconds = [row[name][key] for name in peers if key in row.get(name, ())]
    return row[OURS][key] / min(seconds) if seconds else None


def _format(row: Row) -> str:
    head = f"{row['case']:<40}"
    if "failure" in row:
        return head + row["failure"]
    if "launches" in row:
        megabytes, excess = row["moved"] / 1e6, row["moved"] / row["least"]
        return f"{head}{row['launches']:>9}{megabytes:>10.1f}{excess:>8.2f}"
    times = (
        f"{row[name]['seconds'] * 1000:.3f}" if name in row else ""
        for name in timing.IMPLEMENTATIONS
    )
    ratios = _ratio(row), _ratio(row, key="queued_seconds")
    cells = [*times, *(f"{x:.2f}" if x else "" for x in ratios), f"{row[OURS]['error']:.1e}"]
    return f"{head}  " + "".join(cell.rjust(9) for cell in cells)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    ratios = {row["case"]: ratio for row in rows if (ratio := _ratio(row))}
    if not ratios:
        return
    yield f"\nMeasured on {rows[0]['setting']}"
    yield "Our time over the faster peer's, in each program's worst case:"
    worst_first = sorted(ratios, key=ratios.__getitem__, reverse=True)
    worst: dict[str, str] = {}
    for case in worst_first:
        worst.setdefault(case.split()[0], case)
    yield from (f"  {case:<38}{ratios[case]:>6.2f}" for case in worst.values())
    yield f"The worst: {ratios[worst_first[0]]:.2f}, {worst_first[0]}"
    yield f"Geometric mean over the faster peer: {statistics.geometric_mean(ratios.values()):.2f}"
    for key, remark in (("seconds", ""), ("queued_seconds", ", with the calls queued ahead")):
        if found := [ratio for row in rows if (ratio := _ratio(row, ["torch.compile"], key))]:
            mean = statistics.geometric_mean(found)
            yield f"Geometric mean over torch.compile{remark}: {mean:.2f}"
