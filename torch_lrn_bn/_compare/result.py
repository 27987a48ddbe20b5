"""What `compare` returns, as a table and as advice."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from .accuracy import most_error
from .routes import CONVERT, STOCK
from .timing import FEWEST_ROUNDS, speed_and_spread

_LEAST_SPEED = 1.02
_MOST_PEAK = 0.95
_NEGLIGIBLE_ERROR = 0.02  # that of 16 bits, where errors are against stock


@dataclass(frozen=True)
class ComparisonRow:
    """One route. With a `failure` its numbers are None, and with stock's so are all ratios.

    Attributes:
        speed: Times as fast as stock: the median over rounds in which the routes take turns.
        spread: A range that holds the true speed 19 times in 20, given 6 rounds or more.
        peak: A step's peak memory as a share of stock's, beyond weights and inputs.
        first_call: Its seconds, converting and compiling included.
        covered: The share of the elements of all norms that ran on this package's kernels.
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
        """Than stock, by more than the noise."""
        if self.spread is None or self.speed is None or len(self.times) < FEWEST_ROUNDS:
            return False
        return self.spread[0] > 1 and self.speed >= _LEAST_SPEED

    @property
    def is_leaner(self) -> bool:
        return self.peak is not None and self.peak <= _MOST_PEAK

    def _amounts(self) -> tuple[str, str]:
        milliseconds = 1000 * statistics.median(self.times)
        return f"{milliseconds:.4g} ms", f"{(self.peak_bytes or 0) / 2**20:.4g} MiB"

    def _cells(self) -> list[str]:
        if not self.times:
            return [f"failed: {self.failure}"]
        if self.spread is None:
            cells = [*self._amounts()]
        else:
            spread = "({:.2f} to {:.2f})".format(*self.spread) if self.spread != (1, 1) else ""
            cells = [f"{self.speed:.2f}", spread, f"{self.peak:.2f}"]
        error = "" if self.error is None else f"{self.error:.1e}"
        return [*cells, f"{self.first_call:.1f} s", f"{self.covered:.0%}", error]

    def _advice(self, aim: str) -> list[str]:
        figures = "{} and {}".format(*self._amounts())
        if self.speed is not None:
            figures = f"{self.speed:.2f} times stock's speed and {self.peak:.2f} of its peak"
        return [f"{aim}, at {figures}:", f"    {self.code}"]


def _first_of_the_fastest(rows: Mapping[str, ComparisonRow]) -> str | None:
    """The first that is as fast as any, within the noise."""
    base = next((row.times for row in rows.values()), ())
    speeds = {
        name: (row.speed, row.spread)
        if row.speed and row.spread
        else speed_and_spread(base, row.times)
        for name, row in rows.items()
    }
    sure = max((least for _, (least, _) in speeds.values()), default=0)
    return next((name for name, (speed, _) in speeds.items() if speed >= sure), None)


def _leanest_of(rows: Mapping[str, ComparisonRow]) -> str | None:
    """The fastest of those that take about the least memory."""
    least = min((row.peak_bytes or 0 for row in rows.values()), default=0)
    near = {name: row for name, row in rows.items() if (row.peak_bytes or 0) <= 1.04 * least}
    return _first_of_the_fastest(near)


@dataclass(frozen=True)
class Comparison:
    """`rows` has a row for each route, by name. Print it for a table and the route to use."""

    rows: Mapping[str, ComparisonRow]
    machine: str = ""
    task: str = ""
    notes: tuple[str, ...] = ()

    @property
    def _stock_fits(self) -> bool:
        return self.rows[STOCK].failure is None

    def _is_accurate(self, row: ComparisonRow) -> bool:
        """Without stock, by the measure of the most accurate route."""
        errors = [each.error for each in self.rows.values() if each.error is not None]
        stocks = self.rows[STOCK].error if self._stock_fits else min(errors, default=0)
        most = most_error(stocks) if stocks else _NEGLIGIBLE_ERROR
        return row.error is None or row.error <= most

    @property
    def _usable(self) -> dict[str, ComparisonRow]:
        return {
            name: row
            for name, row in self.rows.items()
            if row.code and row.times and self._is_accurate(row)
            if row.covered or not name.startswith(CONVERT)  # or it is stock by another name
        }

    @property
    def fastest(self) -> str | None:
        """The first route that is as fast as any, within the noise; None if none beats stock."""
        rows = self._usable.items()
        return _first_of_the_fastest({n: r for n, r in rows if r.is_faster or not self._stock_fits})

    @property
    def leanest(self) -> str | None:
        """The route that takes the least memory; None if none takes 5% less than stock."""
        rows = self._usable.items()
        return _leanest_of({n: r for n, r in rows if r.is_leaner or not self._stock_fits})

    def _advice(self) -> list[str]:
        lines, fastest, leanest = [], self.fastest, self.leanest
        if fastest:
            aim = "For speed" if self._stock_fits else f"The fastest route that fits is {fastest}"
            lines += self.rows[fastest]._advice(aim)
        elif not self._stock_fits:
            lines += ["No route fits either. Try a smaller input."]
        elif len(self.rows[STOCK].times) < FEWEST_ROUNDS:
            lines += ["Too few rounds to tell speed from noise: give it more seconds."]
        elif leanest:
            lines += ["For speed, keep the stock model: no route is faster by more than the noise."]
        free = _leanest_of({n: r for n, r in self._usable.items() if r.is_leaner and r.is_faster})
        if free not in (None, fastest, leanest):
            lines += self.rows[str(free)]._advice("For both")
        if leanest:
            lines += self.rows[leanest]._advice("For memory")
        wrong = [name for name, row in self.rows.items() if not self._is_accurate(row)]
        doubts = [f"Do not use {name}: its error is far above stock's." for name in wrong]
        return (
            lines or ["Keep the stock model. None of the routes helps this model here."]
        ) + doubts

    def __str__(self) -> str:
        rounds = max(len(row.times) for row in self.rows.values())
        if self._stock_fits:
            base = "Stock takes {} and {}".format(*self.rows[STOCK]._amounts())
            header = {"speed": 5, "(spread)": 14, "peak": 4}
        else:
            base, header = "Stock does not fit", {"time": 9, "peak": 10}
        header |= {"first call": 10, "covered": 7, "error": 7}
        rows = {"": list(header)} | {name: row._cells() for name, row in self.rows.items()}
        width = max(map(len, rows))
        table = [
            "  ".join([name.ljust(width), *map(str.rjust, cells, header.values())])
            for name, cells in rows.items()
        ]
        head = [self.machine, "", self.task, f"{base}; {rounds} rounds.", ""]
        return "\n".join([*head, *table, "", *self.notes, *self._advice()])
