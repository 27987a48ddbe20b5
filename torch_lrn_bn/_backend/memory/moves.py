"""Changes to a plan, with all that they entail."""

import enum
import heapq
from bisect import bisect_right, insort
from collections.abc import Mapping
from typing import NamedTuple

from .schedule import Moments, Schedule, Span, at_needs, resident, rise, spans_of

_LONGEST_CASCADE = 128  # values; it keeps planning linear in the size of the graph


class Way(enum.Enum):
    """How a new need is met, of a value that is not there at that moment."""

    HOLD = "compute it earlier if it is computed later anyway, or else hold it for longer"
    ADVANCE = "compute it earlier if it is computed later anyway, or else compute it"
    REPEAT = "compute it for that need alone"


class _Fate(NamedTuple):
    again: Moments
    needs: Moments
    spans: tuple[Span, ...]


class Move:
    """Gives some values other moments, and adapts the values that they are computed from."""

    def __init__(self, schedule: Schedule, wishes: Mapping[int, Moments], way: Way) -> None:
        self._schedule, self._way = schedule, way
        self._fates: dict[int, _Fate] = {}
        self._computed: dict[int, set[int]] = {}
        self._rises: dict[int, int] = {}
        self.cost = 0.0
        self.had_a_choice = False  # whether another way could give another move
        self.is_complete = self._cascade(wishes)

    def _again(self, index: int) -> Moments:
        return self._fates[index].again if index in self._fates else self._schedule.plan[index]

    def _spans(self, index: int) -> tuple[Span, ...]:
        return self._fates[index].spans if index in self._fates else self._schedule.spans[index]

    def _cascade(self, wishes: Mapping[int, Moments]) -> bool:
        schedule, due = self._schedule, sorted(-index for index in wishes)
        while due:  # readers come before what they read
            if (index := -heapq.heappop(due)) in self._fates:
                continue
            if len(self._fates) > _LONGEST_CASCADE + len(wishes):
                return False
            value, before = schedule.step.values[index], schedule.plan[index]
            needs = schedule.needs_of(index, self._again)
            again = self._adapted(index, wishes.get(index, before), needs)
            self._fates[index] = _Fate(again, needs, spans_of(value, again, needs))
            if again != before:
                self.cost += (value.cost or 0) * (len(again) - len(before))
                for source in value.inputs:
                    heapq.heappush(due, -source)
        return True

    def _adapted(self, index: int, wish: Moments, needs: Moments) -> Moments:
        value, spans = self._schedule.step.values[index], self._schedule.spans[index]
        if value.cost is None:
            return ()
        again = list(wish)
        for need in needs:
            if need in self._schedule.needs[index] or need in again:
                continue
            if any(first <= need <= last for first, last in spans):
                continue
            self.had_a_choice, later = True, bisect_right(again, need)
            if later < len(again) and self._way is not Way.REPEAT:
                again[later] = need
            elif self._way is not Way.HOLD:
                insort(again, need)
        if needs and not value.can_keep and needs[0] not in again:
            insort(again, needs[0])
        return at_needs(again, needs)

    def changes(self) -> list[tuple[int, int]]:
        """Pairs of a moment, and bytes by which the memory differs from there on."""
        schedule, changes, touched = self._schedule, list[tuple[int, int]](), set[int]()
        for index, fate in self._fates.items():
            size, before = schedule.step.values[index].size, schedule.spans[index]
            if fate.spans == before:
                continue
            for spans, amount in (before, -size), (fate.spans, size):
                for first, last in resident(spans):
                    changes += (first, amount), (last + 1, -amount)
            touched.update(*{*before} ^ {*fate.spans})
            for moment in {*schedule.plan[index]} ^ {*fate.again}:
                if moment not in self._computed:
                    self._computed[moment] = set(schedule.computed[moment])
                self._computed[moment] ^= {index}
        for moment in touched:
            if self._computed.get(moment) or schedule.computed[moment]:
                computed = self._computed.get(moment, schedule.computed[moment])
                self._rises[moment] = rise(schedule.step, moment, computed, self._spans)
                amount = self._rises[moment] - schedule.rises[moment]
                changes += (moment, amount), (moment + 1, -amount)
        return changes

    def make(self) -> None:
        """After `changes`."""
        schedule = self._schedule
        for index, fate in self._fates.items():
            schedule.plan[index], schedule.needs[index], schedule.spans[index] = fate
        for moment, computed in self._computed.items():
            schedule.computed[moment] = computed
        for moment, extra in self._rises.items():
            schedule.rises[moment] = extra
