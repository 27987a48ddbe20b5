"""Keeps one compiled call within its budget, over all the graphs that it runs.

A call's graphs are known only once they have run. So a graph that has not yet come at that point,
with those shapes, runs as leanly as it can. When backward begins, all are planned together, for the
next time. A graph that is the whole call is planned at once.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ... import _compat
from ..._graph.backend_report import record_plan
from ..._graph.report import PlanReport
from ..._memory.budget import Budget
from ..._memory.calls import items_in
from ..._memory.orders import Run
from . import planner
from .description import Description
from .joining import describe
from .probes import apart
from .schedule import Moments, Schedule
from .stops import Course, Link, Stop, Tree
from .visits import Lifetimes, Observer, Output, Visit

# For small tensors that no plan counts. On CUDA, cuDNN also takes more where more is free.
_MARGINS = {False: 1.01, True: 1.10}
_MIB = 2**20
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(_compat.__file__).parent))


class Call:
    """Of a compiled model or function."""

    def __init__(self, budget: Budget, arguments: Sequence[Tensor]) -> None:
        self.budget, self.observer = budget, Observer(arguments)
        self.stops: list[Stop] = []
        self.run = Run()
        self._tree = Tree()
        self._new: list[Link] = []
        self._in_use: set[Output] | None = None
        self._backward_pass: int | None = None
        self.is_learning = self.is_planned = self.is_alone = False

    @_compat.never_a_compiled_frame
    def end(self) -> None:
        self._look_for_writes(None)
        self._in_use, self.run = self.observer.outputs_in_use(), Run()

    def _look_for_writes(self, inputs: Sequence[object] | None) -> None:
        """What is written to between graphs has to be kept, so the plan must count it."""
        for storage in self.run.written(inputs):
            if (output := self.observer.output_in(storage)) is not None:
                (maker := self.stops[output[0]]).keep(output[1], written_before=len(self.stops))
                self.is_learning |= maker.is_outdated

    def arrive(
        self,
        tree: Tree,
        key: Hashable,
        inputs: Sequence[object],
        visit: Callable[[], Visit],
    ) -> Stop:
        self._look_for_writes(inputs)
        if not self.stops:
            self._tree = tree
        known = self.stops[-1].next if self.stops else tree.firsts
        key = (key, self.observer.note_arrival(inputs))
        if (stop := known.get(key)) is None:
            stop = Stop(visit(), is_outdated=True)
            self._new.append(Link(known, key, stop))
        self.stops.append(stop)
        self.is_learning |= stop.is_outdated
        if stop.report is not None:
            record_plan(self.stops[0].visit.program.name, stop.report)
        return stop

    def leave(self, outputs: object, is_whole: bool) -> None:
        self.observer.note_outputs(len(self.stops) - 1, outputs)
        self.run.seal(outputs, self.is_learning)
        for tensor in () if is_whole else items_in(outputs, Tensor):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._as_backward_begins)

    @_compat.never_a_compiled_frame
    def _as_backward_begins(self, _: object) -> None:
        if self._backward_pass == (current := _compat.backward_pass_id()):
            return
        self._backward_pass = current
        self._look_for_writes(self.run.sealed())  # there are some if the call is still running
        is_new = not self.is_planned and self._returned() not in self.stops[-1].endings
        if self.is_learning or is_new:
            self.is_planned = True
            self.plan()

    def _returned(self) -> frozenset[Output]:
        """An output that autograd may have saved is in use either way, so earlier calls tell."""
        in_use = self.observer.outputs_in_use() if self._in_use is None else self._in_use
        unclear = self.observer.given_to_autograd
        return frozenset(o for o in in_use if o not in unclear or o[1] in self.stops[o[0]].returned)

    def plan(self) -> None:
        """If the budget is out of reach, the other calls' plans stay as they are."""
        new, self._new, self.is_learning = self._new, [], False
        course = Course(self.stops, returned := self._returned())
        lifetimes = self.observer.lifetimes(returned, course.kept)
        apart(functools.partial(_plan, course, lifetimes, self.budget))
        self._tree.add(new)
        course.note_as_planned()
        if report := self.stops[-1].report:
            record_plan(self.stops[0].visit.program.name, report)


class _Calls(dict[Budget, Call]):
    """It lives among a frame's variables, and so just as long as the compiled call does."""


def running_call(budget: Budget) -> Call:
    frames = _compat.frames_of_compiled_call()
    calls = frames[-1].f_locals.setdefault("torch_lrn_bn.calls", _Calls()) if frames else _Calls()
    if budget not in calls or calls[budget].is_planned:
        arguments = [frames[-1].f_locals.get(name) for name in ("args", "kwargs") if frames]
        fields = [getattr(each, "__dict__", None) for each in items_in(arguments, object)]
        call = calls[budget] = Call(budget, items_in([arguments, fields], Tensor))
        call.is_alone = sum(not f.f_code.co_filename.startswith(_LIBRARIES) for f in frames) <= 1
        weakref.finalize(calls, call.end).atexit = False
    return calls[budget]


def _plan(course: Course, lifetimes: Lifetimes, budget: Budget) -> None:
    stops = course.stops
    visits = [stop.visit for stop in stops]
    description, size = describe(visits, lifetimes), budget.size
    step, end = description.step, len(description.step.held)
    if budget.share is not None:
        stock = describe(visits, lifetimes, of_stock=True).step
        size = int(budget.share * max(Schedule(stock, [()] * len(stock.values)).memory()))
    margin = _MARGINS[any(e.form.device.type != "cpu" for v in description.events for e in v.edges)]
    earlier: list[Moments] = []
    for position, stop in enumerate(stops):
        shared = description.moments_until(course.next_fork(position))
        earlier += (tuple(end - at for at in again if end - at in shared) for again in stop.again)
    plan = planner.plan_within(step, 0 if size is None else int(size / margin), earlier)
    schedule = Schedule(step, plan)
    memory = schedule.memory()
    memory[step.loss] = 0  # the plan leaves room for the loss, but that is not the call's
    peak = math.ceil(max(memory) * margin)
    if size is not None and peak > size and budget.share != 1:
        raise RuntimeError(
            f"A memory_budget of {_in_mib(size, math.floor)} is out of reach for this input. The "
            f"least is {_in_mib(peak, math.ceil)}, which is set by "
            f"{description.name_of(memory.index(max(memory)))}."
        )
    orders = description.orders(plan)
    for position, stop in enumerate(stops):
        stop.orders = orders.get(position, {})
        plans = (plan[value] for value in description.values_of(position))
        stop.replan([tuple(end - moment for moment in again) for again in plans])
    stops[-1].report = report_of(description, schedule, peak, size)


def _in_mib(size: int, rounded: Callable[[float], int]) -> str:
    digits = 0 if size >= 100 * _MIB else 1 if size >= 10 * _MIB else 3
    return f"{rounded(size / _MIB * 10**digits) / 10**digits:.{digits}f} MiB"


def report_of(
    description: Description, schedule: Schedule, peak: int, size: int | None
) -> PlanReport:
    pairs = zip(description.step.values, schedule.plan, strict=True)
    saved = sum(
        value.size
        for value, again in pairs
        if again[:1] and value.needs and again[0] <= value.needs[0]
    )
    return PlanReport(size, peak, saved, schedule.cost() / max(description.step.cost, 1))
