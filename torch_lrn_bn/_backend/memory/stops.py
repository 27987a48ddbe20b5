"""The graphs that the calls of a compiled model have run, as a tree.

Calls that begin alike share the orders for that beginning. So no plan computes a tensor again
across a point where they part ways, and before that point a plan only gets leaner.
"""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from ..._graph.report import PlanReport
from ..._memory.orders import Order
from .schedule import Moments
from .visits import Output, Visit

Orders = Mapping[fx.Node, Order]
MOST_PLANS = 256  # that are remembered for a first graph: for its shapes, and the ways on from it


@dataclass(eq=False)
class Stop:
    """A graph, with its shapes, at one point of a call."""

    visit: Visit
    orders: Orders = field(default_factory=dict)
    again: Sequence[Moments] = ()  # the plan for its values, in moments before the step's end
    report: PlanReport | None = None  # if a call has ended here
    next: dict[Hashable, "Stop"] = field(default_factory=dict)
    # The outputs that are never computed again. Each has the position of the last graph before
    # which it is written to, or 0.
    kept: dict[int, int] = field(default_factory=dict)
    returned: set[int] = field(default_factory=set)  # outputs that have outlived a longer call
    endings: set[frozenset[Output]] = field(default_factory=set)  # what planned calls have returned
    is_a_fork: bool = False
    is_outdated: bool = False

    def keep(self, output: int, written_before: int = 0) -> None:
        if self.kept.get(output, -1) < written_before:
            self.kept[output] = written_before
            self.outdate()

    def replan(self, again: Sequence[Moments]) -> None:
        """What lowers one call's peak can raise that of another call that comes by here."""
        if again != self.again:
            self.again = again
            self.outdate()

    def outdate(self) -> None:
        """Each call that comes by here has to be planned again."""
        due = [self]
        while due:
            (stop := due.pop()).is_outdated = True
            stop.endings.clear()
            due += stop.next.values()


class Link(NamedTuple):
    siblings: dict[Hashable, Stop]
    key: Hashable
    stop: Stop


class Tree:
    """Of the calls that begin with one graph. Randomly skipped blocks branch it without end."""

    def __init__(self) -> None:
        self.firsts: dict[Hashable, Stop] = {}
        self._branches = deque[Link]()

    def add(self, branch: Sequence[Link]) -> None:
        """If there are too many, the oldest is forgotten, with all that grow from it."""
        for siblings, key, stop in branch:
            siblings[key] = stop
        self._branches += branch[:1]
        if len(self._branches) > MOST_PLANS:
            oldest = self._branches.popleft()
            oldest.siblings.pop(oldest.key, None)


class Course:
    """One call's stops, and what its plan must leave alone for the sake of the other calls."""

    def __init__(self, stops: Sequence[Stop], returned: frozenset[Output]) -> None:
        self.stops, self._returned = stops, returned
        self.kept = dict.fromkeys(returned, 0)
        self._forks: list[int] = []
        for position, (stop, following) in enumerate(zip(stops, [*stops[1:], None], strict=True)):
            for output in stop.visit.outputs_taken():
                if self._forks and output[0] <= self._forks[-1]:
                    self.kept.setdefault(output, 0)
            self.kept |= {(position, index): last for index, last in stop.kept.items()}
            if len({following, *stop.next.values(), *([None] if stop.report else [])}) > 1:
                self._forks.append(position)

    def next_fork(self, position: int) -> int:
        """At or after that position, or else the last one."""
        return next((at for at in self._forks if at >= position), len(self.stops) - 1)

    def note_as_planned(self) -> None:
        for stop in map(self.stops.__getitem__, self._forks):
            if not stop.is_a_fork:
                stop.is_a_fork = True
                stop.outdate()
        for position, index in self.kept:
            self.stops[position].keep(index)
        for position, index in self._returned:
            if position < len(self.stops) - 1:
                self.stops[position].returned.add(index)
        for stop in self.stops:
            stop.is_outdated = False
        self.stops[-1].endings.add(self._returned)
