"""A step as sizes, costs and edges, and the memory that it takes at each moment under a plan.

A plan says at which moments each value is computed again. All else follows from that: a value is
held from each time that it is made until the last need before the next.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

Moments = tuple[int, ...]  # in order
Span = tuple[int, int]  # the first and the last moment


class Value(NamedTuple):
    """A tensor's memory, as one call has filled it."""

    size: int
    forward: Span  # from its call to the last moment at which the program itself holds it
    needs: Moments = ()  # of the backward calls that have saved it
    inputs: tuple[int, ...] = ()  # earlier values, from which it can be computed again
    cost: float | None = None  # of that; None if it cannot be
    work: int = 0  # the further bytes that this takes meanwhile
    can_keep: bool = True  # or the program overwrites it


class Step(NamedTuple):
    """Its moments are the forward calls, the loss, and then the backward calls."""

    values: Sequence[Value]
    held: Sequence[int]  # when each moment begins, apart from the values
    work: Sequence[int]  # what its call takes beyond that
    cost: float  # of the forward calls

    @property
    def loss(self) -> int:
        return len(self.held) // 2


Plan = Sequence[Moments]  # for each value


def at_needs(again: Sequence[int], needs: Moments) -> Moments:
    """A value is computed no earlier than it is needed."""
    firsts: dict[int, int] = {}
    for need in needs:
        firsts.setdefault(bisect_right(again, need), need)
    return tuple(need for stretch, need in firsts.items() if stretch)


def spans_of(value: Value, again: Moments, needs: Iterable[int]) -> tuple[Span, ...]:
    """The original's span, and then one for each time that it is computed again."""
    ends = [value.forward[1], *again]
    for need in needs:
        index = bisect_right(again, need)
        ends[index] = max(ends[index], need)
    return tuple(zip((value.forward[0], *again), ends, strict=True))


def resident(spans: Sequence[Span]) -> Iterable[Span]:
    """Where it is there as the moment begins. `rise` counts the moment that computes it again."""
    yield spans[0]
    yield from ((first + 1, last) for first, last in spans[1:] if first < last)


def rise(
    step: Step, moment: int, computed: Iterable[int], spans: Callable[[int], Sequence[Span]]
) -> int:
    """The most that a moment adds: it computes those values in order, and then makes its call."""
    values, order = step.values, sorted(computed)
    last_reader = {source: index for index in order for source in values[index].inputs}
    level = most = 0
    for index in order:
        value = values[index]
        level += value.size
        most = max(most, level + value.work)
        for source in value.inputs:
            is_done = last_reader[source] == index and moment not in values[source].needs
            if is_done and any(last == moment for _, last in spans(source)):
                level -= values[source].size
    return max(most, level + step.work[moment])


def readers_of(step: Step) -> list[list[int]]:
    readers: list[list[int]] = [[] for _ in step.values]
    for index, value in enumerate(step.values):
        for source in value.inputs:
            readers[source].append(index)
    return readers


def fitted(step: Step, start: Plan) -> Plan:
    """What remains of a plan that was made for a step with the same beginning."""
    plan, readers = [*start, *[()] * (len(step.values) - len(start))], readers_of(step)
    for index, value in reversed(list(enumerate(step.values))):
        needs = tuple(sorted({*value.needs}.union(*(plan[reader] for reader in readers[index]))))
        again = plan[index] if value.can_keep else sorted({*plan[index], *needs[:1]})
        plan[index] = () if value.cost is None else at_needs(again, needs)
    return plan[: len(step.values)]


class Schedule:
    """What follows from a plan."""

    def __init__(self, step: Step, plan: Plan) -> None:
        self.step, self.plan, self.readers = step, list(plan), readers_of(step)
        self.needs = [self.needs_of(index, plan.__getitem__) for index in range(len(plan))]
        self.spans = list(map(spans_of, step.values, plan, self.needs))
        self.computed: list[set[int]] = [set() for _ in step.held]
        for index, again in enumerate(plan):
            for moment in again:
                self.computed[moment].add(index)
        self.rises = [
            rise(step, moment, computed, self.spans.__getitem__)
            for moment, computed in enumerate(self.computed)
        ]

    def needs_of(self, index: int, again: Callable[[int], Moments]) -> Moments:
        """By backward calls, and by the values that are computed from it."""
        indirect = (moment for reader in self.readers[index] for moment in again(reader))
        return tuple(sorted({*self.step.values[index].needs, *indirect}))

    def memory(self) -> list[int]:
        """The most bytes at each moment."""
        changes = [0] * (len(self.rises) + 1)
        for value, spans in zip(self.step.values, self.spans, strict=True):
            for first, last in resident(spans):
                changes[first] += value.size
                changes[last + 1] -= value.size
        level, memory = 0, []
        for change, held, extra in zip(changes, self.step.held, self.rises, strict=False):
            level += change
            memory.append(level + held + extra)
        return memory

    def cost(self) -> float:
        pairs = zip(self.step.values, self.plan, strict=True)
        return sum((value.cost or 0) * len(again) for value, again in pairs)
