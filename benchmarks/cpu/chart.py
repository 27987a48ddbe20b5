"""Draws time against the memory floor, and peak memory against time."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .report import FLOOR, OPS, OURS, Times

# The layout and dtype in which oneDNN, the strongest peer, does best.
DRAWN = "float32 channels_last"


def draw(tables: Mapping[str, Mapping[str, Times]], caption: str, path: Path) -> None:
    figure = Figure(figsize=(4.6 * len(tables), 2.9), layout="constrained")
    for position, (title, rows) in enumerate(tables.items(), start=1):
        drawn = [times for label, times in rows.items() if label.endswith(DRAWN)]
        multiples = {
            name: statistics.geometric_mean(times[name] / times[FLOOR] for times in drawn)
            for name in drawn[0]
            if name != FLOOR
        }
        names = sorted(multiples, key=multiples.__getitem__, reverse=True)
        axes = figure.add_subplot(1, len(tables), position)
        colors = ["#1f6fb2" if name in (OURS, OPS) else "#b4bac1" for name in names]
        bars = axes.barh(names, [multiples[name] for name in names], color=colors)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.margins(x=0.15)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_xlabel("time / memory floor (dotted); shorter is faster")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(caption, fontsize="small", color="#555555")
    figure.savefig(path, dpi=130)


def draw_memory(
    models: Mapping[str, Mapping[str, tuple[float, float]]], caption: str, path: Path
) -> None:
    """Each contender's point is its time and its peak, as shares of torch.nn's."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(1, 1, "ks", label="torch.nn")
    markers = {"save_memory": "o", "checkpoint": "^"}
    for contender, marker in markers.items():
        axes.plot([], [], marker, color="black", label=contender)
    for model, row in models.items():
        (line,) = axes.plot(*zip(*(row[name] for name in markers), strict=True), lw=1, label=model)
        for contender, marker in markers.items():
            axes.plot(*row[contender], marker, color=line.get_color(), markersize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(
        xlabel="time of a step / torch.nn's", ylabel="peak memory / torch.nn's", ylim=(0, 1.05)
    )
    axes.set_title("Lower and further left is better", loc="left", fontweight="bold")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(caption, fontsize="x-small", color="#555555")
    figure.savefig(path, dpi=130)
