"""Prints a suite's times as a Markdown table, with ratios and their geometric means."""

import statistics
from collections.abc import Callable, Iterable, Mapping

OURS = "torch_lrn_bn"
FLOOR = "floor"
OPS = "ops alone"  # the forward and the grad op, without the layer and autograd
STOCK = "torch.nn"
COMPILED = "torch.compile"
TENSORFLOW = "TensorFlow"
ONEDNN = "oneDNN"  # kernels with no framework around them, so held against the ops alone

Times = Mapping[str, float]

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": statistics.geometric_mean,
    "least": min,
    "greatest": max,
}


def best_of_tensorflow(times: Times) -> Times:
    builds = {name: time for name, time in times.items() if name.startswith(TENSORFLOW)}
    others = {name: time for name, time in times.items() if name not in builds}
    return others | ({TENSORFLOW: min(builds.values())} if builds else {})


def ratios(times: Times) -> dict[str, float]:
    pairs = [(name, FLOOR) for name in (OURS, OPS) if name in times and FLOOR in times]
    peers = [name for name in times if name not in (OURS, FLOOR, OPS)]
    pairs += [(name, OPS if name == ONEDNN else OURS) for name in peers]
    return {f"{a} / {b}".replace(OURS, "ours"): times[a] / times[b] for a, b in pairs}


def print_row(*cells: str) -> None:
    print(
        f"| {cells[0]:<42} | " + " | ".join(f"{cell:>8}" for cell in cells[1:]) + " |", flush=True
    )


def print_table(
    title: str, rows: Iterable[tuple[str, Times]], columns_of: Callable[[Times], Times] = ratios
) -> dict[str, Times]:
    """Prints each row as it is measured, and returns the times. The first row sets the columns."""
    print(f"\n### {title}\n")
    measured: dict[str, Times] = {}
    columns: dict[str, list[float]] = {}
    for label, times in rows:
        values = columns_of(times)
        if not measured:
            columns = {name: [] for name in values}
            print_row("", "ours, ms", *columns)
            print_row("---", *["---:"] * (1 + len(columns)))
        measured[label] = times
        for name in columns.keys() & values.keys():
            columns[name].append(values[name])
        cells = (f"{values[name]:.2f}" if name in values else "" for name in columns)
        print_row(label, f"{times[OURS] * 1e3:.3f}", *cells)
    for label, summary in _SUMMARIES.items() if len(measured) > 1 else ():
        print_row(label, "", *(f"{summary(column):.2f}" for column in columns.values()))
    return measured
