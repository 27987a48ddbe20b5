"""Joins the graphs of one compiled call into the description of one step."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..._memory.calls import items_in
from .description import Description
from .facts import Facts
from .probes import Placed
from .sketch import Edge, Event, Forward, Memory, Sketch, given, guess
from .visits import Gap, Lifetimes, Output, Seen, Visit

_UNCOMPILED = Facts("uncompiled code", "", None, None)
_UNKNOWN = Lifetimes()


class _Joined(Forward):
    def __init__(self, tries_backward: bool) -> None:
        super().__init__(tries_backward)
        self.tensors: dict[Hashable, Sketch] = {}
        self.memories: dict[Hashable, Memory] = {}

    def name(self, name: Hashable, sketch: Sketch) -> None:
        self.tensors[name] = sketch
        self.memories.setdefault(name, sketch.memory)

    def sketch_of(self, seen: Seen) -> Sketch:
        sketch = self.tensors.get(seen.tensor)
        if sketch is not None and sketch.edge.form.shape == seen.form.shape:
            return sketch
        return given(seen.form, seen.is_parameter)

    def add_gap(self, gap: Gap) -> None:
        """As one call, which works in a few times its largest tensor."""
        operands, everything = list(map(self.sketch_of, gap.operands)), (*gap.results, *gap.saved)
        new = {seen.memory: seen.size for seen in everything if seen.size}
        shared = {seen.memory: seen for seen in everything if seen.memory not in new}
        numbers = {name: len(operands) + index for index, name in enumerate([*shared, *new])}
        for name, seen in shared.items():
            form = replace(seen.form, requires_grad=False)
            operands.append(Sketch(self.memories.get(name) or given(form).memory, Edge(form)))
        found = guess([sketch.edge.form for sketch in operands], [s.form for s in gap.results])
        largest = max(seen.form.nbytes for seen in everything)
        found = found._replace(
            result=[Placed(seen.form, numbers[seen.memory]) for seen in gap.results],
            saved=[Placed(seen.form, numbers[seen.memory]) for seen in gap.saved],
            sizes=list(new.values()),
            peak=sum(new.values()) + largest * bool(new),
            backward=found.backward._replace(
                peak=sum(found.backward.sizes) + 3 * largest * bool(gap.saved)
            ),
        )
        results = self.add(Event(_UNCOMPILED, self.position, None, None, found), operands)
        for seen, sketch in zip(gap.results, items_in(results, Sketch), strict=True):
            self.name(seen.tensor, sketch)


def describe(
    visits: Sequence[Visit],
    lifetimes: Lifetimes = _UNKNOWN,
    of_stock: bool = False,
    repeats_products: bool = True,
) -> Description:
    """Stock's step errs towards less memory."""
    forward, outputs, taken = _Joined(not of_stock), dict[Output, Sketch](), set[Hashable]()
    starts: list[int] = []  # each graph's first event
    for position, visit in enumerate(visits):
        forward.position = position
        if visit.gap.results and not (of_stock and not visit.gap.operands):
            forward.add_gap(visit.gap)
        starts.append(len(forward.events))
        inputs = [forward.sketch_of(x) if isinstance(x, Seen) else x for x in visit.inputs]
        taken.update(x.tensor for x in (*visit.inputs, *visit.gap.operands) if isinstance(x, Seen))
        program = visit.stock if of_stock else visit.program
        with visit.modes.again():
            results = forward.run(program.module, program.facts, inputs)
        for index, sketch in enumerate(items_in(results, Sketch)):
            outputs[position, index] = sketch
            forward.name((position, index), sketch)
    starts.append(len(forward.events))
    for name, memory in () if of_stock else forward.memories.items():  # the caller's variables
        content, until = memory.content, lifetimes.ends.get(name, len(visits))
        content.last_use = max(content.last_use, starts[until] - 1)
    final = [
        sketch for name, sketch in outputs.items() if name in lifetimes.in_use or name not in taken
    ]
    for sketch in final:
        sketch.memory.content.outlives_the_call = True
    for name, position in lifetimes.kept.items():
        content = outputs[name].memory.content
        content.must_be_kept, content.written_before = True, max(content.written_before, position)
    edges = list(dict.fromkeys(sketch.edge for sketch in final))
    return Description(
        forward.events, edges, not of_stock, repeats_products, lifetimes.keeps_weights
    )
