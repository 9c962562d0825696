"""Draws the results of `bench.race` as the README's chart."""

import math
from pathlib import Path
from statistics import median

CHART = Path(__file__).parents[1] / "docs" / "race.png"
_COLUMNS = 2
_LABELS = {
    "-np 32": "llama-server -np 32",
    "-np 8": "llama-server -np 8",
    "tuned": "llama-server, tuned",
}


def draw(figures: dict[str, dict[str, list[float]]]) -> None:
    """`figures` holds each round's result, by scenario title and then by server."""
    from matplotlib.figure import Figure

    rows = math.ceil(len(figures) / _COLUMNS)
    figure = Figure(figsize=(5 * _COLUMNS, 1.6 * rows), layout="constrained")
    panels = figure.subplots(rows, _COLUMNS, sharey=True).flat
    for axes, (title, row) in zip(panels, figures.items(), strict=False):
        medians = [median(each) if each else 0 for each in row.values()]
        colours = ["#d9480f"] + ["#adb5bd"] * (len(row) - 1)
        bars = axes.barh([_LABELS.get(name, name) for name in row], medians, color=colours)
        axes.bar_label(bars, [f"{each:.3g}" if each else "n/a" for each in medians], padding=3)
        better = "more" if title.endswith("tokens/s") else "less"
        axes.set_title(f"{title} ({better} is better)", loc="left", fontsize=9)
        axes.set(xticks=[], xlim=(0, max(medians) * 1.2), ylim=(len(row) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(CHART, dpi=110)
