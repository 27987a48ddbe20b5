"""Draws time against the memory floor, and peak memory against time."""

import statistics
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import FLOOR, OPS, OURS, Times

# The layout and dtype in which oneDNN, the strongest peer, does best.
DRAWN = "float32 channels_last"
_CURVES = {
    "budget": ("memory_budget", "o-", "#1f6fb2"),
    "Inductor": ("Inductor's budget", "^-", "#e0903c"),
    "checkpointed": ("checkpointing", "s", "#7a828c"),
    "stock": ("stock", "x", "black"),
}
_PEAK = attrgetter("peak")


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


def draw_memory(models: Mapping[str, Mapping[str, Any]], caption: str, path: Path) -> None:
    """From each model's `ComparisonRow`s, whose names begin with their curve's."""
    figure = Figure(figsize=(3.6 * len(models), 3.5), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, models.items(), strict=True):
        for start, (label, style, color) in _CURVES.items():
            drawn = sorted((row for n, row in rows.items() if n.startswith(start)), key=_PEAK)
            peaks, times = list(map(_PEAK, drawn)), [1 / row.speed for row in drawn]
            axes.plot(peaks, times, style, color=color, label=label if drawn else None)
            slowest, fastest = ([1 / row.spread[end] for row in drawn] for end in (0, 1))
            axes.vlines(peaks, fastest, slowest, color=color, linewidth=0.7)
        axes.set(xlim=(0, 1.08), xlabel="peak memory / stock's")
        axes.set_title(name.partition(" ")[2], loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylim=(0, None), ylabel="time of a step / stock's")
    figure.legend(
        *panels[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4
    )
    figure.supxlabel(caption, fontsize="x-small", color="#555555")
    figure.savefig(path, dpi=120)
