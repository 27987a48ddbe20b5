"""What `compare` returns, as a table and as advice."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from .routes import STOCK
from .timing import FEWEST_ROUNDS

_LEAST_SPEED = 1.02
_MOST_PEAK = 0.95
_MOST_ERROR = 10  # times stock's
_NEGLIGIBLE_ERROR = 0.02  # that of 16 bits, where errors are against stock


@dataclass(frozen=True)
class ComparisonRow:
    """One route. Where it has a `failure`, its numbers are None.

    Attributes:
        speed: Times as fast as stock: the median over rounds in which the routes take turns.
        spread: A range that holds the true speed 19 times in 20, given 6 rounds or more.
        peak: A step's peak memory as a share of stock's, beyond weights and inputs.
        first_call: Its seconds, converting and compiling included.
        covered: The share of the elements that went through a batch, group or instance norm or
            an LRN, that ran on this package's kernels.
        error: The relative distance of outputs or gradients from the model in float64.
        failure: Why the route raised.
        peak_bytes, times: The peak, and a step's seconds in each round.
        code: The line that applies the route.
    """

    speed: float | None = None
    spread: tuple[float, float] | None = None
    peak: float | None = None
    first_call: float | None = None
    covered: float | None = None
    error: float | None = None
    failure: str | None = None
    peak_bytes: int | None = None
    times: tuple[float, ...] = ()
    code: str = ""

    @property
    def is_faster(self) -> bool:
        """Than stock, by more than the noise, and through this package's kernels."""
        if self.spread is None or self.speed is None or len(self.times) < FEWEST_ROUNDS:
            return False
        return bool(self.covered) and self.spread[0] > 1 and self.speed >= _LEAST_SPEED

    @property
    def is_leaner(self) -> bool:
        return self.peak is not None and self.peak <= _MOST_PEAK

    def _cells(self) -> list[str]:
        if self.spread is None:
            return [f"failed: {self.failure}"]
        spread = "({:.2f} to {:.2f})".format(*self.spread) if self.spread != (1, 1) else ""
        speed, peak, first = f"{self.speed:.2f}", f"{self.peak:.2f}", f"{self.first_call:.1f} s"
        error = "" if self.error is None else f"{self.error:.1e}"
        return [speed, spread, peak, first, f"{self.covered:.0%}", error]


@dataclass(frozen=True)
class Comparison:
    """`rows` has a row for each route, by name. Print it for a table and the route to use."""

    rows: Mapping[str, ComparisonRow]
    machine: str = ""
    task: str = ""
    notes: tuple[str, ...] = ()

    def _is_accurate(self, row: ComparisonRow) -> bool:
        stocks = self.rows[STOCK].error
        most = max(_MOST_ERROR * stocks, 1e-5) if stocks else _NEGLIGIBLE_ERROR
        return row.error is None or row.error <= most

    @property
    def _usable(self) -> dict[str, ComparisonRow]:
        return {name: row for name, row in self.rows.items() if row.code and self._is_accurate(row)}

    @property
    def fastest(self) -> str | None:
        """The first route that is as fast as any, within the noise; None if none beats stock."""
        gains = {name: row for name, row in self._usable.items() if row.is_faster}
        sure = max((row.spread[0] for row in gains.values() if row.spread), default=0)
        return next((name for name, row in gains.items() if row.speed and row.speed >= sure), None)

    @property
    def leanest(self) -> str | None:
        """The first route that takes about the least memory; None if none takes 5% less."""
        peaks = {name: row.peak or 0 for name, row in self._usable.items() if row.is_leaner}
        return next(
            (name for name, peak in peaks.items() if peak <= min(peaks.values()) + 0.02), None
        )

    def _advice(self) -> list[str]:
        lines = []
        has_rounds = len(self.rows[STOCK].times) >= FEWEST_ROUNDS
        if self.fastest:
            lines += ["For speed:", f"    {self.rows[self.fastest].code}"]
        elif not has_rounds:
            lines += ["Too few rounds to tell speed from noise: give it more seconds."]
        elif self.leanest:
            lines += ["No route is faster than stock by more than the noise."]
        if self.leanest:
            lines += ["For memory:", f"    {self.rows[self.leanest].code}"]
        wrong = [name for name, row in self.rows.items() if not self._is_accurate(row)]
        doubts = [f"Do not use {name}: its error is far above stock's." for name in wrong]
        return (lines or ["None of the routes helps this model here."]) + doubts

    def __str__(self) -> str:
        stock, width = self.rows[STOCK], max(map(len, self.rows))
        header = ["speed", "(spread)", "peak", "first call", "covered", "error"]
        table = []
        for name, cells in [
            ("", header),
            *((name, row._cells()) for name, row in self.rows.items()),
        ]:
            padded = (
                f"{cell:>{size}}" for cell, size in zip(cells, (5, 14, 4, 10, 7, 7), strict=False)
            )
            table.append("  ".join([f"{name:{width}}", *padded]))
        milliseconds, mebibytes = (
            1000 * statistics.median(stock.times),
            (stock.peak_bytes or 0) / 2**20,
        )
        base = (
            f"Stock takes {milliseconds:.4g} ms and {mebibytes:.4g} MiB; {len(stock.times)} rounds."
        )
        return "\n".join(
            [self.machine, "", self.task, base, "", *table, "", *self.notes, *self._advice()]
        )
