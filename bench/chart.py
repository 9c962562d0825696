"""Draws the results of `bench.race` as the README's chart."""

from pathlib import Path
from statistics import median

CHART = Path(__file__).parents[1] / "docs" / "race.png"
_TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50)


def draw(speedups: dict[str, list[float]]) -> None:
    """`speedups` holds Stoker's advantage in each round, by scenario title."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.3 * len(speedups) + 0.8), layout="constrained")
    axes = figure.subplots()
    medians = [median(each) for each in speedups.values()]
    titles = [title.rpartition(", ")[0] for title in speedups]
    colours = ["#d9480f" if each >= 1 else "#adb5bd" for each in medians]
    bars = axes.barh(titles, [each - 1 for each in medians], left=1, color=colours)
    axes.bar_label(bars, [f"{each:.3g}" for each in medians], padding=3)
    axes.set(xscale="log", xlim=(0.2, 100), xlabel="Times better than llama-server")
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=110)
