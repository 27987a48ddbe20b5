"""Draws time against the memory floor, and peak memory against time."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import FLOOR, OPS, OURS, Times

# The layout and dtype in which oneDNN, the strongest peer, does best.
DRAWN = "float32 channels_last"
_COLORS = ("#1f6fb2", "#b4bac1", "#e0903c")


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
    """From each model's `ComparisonRow`s, of which the first is stock's."""
    figure = Figure(figsize=(10, 1.6 + 0.36 * len(models)), layout="constrained")
    peaks, times = figure.subplots(1, 2, sharey=True)
    routes = list(dict.fromkeys(name for rows in models.values() for name in list(rows)[1:]))
    for order, (route, color) in enumerate(zip(routes, _COLORS, strict=False)):
        drawn = [(at, rows[route]) for at, rows in enumerate(models.values()) if route in rows]
        places = [at + 0.27 * (order - (len(routes) - 1) / 2) for at, _ in drawn]
        peaks.barh(places, [row.peak for _, row in drawn], 0.27, color=color, label=route)
        times.barh(places, [1 / row.speed for _, row in drawn], 0.27, color=color)
        ranges = zip(*((1 / row.spread[1], 1 / row.spread[0]) for _, row in drawn), strict=True)
        times.hlines(places, *ranges, color="black", linewidth=0.8)
    peaks.set_yticks(range(len(models)), list(models))
    peaks.invert_yaxis()
    for axes, title in (peaks, "Peak memory"), (times, "Time of a step"):
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(f"{title} / torch.nn's", loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=len(routes))
    figure.supxlabel(caption, fontsize="x-small", color="#555555")
    figure.savefig(path, dpi=130)
