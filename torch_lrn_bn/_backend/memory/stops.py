"""The graphs that the calls of a compiled model have run, as a tree.

Calls that begin alike share the orders for that beginning. So no plan computes a tensor again
across a point where they part ways, and before that point a plan only gets leaner.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from ..._graph.report import PlanReport
from ..._memory.orders import Order
from .schedule import Moments
from .visits import Visit

Orders = Mapping[fx.Node, Order]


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
    is_a_fork: bool = False
    is_outdated: bool = False

    def keep(self, output: int, written_before: int = 0) -> None:
        if self.kept.get(output, -1) < written_before:
            self.kept[output] = written_before
            self.outdate()

    def outdate(self) -> None:
        """Each call that comes by here has to be planned again."""
        due = [self]
        while due:
            (stop := due.pop()).is_outdated = True
            due += stop.next.values()


def note_forks(path: Sequence[Stop]) -> None:
    """Where other calls leave this one's path. What it takes from before such a point is kept."""
    last_fork = -1
    for position, (stop, following) in enumerate(zip(path, [*path[1:], None], strict=True)):
        for maker, output in stop.visit.outputs_taken():
            if maker <= last_fork:
                path[maker].keep(output)
        ways = {following, *stop.next.values(), *([None] if stop.report else [])}
        if len(ways) > 1 and not stop.is_a_fork:
            stop.is_a_fork = True
            stop.outdate()
        last_fork = position if stop.is_a_fork else last_fork


def next_fork(path: Sequence[Stop], position: int) -> int:
    """At or after that position, or else the last one."""
    return next((at for at in range(position, len(path)) if path[at].is_a_fork), len(path) - 1)
