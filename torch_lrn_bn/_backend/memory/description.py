"""Turns a sketched forward pass into the planner's step, and its plan into orders for each call."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import fx

from ..._memory.calls import items_in
from ..._memory.orders import Holding, Order, Product, Versions
from .facts import PRODUCTS
from .gradients import turns_of
from .probes import Placed
from .schedule import Plan, Step, Value
from .sketch import Content, Edge, Event

_COST_OF_A_BYTE = 12  # that is read or written, in multiply-adds
_COST_OF_A_CALL = 2e6  # at most; a plan for small tensors may go on to serve large ones
_LOSS_WORK = 3  # times the largest output, beside the outputs' gradients


class _Origin(NamedTuple):
    """How a content can be computed again."""

    event: int
    is_result: bool
    position: int  # among the result's tensors, or among those that the call saves


def multiply_adds(event: Event) -> int:
    name, forms = event.facts.name, [edge.form for edge in event.edges]
    if name not in PRODUCTS or len(forms) < 2 or not event.outputs or not forms[1].elements:
        return 0
    if not name.startswith("conv"):
        return (
            event.outputs[0].form.elements * forms[name.endswith("mm") and len(forms) > 2].shape[-1]
        )
    image = forms[0] if "transpose" in name else event.outputs[0].form
    return image.elements * forms[1].elements // forms[1].shape[0]


def cost_of(event: Event) -> float:
    written = sum(event.probe.sizes) + sum(form.nbytes for form in event.probe.written.values())
    moved = written and written + sum(edge.form.nbytes for edge in event.edges)
    return multiply_adds(event) + _COST_OF_A_BYTE * moved


class Description:
    """Args:
    outputs: Those that get a gradient from the loss.
    is_cautious: Whether it errs towards more memory, or else towards less.
    repeats_products: Whether convolutions and matrix products may run again.
    crosses_graphs: Whether what passes between graphs may be computed again.
    """

    def __init__(
        self,
        events: Sequence[Event],
        outputs: Sequence[Edge],
        is_cautious: bool = True,
        repeats_products: bool = True,
        crosses_graphs: bool = False,
    ) -> None:
        self.events, self._repeats_products = events, repeats_products
        self._loss, self._end = len(events), 2 * len(events)
        turns = turns_of(events, outputs, is_cautious)
        self._needs: dict[Content, set[int]] = defaultdict(set)
        for number, (event, turn) in enumerate(zip(events, reversed(turns), strict=True)):
            for content in event.saved:
                if turn.runs:
                    self._needs[content].add(self._end - number)
                elif is_cautious and repeats_products:  # a budget's program may hold a dead end
                    content.last_use = self._end
        tried = [e for e, turn in zip(events, reversed(turns), strict=True) if e.call and turn.runs]
        self._first_saved = {c: event.position for event in reversed(tried) for c in event.saved}
        self._written = {event.contents[n] for event in events for n in event.overwritten}
        self._crosses_graphs = crosses_graphs and repeats_products
        self._astray = {content for event in events for content in _beyond_reach(event)}
        self._origins: dict[Content, _Origin] = {}
        self._holdings: dict[int, list[Holding]] = {}
        self._overwritten: set[Content] = set()
        self._fixed = [0] * (self._end + 2)  # changes, from each moment on
        for number, event in enumerate(events):
            self._find_origins(number, event)
            self._hold(number, self._end - number, event.probe.unexplained)
        made = [c for e in events for c in (*e.contents[len(e.edges) :], *e.overwritten.values())]
        self._numbers = {c: number for number, c in enumerate(c for c in made if c.size)}
        largest = max((content.size for content in made), default=0)
        self._cost_of_a_call = min(_COST_OF_A_CALL, 1 + largest / 16)
        returned = [edge.form.nbytes for edge in outputs if edge.form.requires_grad]
        held = [0] * (self._loss + 1) + [turn.held for turn in turns]
        work = [max(event.probe.peak - sum(event.probe.sizes), 0) for event in events]
        work += [sum(returned) + _LOSS_WORK * max(returned, default=0) * is_cautious]
        work += [turn.work for turn in turns]
        self.step = Step(
            [self._value(content, is_cautious) for content in self._numbers],
            [own + fixed for own, fixed in zip(held, accumulate(self._fixed), strict=False)],
            work,
            sum(map(cost_of, events)) + self._cost_of_a_call * len(events),
        )

    def _hold(self, first: int, last: int, size: int) -> None:
        self._fixed[first] += size
        self._fixed[last + 1] -= size

    def _value(self, content: Content, is_cautious: bool) -> Value:
        last = content.last_use
        if content.outlives_the_call:
            last = self._end if is_cautious else self._loss
        forward = (content.born, max(last, content.born))
        value = Value(content.size, forward, tuple(sorted(self._needs.get(content, ()))))
        if (origin := self._origins.get(content)) is None:
            return value
        event, holdings = self.events[origin.event], self._holdings[origin.event]
        read = (c for c, how in zip(event.contents, holdings, strict=False) if how.reads_memory)
        copied = sum(new.size for new in event.overwritten.values())
        return value._replace(
            inputs=tuple(sorted({self._numbers[c] for c in read if c.size})),
            cost=cost_of(event) + self._cost_of_a_call,
            work=max(event.probe.peak + copied - content.size, 0),
            can_keep=content not in self._overwritten,
        )

    def _find_origins(self, number: int, event: Event) -> None:
        facts, found, count = event.facts, event.probe, len(event.edges)
        results = items_in(found.result, Placed)
        for content, placed in zip(event.saved, found.saved, strict=True):
            content.outlives_the_call |= _is_a_cached_cast(event, placed)
        is_allowed = self._repeats_products or facts.name not in PRODUCTS
        can_repeat = facts.is_pure or (facts.is_norm and len(found.saved) > 0)
        if event.call is None or not (is_allowed and can_repeat):
            return
        origins: dict[Content, _Origin] = {}
        for index, placed in enumerate(found.saved if facts.is_pure else ()):
            is_inner = placed.memory >= count and all(placed.memory != r.memory for r in results)
            if is_inner and placed.is_whole and not _is_a_cached_cast(event, placed):
                origins.setdefault(event.contents[placed.memory], _Origin(number, False, index))
        for index, placed in enumerate(results):
            content = event.overwritten.get(placed.memory) or event.contents[placed.memory]
            is_ours = facts.is_private or (facts.is_followed and self._may_cross(content))
            is_alone = event.contents.count(event.contents[placed.memory]) == 1  # unlike in h += h
            if is_ours and is_alone and placed.is_whole and content.born == number and content.size:
                origins[content] = _Origin(number, True, index)
        if not origins:
            return
        size = max(content.size for content in origins)
        holdings = [self._holding(event, operand, size) for operand in range(count)]
        if Holding.NONE not in holdings:
            self._origins |= origins
            self._holdings[number] = holdings
            for how, content, edge in zip(holdings, event.contents, event.edges, strict=False):
                self._overwritten.update([content] if how is Holding.RECIPE else [])
                if how in (Holding.COPY, Holding.OWN):
                    self._hold(number, self._end - number, edge.form.extent)

    def _may_cross(self, content: Content) -> bool:
        is_shared = content.outlives_the_call or content in self._astray
        is_kept = is_shared or content.must_be_kept or content in self._written
        return self._crosses_graphs and not is_kept

    def _holding(self, event: Event, operand: int, size: int) -> Holding:
        """How a recipe of that size gets an operand."""
        facts, node = event.facts, event.nodes[operand]
        content, form = event.contents[operand], event.edges[operand].form
        if facts.is_norm and event.node and not _is_an_image_of(event.node, node):
            return Holding.OWN
        is_private, is_overwritten, _ = facts.operands[node]
        if is_private and not is_overwritten:
            return Holding.PLAIN
        is_product = facts.name in PRODUCTS
        is_small = 16 * form.extent <= size and not (is_product and len(form.shape) > 1)
        if is_small and operand not in event.overwritten:
            return Holding.COPY
        if content in self._origins and content not in self._needs:
            return Holding.RECIPE
        if is_private or content in self._written or event.position < content.written_before:
            return Holding.NONE
        # Stock's backward needs these unchanged as well, so a change may be an error. That a later
        # graph saves one does not count, as the next call may write to it first.
        if self._repeats_products:
            is_weight = is_product and content.is_parameter and len(event.probe.saved) > 0
            is_needed = is_weight or self._first_saved.get(content, math.inf) <= event.position
        else:
            is_needed = facts.is_norm and operand == 0 and content in event.saved
        return Holding.CHECKED if is_needed else Holding.NONE

    def name_of(self, moment: int) -> str:
        facts = self.events[min(moment, self._end - moment)].facts
        where = f" in {facts.layer}" if facts.layer else ""
        return f"the {'backward' if moment > self._loss else 'forward'} pass of {facts.name}{where}"

    def moments_until(self, position: int) -> range:
        """Of the backward passes of the graphs up to that one."""
        count = sum(event.position <= position for event in self.events)
        return range(self._end - count + 1, self._end + 1)

    def values_of(self, position: int) -> list[int]:
        """Those of a graph, and of the uncompiled code before it."""
        return [
            n
            for content, n in self._numbers.items()
            if self.events[content.born].position == position
        ]

    def is_left_to_the_hooks(self, number: int) -> bool:
        """Of a norm whose output they may be able to drop, by watching it."""
        return number not in self._holdings and not self._repeats_products

    def orders(self, plan: Plan) -> dict[int, dict[fx.Node, Order]]:
        """By the position of each graph. One with nothing to compute again needs none."""

        def versions(contents: Sequence[Content], moment: int) -> Versions:
            numbers = (self._numbers[content] for content in contents if content.size)
            counts = {number: bisect_right(plan[number], moment) for number in numbers}
            return {number: count - 1 for number, count in counts.items() if count}

        products: dict[int, list[Product]] = defaultdict(list)
        for content, (maker, is_result, index) in self._origins.items():
            if again := plan[number := self._numbers[content]]:
                read = self.events[maker].contents[: len(self._holdings[maker])]
                recipes = [versions(read, moment) for moment in again]
                products[maker].append(Product(number, is_result, index, recipes))
        orders: dict[int, dict[fx.Node, Order]] = defaultdict(dict)
        for number, event in enumerate(self.events):
            if event.node is not None and event.facts.is_known:
                saved = versions(event.saved, self._end - number)
                orders[event.position][event.node] = Order(
                    products[number],
                    self._holdings.get(number, ()),
                    saved,
                    event.facts.is_norm,
                    # The hooks' recipe would hold on to what the plan drops.
                    self.is_left_to_the_hooks(number) and not saved,
                )
        busy = {
            at for at, each in orders.items() if any(o.products or o.saved for o in each.values())
        }
        return {at: each for at, each in orders.items() if at in busy or not self._repeats_products}


def _beyond_reach(event: Event) -> list[Content]:
    """The operands that a recipe cannot stand in for."""
    if event.node is None:
        return event.saved
    pairs = zip(event.nodes, event.contents, strict=False)
    facts = event.facts.operands
    return [content for node, content in pairs if node not in facts or not facts[node].is_followed]


def _is_an_image_of(norm: fx.Node, operand: fx.Node) -> bool:
    """Its input or its side input."""
    x, *_, tail = norm.args
    return operand in (x, tail[0])  # type: ignore[index]


def _is_a_cached_cast(event: Event, saved: Placed) -> bool:
    """autocast holds its cast of a weight for as long as it is on."""
    if event.call is None or not event.call.modes.casts or saved.memory < len(event.edges):
        return False
    leaves = (e.form for e in event.edges if e.form.is_leaf and e.form.requires_grad)
    return any(f.elements == saved.form.elements and f.dtype != saved.form.dtype for f in leaves)
