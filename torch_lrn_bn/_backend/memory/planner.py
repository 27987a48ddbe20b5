"""Chooses what to compute again. It is a pure function of a step's sizes, costs and edges."""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .moves import Move, Way
from .schedule import Moments, Plan, Schedule, Step, fitted

Cut = tuple[int, int]  # a value, and a moment at which to compute it again
_MOST_WORK = 2.0  # that runs again, in forward passes
_CLOSE_ENOUGH = 1.015
_NEARLY_BEST = 0.7
_DEAREST_BYTE = 60  # in multiply-adds, of what `save_memory` computes again
_NO_LIMIT = 2**62


class _Search:
    """Lowers the excess: the bytes above a limit, summed over all moments.

    No move lifts a moment above the roof.
    """

    def __init__(self, step: Step, start: Plan = (), roof: Tensor | None = None) -> None:
        plan = start or [()] * len(step.values)
        self.schedule, self._settled, self._roof = Schedule(step, plan), plan, roof
        self.memory = torch.tensor(self.schedule.memory())
        self.cost = self.schedule.cost()

    @property
    def plan(self) -> Plan:
        return list(self.schedule.plan)

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    def copy(self) -> "_Search":
        other = _Search(self.schedule.step, self.plan, self._roof)
        other._settled = self._settled
        return other

    def _moves(self, wishes: Mapping[int, Moments]) -> Iterator[tuple[Move, Tensor]]:
        """Each way to grant them, with the memory that it would take."""
        for way in Way:
            move = Move(self.schedule, wishes, way)
            if move.is_complete and (changes := move.changes()):
                moments, amounts = torch.tensor(changes).unbind(1)
                steps = self.memory.new_zeros(len(self.memory) + 1).index_add_(0, moments, amounts)
                memory = steps[:-1].cumsum(0).add_(self.memory)
                if self._roof is None or not (memory > self._roof).any():
                    yield move, memory
            if not move.had_a_choice:
                return

    def _make(self, move: Move, memory: Tensor) -> None:
        move.make()
        self.memory, self.cost = memory, self.cost + move.cost

    def _toggled(self, cuts: Sequence[Cut]) -> dict[int, Moments]:
        return {index: tuple(sorted({*self.schedule.plan[index]} ^ {at})) for index, at in cuts}

    def _candidates(self, limits: Tensor) -> list[tuple[float, tuple[Cut, ...]]]:
        """Each with minus the most that it could gain for its cost."""
        schedule, over = self.schedule, [0, *(self.memory > limits).cumsum(0).tolist()]
        hopes: dict[Cut, float] = {}
        undoings: list[Cut] = []
        for index, value in enumerate(schedule.step.values):
            for last, need in pairwise((value.forward[1], *schedule.needs[index])):
                is_read = last in value.needs or last == value.forward[1]  # by that moment's call
                if need in schedule.plan[index]:
                    is_too_high = over[need + 1] > over[need] and need not in self._settled[index]
                    undoings += [(index, need)] * is_too_high
                elif value.cost is not None and (count := over[need] - over[last + is_read]):
                    hopes[index, need] = value.size * count / value.cost
        groups = [*((cut,) for cut in hopes), *_groups(schedule, hopes)]
        found = [(-max(map(hopes.__getitem__, cuts)), cuts) for cuts in groups]
        return found + [(0.0, (cut,)) for cut in undoings]

    def lower(self, limits: Tensor, ceiling: Tensor | None = None, least_gain: float = 0) -> bool:
        """Returns whether no excess is left. No moment rises above the ceiling."""
        excess, before = _excess(self.memory, limits), math.inf
        while 0 < excess < 0.99 * before:
            heapq.heapify(heap := self._candidates(limits))
            before = excess
            while heap and excess:
                cuts, best = heapq.heappop(heap)[1], None
                for move, memory in self._moves(self._toggled(cuts)):
                    is_too_dear = self.cost + move.cost > _MOST_WORK * self.schedule.step.cost
                    if is_too_dear or (
                        ceiling is not None and _rises_above(ceiling, self.memory, memory)
                    ):
                        continue
                    left = _excess(memory, limits)
                    gain = (excess - left) / max(move.cost, 1)
                    if gain > (best[0] if best else least_gain):
                        best = (gain, move, memory, left)
                if best and heap and best[0] < _NEARLY_BEST * -heap[0][0]:
                    heapq.heappush(heap, (-best[0], cuts))
                elif best:
                    self._make(*best[1:3])
                    excess = best[3]
        return not excess

    def relax(self, limits: Tensor) -> None:
        """Takes back each cut that is not needed, the dearest first."""
        values, plan = self.schedule.step.values, self.schedule.plan
        cuts = [
            (i, at) for i, again in enumerate(plan) for at in again if at not in self._settled[i]
        ]
        for index, at in sorted(
            cuts, key=lambda cut: -(values[cut[0]].cost or 0) / values[cut[0]].size
        ):
            for move, memory in (
                self._moves(self._toggled([(index, at)])) if at in plan[index] else ()
            ):
                if move.cost < 0 and not _rises_above(limits, self.memory, memory):
                    self._make(move, memory)
                    break

    def reach(self, limit: int) -> bool:
        limits = torch.full_like(self.memory, limit)
        is_reached = self.lower(limits, limits) or self.lower(limits)
        if is_reached:
            self.relax(limits)
        return is_reached


def _groups(schedule: Schedule, cuts: Collection[Cut]) -> Iterator[tuple[Cut, ...]]:
    """The first cuts of all the readers of a value that backward does not need.

    In a DenseNet, one concatenation frees no more than it then has to hold, but all of them do.
    """
    firsts, seen = dict(sorted(cuts, reverse=True)), set[Cut]()
    for needs, readers in zip(schedule.needs, schedule.readers, strict=True):
        group = tuple((reader, firsts[reader]) for reader in readers if reader in firsts)
        if len(group) > 1 and not needs and not seen.issuperset(group):
            seen.update(group)
            yield group


def _excess(memory: Tensor, limits: Tensor) -> int:
    return int((memory - limits).clamp_(min=0).sum())


def _rises_above(ceiling: Tensor, before: Tensor, after: Tensor) -> bool:
    return bool((after > torch.maximum(ceiling, before)).any())


def _floor(step: Step) -> int:
    """What no plan goes below."""
    fixed = step._replace(values=[v._replace(inputs=()) for v in step.values if v.cost is None])
    needed = Schedule(fixed, [()] * len(fixed.values)).memory()
    for value in step.values:
        for moment in value.needs if value.cost is not None else ():
            needed[moment] += value.size
    return max(needed)


def _descend(search: _Search, limit: int, price: float = math.inf) -> _Search:
    """Bisects towards the least peak, while a byte costs no more than the price."""
    low = _floor(search.schedule.step)
    while search.peak > max(limit, low * _CLOSE_ENOUGH):
        trial, goal = search.copy(), math.isqrt(low * search.peak)
        if not trial.reach(goal):
            trial.relax(torch.full_like(trial.memory, trial.peak))
        gain = search.peak - trial.peak
        is_better = gain > 0 and trial.cost - search.cost <= price * gain
        search = trial if is_better else search
        low = low if search.peak <= goal else goal + 1
    return search


def plan_within(step: Step, limit: int, start: Plan = ()) -> Plan:
    """The cheapest that it finds, or else the leanest. It takes back no cut of `start`."""
    search = _Search(step, fitted(step, start))
    if limit >= _floor(step) and (direct := search.copy()).reach(limit):
        return direct.plan
    search = _descend(search, limit)
    if search.peak < limit:
        search.relax(torch.full_like(search.memory, limit))
    return search.plan


def _holding_little(search: _Search, least_gain: float) -> Plan:
    limits = torch.full_like(search.memory, _NO_LIMIT)
    limits[search.schedule.step.loss] = 0
    search.lower(limits, torch.full_like(limits, search.peak), least_gain)
    return search.plan


def lean_plan(step: Step) -> Plan:
    """The leanest, which also holds little for backward, as other graphs may follow."""
    return _holding_little(_descend(_Search(step), 0), 0)


def cheap_plan(step: Step) -> Plan:
    """Likewise, but it does not pay much for a byte, and it raises no peak."""
    search = _descend(_Search(step, roof=_roof(step)), 0, 2 * _DEAREST_BYTE)
    return _holding_little(search, 1 / _DEAREST_BYTE)


def _roof(step: Step) -> Tensor:
    """The peak with no plan, whatever the loss takes, and whatever it leaves to backward."""
    memory, loss = _Search(step).memory.tolist(), step.loss
    forward, backward = memory[:loss], memory[loss + 1 :]
    overall = max(forward + backward, default=0)
    return torch.tensor([overall] * loss + [memory[loss]] + [max(backward, default=0)] * loss)
