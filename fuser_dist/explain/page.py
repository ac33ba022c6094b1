"""An explanation as one page that needs nothing else: no script, no font, no request."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

from fuser_dist.explain import pictures
from fuser_dist.explain.dump import format_stage
from fuser_dist.explain.explanation import Explanation, rivals
from fuser_dist.explain.units import format_bytes, format_seconds
from fuser_dist.sharding.cost import PICOSECONDS


def format_page(explanation: Explanation, title: str, summary: Mapping[str, str]) -> str:
    compilation = explanation.compilation
    parts = [f"<h1>{escape(title)}</h1>", _table(summary.items())]
    parts += ["<h2>Tiles on the mesh</h2>", pictures.tiles(compilation)]
    for node, plan in explanation.plans:
        rows = [
            (
                each.strategy + " (chosen)" * (each is plan.choice),
                format_bytes(each.bytes_sent),
                format_bytes(each.scratch),
                format_seconds(each.time / PICOSECONDS),
            )
            for each in rivals(plan)
        ]
        parts += [
            f"<h2>Plans for {escape(repr(node.results[0]))}</h2>",
            f"<p><code>{escape(str(node.source or ''))}</code><br>",
            f"{escape(f'{plan.choice}: {plan.reason}')}</p>",
            _table(rows, ("Strategy", "Sends", "Holds", "Projected time")),
        ]
    for each in explanation.passes:
        name = each.program.name.capitalize()
        parts += [f"<h2>{name}: streams, projected for H100s</h2>", pictures.streams(each)]
        parts += [f"<h2>{name}: memory beyond what it starts with</h2>", pictures.memory(each)]
    for heading, stage in (
        ("The graph with its shardings", "sharding"),
        ("The host program", "host_ir"),
    ):
        parts += [f"<h2>{heading}</h2>", f"<pre>{escape(format_stage(compilation, stage))}</pre>"]
    style = Path(__file__).with_name("page.css").read_text()
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return "\n".join(
        [
            '<!doctype html><html lang="en">',
            head,
            f"<title>{escape(title)}</title><style>{style}</style>",
            *parts,
        ]
    )


def _table(rows: Iterable[Iterable[str]], header: Iterable[str] = ()) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
