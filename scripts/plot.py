"""Draws docs/performance.svg from the first table of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

page = Path(__file__).parents[1] / "docs/performance.md"
table = re.findall(r"(?m)(?:^\|.*\n)+", page.read_text())[0].splitlines()
header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
records = [dict(zip(header, row, strict=True)) for row in rows]

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
for panel, which in zip(panels, ("forward", "step"), strict=True):
    own = [record for record in records if record["Pass"] == which]
    for place, name in enumerate(("fuser_dist", "cuEquivariance", "torch.compile")):
        ratios = {i: float(x[name]) / float(x["Floor"]) for i, x in enumerate(own) if x[name]}
        bars = panel.bar(
            [i + 0.28 * (place - 1) for i in ratios], ratios.values(), 0.26, label=name
        )
        panel.bar_label(bars, fmt="%.1f", fontsize=8)
    panel.set_xticks(range(len(own)), [record["N"] for record in own])
    panel.set(title=which, xlabel="tokens")
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("time over the floor")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
figure.savefig(page.with_suffix(".svg"), metadata={"Date": None})
