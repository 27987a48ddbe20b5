"""Goes through the backward pass of a sketched forward pass, and counts the gradients' memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .probes import Backward, Form, probe
from .sketch import Edge, Event, guess


@dataclass(eq=False)
class _Block:
    size: int
    holders: int = 0


class _Gradient(NamedTuple):
    form: Form
    block: _Block


class Turn(NamedTuple):
    """An event's backward call."""

    held: int  # as it begins
    work: int
    runs: bool  # or no gradient reaches it


class _Gradients:
    def __init__(self, is_cautious: bool) -> None:
        self.bytes, self._is_cautious = 0, is_cautious
        self._waiting: dict[Edge, _Gradient] = {}
        self._kept: set[Edge] = set()

    def _hold(self, block: _Block, change: int) -> None:
        was_held, block.holders = block.holders > 0, block.holders + change
        self.bytes += block.size * ((block.holders > 0) - was_held)

    def give(self, arriving: Sequence[tuple[Edge, _Gradient]]) -> int:
        """Returns the most bytes that are held meanwhile."""
        for _, gradient in arriving:
            self._hold(gradient.block, 1)
        most = self.bytes
        for edge, gradient in arriving:
            earlier = self._waiting.get(edge)
            if earlier is None and not edge.is_outside:
                self._waiting[edge] = gradient
                continue
            # autograd sums, or copies for a leaf, into new memory unless it can reuse some.
            most = max(most, self.bytes + edge.form.nbytes * self._is_cautious)
            self._hold(gradient.block, -1)
            if earlier is not None:
                self._hold(earlier.block, -1)
                self._waiting[edge] = total = dense(earlier.form)
                self._hold(total.block, 1)
            elif edge not in self._kept:
                self._kept.add(edge)
                self.bytes += edge.form.nbytes
        return most

    def turn(self, event: Event, is_guessed: bool) -> Turn:
        held = self.bytes
        incoming = [self._waiting.pop(edge, None) for edge in event.outputs]
        aliased = [
            (old, self._waiting.pop(new)) for old, new in event.aliases if new in self._waiting
        ]
        taken = [gradient for gradient in (*incoming, *dict(aliased).values()) if gradient]
        if not taken:
            return Turn(held, 0, runs=False)
        if aliased:
            incoming = [
                own or dense(e.form) for own, e in zip(incoming, event.outputs, strict=True)
            ]
        forms = tuple(gradient and gradient.form for gradient in incoming)
        backward = _guessed(event) if is_guessed else _backward(event, forms)
        blocks = [gradient.block if gradient else _Block(0) for gradient in incoming]
        blocks += map(_Block, backward.sizes)
        arriving = [(old, dense(old.form)) for old, _ in aliased if old.form.requires_grad]
        for edge, placed in zip(event.edges, backward.gradients, strict=True):
            arriving += [(edge, _Gradient(placed.form, blocks[placed.memory]))] if placed else []
        work = backward.peak
        if not self._is_cautious:  # a call may free a gradient once it has copied it
            pairs = zip(forms, event.outputs, strict=True)
            work -= sum(
                f.nbytes
                for f, edge in pairs
                if f and f != edge.form.gradient and f.extent == f.nbytes
            )
        if event.aliases and self._is_cautious:  # a write to a view copies its base's gradient
            work += 2 * max(old.form.nbytes for old, _ in event.aliases)
        for gradient in taken:
            self._hold(gradient.block, -1)
        return Turn(held, max(work, self.give(arriving) - held), runs=True)


def dense(form: Form) -> _Gradient:
    return _Gradient(form.gradient, _Block(form.nbytes))


def _backward(event: Event, incoming: tuple[Form | None, ...]) -> Backward:
    if event.call is None or incoming == event.probe.incoming:
        return event.probe.backward
    found = probe(event.call, incoming)
    if found is None:
        return event.probe.backward if event.probe.incoming else _guessed(event)
    return found.backward


def _guessed(event: Event) -> Backward:
    found = guess([edge.form for edge in event.edges], [edge.form for edge in event.outputs])
    return found.backward._replace(peak=0)


def turns_of(events: Sequence[Event], outputs: Iterable[Edge], is_cautious: bool) -> list[Turn]:
    """In the order of the backward pass, which is that of the events reversed."""
    gradients = _Gradients(is_cautious)
    gradients.give([(edge, dense(edge.form)) for edge in outputs if edge.form.requires_grad])
    # Trying a call takes time. Once a quarter is freed, a low estimate can do without it.
    left = list(accumulate(sum(event.probe.sizes) for event in events))
    pairs = reversed(list(zip(events, left, strict=True)))
    return [gradients.turn(e, not is_cautious and made < 0.75 * left[-1]) for e, made in pairs]
