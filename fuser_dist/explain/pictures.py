"""The page's drawings, in SVG. Pointing at a shape names it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from fuser_dist.explain.explanation import Summary
from fuser_dist.explain.units import format_bytes, format_seconds
from fuser_dist.pipeline import Compilation
from fuser_dist.sharding.sharding import axes_of, span_of
from host_ir.integers import evaluate
from host_ir.unroll import Call, Transfer

_LEFT, _WIDTH, _SIDE = 110, 830, 400
_HOST_COLOURS = 6


def tiles(compilation: Compilation) -> str:
    """The last two split dimensions of the largest input, coloured by host."""
    problem, topology = compilation.sharded.problem, compilation.sharded.machine.topology
    value, sharding = max(
        zip(problem.graph.inputs, problem.shardings, strict=True), key=lambda x: x[0].type.nbytes
    )
    dims = [dim for dim, tiling in enumerate(sharding.dimensions) if axes_of(tiling)][-2:]
    if len(dims) < 2:
        return f"<p>{escape(f'{value!r} is {sharding}')}</p>"
    boxes: dict[tuple[int, ...], int] = {}
    for rank in range(topology.mesh.size):
        spans = (span_of(sharding.dimensions[dim]) for dim in dims)
        box = tuple(
            evaluate(n, topology.mesh.bindings(rank)) for s in spans for n in (s.start, s.length)
        )
        boxes.setdefault(box, rank)
    down, across = (_SIDE / value.shape[dim] for dim in dims)
    shapes = []
    for (top, height, left, width), rank in boxes.items():
        host = topology.hosts[rank]
        name = f"rank {rank} on host {host}: [{top}:{top + height}, {left}:{left + width}]"
        place = left * across, top * down, width * across, height * down
        shapes.append(_box(*place, f"host{host % _HOST_COLOURS}", name, str(rank)))
    caption = f"{value!r} is {sharding}. Numbers are ranks, and colours are hosts."
    return f"<p>{escape(caption)}</p>{_svg(_SIDE, _SIDE, shapes)}"


def streams(summary: Summary) -> str:
    scale = _WIDTH / (summary.seconds or 1)
    shapes = [_text(0, 24, "compute"), _text(0, 64, "communication"), *_time_axis(summary, 100)]
    for interval in summary.timeline:
        if isinstance(step := interval.step, Call | Transfer):
            y, kind = (4, "kernel") if isinstance(step, Call) else (44, "transfer")
            seconds = interval.stop - interval.start
            name = f"{step.name}, {format_seconds(seconds)}"
            shapes.append(
                _box(_LEFT + interval.start * scale, y, seconds * scale, 32, kind, name, step.name)
            )
    return _svg(_LEFT + _WIDTH + 40, 110, shapes)


def memory(summary: Summary) -> str:
    levels = summary.first.memory or (0,)
    low, high = min(0, *levels), max(1, *levels)

    def height(level: int) -> float:
        return 150 - 140 * (level - low) / (high - low)

    scale, now, points = _WIDTH / (summary.seconds or 1), 0.0, [(0.0, 0)]
    for interval, level in zip(summary.timeline, summary.first.memory, strict=True):
        points.append((now, level))
        now = now if isinstance(interval.step, Transfer) else interval.stop
        points.append((now, level))
    path = " ".join(
        f"{_LEFT + time * scale:.1f},{height(level):.1f}" for time, level in [*points, (now, 0)]
    )
    labels = (
        _text(0, height(level) + 4, "-" * (level < 0) + format_bytes(abs(level)))
        for level in ([0, high, low] if 10 * low < -high else [0, high])
    )
    shapes = [f'<polygon class="memory" points="{path}"/>', *labels, *_time_axis(summary, 172)]
    return _svg(_LEFT + _WIDTH + 40, 180, shapes)


def _time_axis(summary: Summary, y: float) -> Iterator[str]:
    for quarter in range(5):
        yield _text(
            _LEFT + quarter * _WIDTH / 4, y, format_seconds(quarter * summary.seconds / 4), "middle"
        )


def _box(x: float, y: float, width: float, height: float, kind: str, name: str, label: str) -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    fits = min(width / (7 * len(label) + 4), height / 14) >= 1
    text = _text(x + width / 2, y + height / 2 + 4, label, "middle") if fits else ""
    return f'<g><title>{escape(name)}</title><rect class="{kind}" {place}/>{text}</g>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, shapes: Iterable[str]) -> str:
    return f'<svg role="img" viewBox="0 0 {width} {height}" width="{width}">{"".join(shapes)}</svg>'
