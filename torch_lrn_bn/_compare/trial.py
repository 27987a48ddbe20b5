"""Takes a task through each route, within a time budget."""

import contextlib
import gc
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from .._generators import keeping_generators
from .._graph.backend_report import unreported
from .accuracy import MOST_ERROR, error_of, most_error, nudged
from .allocator import Heap, without_a_heap_for_tensors
from .internals import compiling_apart, static_shapes
from .profiling import CountsComposedNorms, Profile, profile_of
from .reference import AvoidsTorchsFault, DrawsInOrder, in_float64, in_own_dtype, smaller_tasks
from .result import ComparisonRow
from .routes import STOCK, Route
from .steps import Results, Step, Task, is_out_of_memory, one_line
from .timing import speed_and_spread, time_in_turns
from .values import copied_model

_FLOAT64_COSTS = 8  # in stock steps, at a guess
_MOST_GAPS = 1.6  # times the peak of a step, while steps are timed
_UNRELATED = 0.3  # an error that says that the random numbers differed
_SMALL_PEAK = 32 << 20  # up to which it does not matter if it takes several times as much
_NUDGED = "Stock's error is with its weights moved by a few roundings, as it depends on those."
_ALLOCATOR = "Under a tight cap on Linux, start Python with MALLOC_MMAP_THRESHOLD_=131072, as here."
_OUR_WARNINGS = ("save_memory", "memory_budget", "convert()", "the torch_lrn_bn")


class Trial:
    def __init__(self, task: Task, deadline: float, say: Callable[[str], None]) -> None:
        self._task, self._deadline, self._say = task, deadline, say
        self._notes: dict[str, list[str]] = {}  # each with the routes that it is about
        self._rows: dict[str, ComparisonRow] = {}
        self._steps: dict[str, Step] = {}
        self._profiles: dict[str, Profile] = {}
        self._heap = Heap()
        self._composed = 0  # elements; see CountsComposedNorms
        self._compile_by = deadline
        self._seconds = 0.0  # of one step

    @property
    def notes(self) -> list[str]:
        about = {text: ", ".join(dict.fromkeys(names)) for text, names in self._notes.items()}
        return [f"{names}: {text}" if names else text for text, names in about.items()]

    @property
    def _is_large(self) -> bool:
        return STOCK not in self._profiles or self._profiles[STOCK].peak > _SMALL_PEAK

    def run(
        self, routes: Sequence[Route], rounds: int | None = None, finds_errors: bool = True
    ) -> dict[str, ComparisonRow]:
        """The first route is stock, whose failure is raised unless it is a lack of memory."""
        self._rows = {route.name: ComparisonRow(code=route.code) for route in routes}
        with (
            keeping_generators(),
            compiling_apart(versions=sum(route.compiles for route in routes) or 1),
            unreported(),
            torch.inference_mode(False),
            torch.autocast(self._task.device.type, enabled=False),
            self._task.bystanders,
            contextlib.ExitStack() as allocator,
        ):
            for route in routes:
                self._say(f"{route.name}: first call, and peak memory")
                with self._guard(route.name):
                    self._start(route, len(routes))
                self._heap.trim()
                if route.name == STOCK and not self._steps and self._task.device.type == "cpu":
                    allocator.enter_context(without_a_heap_for_tensors())
                    self._notes[_ALLOCATOR] = []
            self._note_profiles()
            if finds_errors and self._steps:
                self._compile_by = self._deadline
                is_roomy = (
                    STOCK in self._steps and self._is_large
                )  # or it is on already, or needless
                with without_a_heap_for_tensors() if is_roomy else nullcontext():
                    self._find_errors()
            self._time(rounds)
        return self._rows

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        """Notes a route's warnings and its failure, and tidies up after it."""
        failure = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            except Exception as error:
                if name == STOCK and not is_out_of_memory(error):
                    raise
                failure = _failure_of(error)
        for text in (str(warning.message) for warning in caught):
            if text.startswith(_OUR_WARNINGS):
                self._notes.setdefault(text, []).append(name)
        if failure is not None:
            self._rows[name] = ComparisonRow(failure=failure, code=self._rows[name].code)
            self._steps.pop(name, None)
            self._profiles.pop(name, None)
            gc.collect()  # the step's tensors may hang in cycles
        peaks = (profile.peak for profile in self._profiles.values())
        self._heap.trim(beyond=_MOST_GAPS * max([_SMALL_PEAK, *peaks]))

    def _start(self, route: Route, count: int) -> None:
        # What is left must do for a few rounds of every route.
        left = self._deadline - time.perf_counter()
        if left < 0 and self._steps:
            raise TimeoutError("the time budget ran out before it")
        self._compile_by = self._deadline - min(3 * self._seconds * count, left / 2)
        model, start = copied_model(self._task.model), time.perf_counter()
        step = Step(
            self._task, model, route.prepare(model, lambda: time.perf_counter() > self._compile_by)
        )
        # Until a step has come to its end, not all that it reaches has been seen.
        with nullcontext() if self._steps else self._task.bystanders.looking(model):
            step.once()
        first_call = time.perf_counter() - start
        if route.compiles or not self._steps:  # Dynamo may compile again at a second call
            with CountsComposedNorms(model) if route.name == STOCK else nullcontext() as composed:
                seconds = step.once()
            self._composed += composed.elements if composed else 0
            self._seconds = self._seconds or seconds
        self._profiles[route.name] = profile_of(step)
        self._rows[route.name] = replace(self._rows[route.name], first_call=first_call)
        self._steps[route.name] = step

    def _note_profiles(self) -> None:
        profiles = self._profiles
        totals = {n: p.on_our_kernels + p.on_torchs - p.over_channels for n, p in profiles.items()}
        total = (
            totals[STOCK] + self._composed if STOCK in totals else max(totals.values(), default=0)
        )
        total += max((profile.over_channels for profile in profiles.values()), default=0)
        for name, (peak, ours, torchs, _) in profiles.items():
            covered = max(min(ours, total - torchs), 0) / max(total, 1)
            self._rows[name] = replace(self._rows[name], peak_bytes=peak, covered=covered)

    def _find_errors(self) -> None:
        self._say("errors, against stock in float64")
        task, stocks = self._task_for_errors()
        if (expected := self._reference(task, stocks)) is None:
            return
        for name, step in list(self._steps.items()):
            # A route may be past its time to compile, or have a budget that fewer samples miss.
            with static_shapes(), warnings.catch_warnings(), contextlib.suppress(Exception):
                warnings.simplefilter("ignore")
                error = self._error(name, replace(step, task=task), expected)
                self._rows[name] = replace(self._rows[name], error=error)
        self._allow_for_kinks(task, expected)

    def _allow_for_kinks(self, task: Task, expected: Results) -> None:
        """One value that rounds to a ReLU's other side moves the gradient by a thousandth.

        So a stock step that happened to have none is no measure for the other rows.
        """
        stocks = self._rows[STOCK].error
        errors = [row.error for row in self._rows.values() if row.error]
        beyond = [error for error in errors if stocks and error > most_error(stocks)]
        if not beyond:
            return
        model = nudged(copied_model(self._task.model))
        with contextlib.suppress(Exception):
            error = self._error(STOCK, Step(task, model, model), expected)
            if any(other / MOST_ERROR <= error <= other * MOST_ERROR for other in beyond):
                self._rows[STOCK] = replace(self._rows[STOCK], error=error)
                self._notes[_NUDGED] = []

    def _error(self, name: str, step: Step, expected: Results) -> float:
        if not name.startswith(STOCK):
            return error_of(step.results(), expected)
        # torch's fault with one sample is no fault of the batch that the user has.
        with nullcontext() if step.task is self._task else AvoidsTorchsFault():
            error = error_of(step.results(), expected)
            if name == STOCK:
                return error
            with DrawsInOrder():  # another layout gets other random numbers, which is no error
                return min(error, error_of(step.results(), expected))

    def _task_for_errors(self) -> tuple[Task, Results | None]:
        """With stock's results, if it can give any."""
        model = copied_model(self._task.model)
        for task, note in smaller_tasks(self._task) if self._is_large else ():
            with contextlib.suppress(Exception):
                results = Step(task, model, model).results()
                self._notes[note] = []
                return task, results
        return self._task, self._steps[STOCK].results() if STOCK in self._steps else None

    def _reference(self, task: Task, stocks: Results | None) -> Results | None:
        reason, share = "it would not fit the time budget", task.elements / self._task.elements
        if _FLOAT64_COSTS * share * self._seconds < (self._deadline - time.perf_counter()) / 3:
            try:
                results, has_drawn = in_float64(task, is_lean=self._is_large and share > 1 / 3)
                most = _UNRELATED if has_drawn else float("inf")
                if stocks is None or error_of(stocks, results) < most:
                    return results
                reason = "its random numbers or its outputs' shapes differ there"
            except Exception as error:
                reason = one_line(error)
        if stocks is None:
            self._notes[
                f"Errors are not measured, as the model does not run in float64: {reason}"
            ] = []
            return None
        self._notes[f"Errors are against stock, and not the model in float64: {reason}"] = []
        return in_own_dtype(task, stocks)

    def _time(self, rounds: int | None) -> None:
        times = time_in_turns(self._steps, self._guard, self._deadline, self._say, rounds)
        for name, seconds in times.items():
            row = replace(self._rows[name], times=tuple(seconds))
            if STOCK in times:
                speed, spread = speed_and_spread(times[STOCK], seconds)
                peak = self._profiles[name].peak / max(self._profiles[STOCK].peak, 1)
                row = replace(row, speed=speed, spread=spread, peak=peak)
            self._rows[name] = row


def _failure_of(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's
    return "out of memory" if is_out_of_memory(cause) else one_line(cause)
