"""Takes a task through each route, within a time budget."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from .._generators import keeping_generators
from .._graph.backend_report import unreported
from .accuracy import error_of, in_float64, in_own_dtype
from .internals import compiling_apart
from .profiling import CountsComposedNorms, profile_of
from .result import ComparisonRow
from .routes import STOCK, Route
from .steps import Results, Step, Task, one_line
from .timing import speed_and_spread, time_in_turns
from .values import copied_model

_FLOAT64_COSTS = 8  # in stock steps, at a guess
_UNRELATED = 0.3  # an error that says that the random numbers differed


class Trial:
    def __init__(self, task: Task, deadline: float, say: Callable[[str], None]) -> None:
        self._task, self._deadline, self._say = task, deadline, say
        self.notes: list[str] = []
        self._rows: dict[str, ComparisonRow] = {}
        self._steps: dict[str, Step] = {}

    def run(
        self, routes: Sequence[Route], rounds: int | None = None, finds_errors: bool = True
    ) -> dict[str, ComparisonRow]:
        """The first route is stock, whose failure is raised."""
        outside_autocast = torch.autocast(self._task.device.type, enabled=False)
        with (
            keeping_generators(),
            compiling_apart(),
            unreported(),
            self._noting_warnings(),
            torch.inference_mode(False),
            outside_autocast,
            self._task.bystanders,
        ):
            self._first_calls(routes, finds_errors)
            self._profile()
            self._time(rounds)
        return self._rows

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        ours = ("save_memory", "convert()", "the torch_lrn_bn")
        self.notes += dict.fromkeys(
            str(w.message) for w in caught if str(w.message).startswith(ours)
        )

    def _first_calls(self, routes: Sequence[Route], finds_errors: bool) -> None:
        stock, *others = routes
        self._say("stock: first call")
        results = self._first_call(stock, self._deadline)
        step = self._steps[STOCK]
        with CountsComposedNorms(step.model) as self._composed:
            seconds = step.seconds()
        step.finish()
        expected = self._reference(results, seconds) if finds_errors else None
        self._note_error(STOCK, results, expected)
        for route in others:
            # What is left must do for a profile and a few rounds of every route.
            left = self._deadline - time.perf_counter()
            deadline = self._deadline - min(3 * seconds * len(routes), left / 2)
            self._say(f"{route.name}: first call")
            with self._failing(route.name, route.code):
                if left < 0:
                    raise TimeoutError("the time budget ran out before it")
                self._note_error(route.name, self._first_call(route, deadline), expected)

    @contextlib.contextmanager
    def _failing(self, name: str, code: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's
            self._rows[name] = ComparisonRow(failure=one_line(cause), code=code)
            self._steps.pop(name, None)

    def _first_call(self, route: Route, deadline: float) -> Results:
        model = copied_model(self._task.model)
        start = time.perf_counter()
        step = Step(self._task, model, route.prepare(model, deadline))
        with self._task.bystanders.looking(model) if route.name == STOCK else nullcontext():
            results, _ = step.results()
        self._rows[route.name] = ComparisonRow(
            first_call=time.perf_counter() - start, code=route.code
        )
        self._steps[route.name] = step
        return results

    def _reference(self, stocks: Results, seconds: float) -> Results:
        reason = "it would not fit the time budget"
        if _FLOAT64_COSTS * seconds < (self._deadline - time.perf_counter()) / 3:
            self._say("stock in float64, to compare with")
            try:
                results, has_drawn = in_float64(self._task)
                error = error_of(stocks, results)
                if error < (_UNRELATED if has_drawn else float("inf")):
                    return results
                reason = "its random numbers or its outputs' shapes differ there"
            except Exception as error:
                reason = one_line(error)
        self.notes.append(f"Errors are against stock, and not the model in float64: {reason}")
        return in_own_dtype(self._task, stocks)

    def _note_error(self, name: str, results: Results, expected: Results | None) -> None:
        if expected is not None:
            self._rows[name] = replace(self._rows[name], error=error_of(results, expected))

    def _profile(self) -> None:
        self._say("peak memory")
        profiles = {STOCK: profile_of(self._steps[STOCK])}
        for name in [name for name in self._steps if name != STOCK]:
            with self._failing(name, self._rows[name].code):
                profiles[name] = profile_of(self._steps[name])
        peak, ours, torchs = profiles[STOCK]
        total = ours + torchs + self._composed.elements
        for name, profile in profiles.items():
            covered = max(min(profile.on_our_kernels, total - profile.on_torchs), 0) / max(total, 1)
            self._rows[name] = replace(
                self._rows[name],
                peak=profile.peak / max(peak, 1),
                peak_bytes=profile.peak,
                covered=covered,
            )

    def _time(self, rounds: int | None) -> None:
        times = time_in_turns(self._steps, self._deadline, self._say, rounds)
        for name, seconds in times.items():
            speed, spread = speed_and_spread(times[STOCK], seconds)
            self._rows[name] = replace(
                self._rows[name], speed=speed, spread=spread, times=tuple(seconds)
            )
