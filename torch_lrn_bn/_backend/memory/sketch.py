"""Goes through a forward pass with sketches for tensors, and lists what each call holds."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from ... import _compat
from ..._memory.calls import items_in, with_items
from ..values import value_of
from .facts import Facts
from .probes import Backward, Call, Form, Placed, Probe, probe


@dataclass(eq=False)
class Content:
    """What a memory holds between two writes. One that the step was given has no size here."""

    size: int
    born: int = 0  # the numbers of events
    last_use: int = 0
    is_parameter: bool = False
    outlives_the_call: bool = False
    must_be_kept: bool = False
    written_before: int = 0  # the position of a graph, if code between graphs writes to it


@dataclass(eq=False)
class Edge:
    """Where a tensor's gradient goes."""

    form: Form
    is_outside: bool = False  # of the step, so that the gradient stays


@dataclass(eq=False)
class Memory:
    content: Content
    tensors: list["Sketch"] = field(default_factory=list)


@dataclass(eq=False)
class Sketch:
    memory: Memory
    edge: Edge

    def __post_init__(self) -> None:
        self.memory.tensors.append(self)


@dataclass(eq=False)
class Event:
    """One call that takes or gives tensors."""

    facts: Facts
    position: int  # of its graph, among those of the compiled call
    node: fx.Node | None
    call: Call | None  # None if `probe` is a guess
    probe: Probe
    nodes: Sequence[fx.Node] = ()  # of the operands, as are the next two
    edges: list[Edge] = field(default_factory=list)
    contents: list[Content] = field(default_factory=list)  # then those of its new memories
    outputs: list[Edge] = field(default_factory=list)
    overwritten: dict[int, Content] = field(default_factory=dict)  # by operand: the new content
    aliases: list[tuple[Edge, Edge]] = field(default_factory=list)  # of those, before and after

    @property
    def saved(self) -> list[Content]:
        memories = (placed.memory for placed in self.probe.saved)
        return [self.overwritten.get(memory) or self.contents[memory] for memory in memories]


def given(form: Form, is_parameter: bool = False) -> Sketch:
    return Sketch(Memory(Content(0, is_parameter=is_parameter)), Edge(form, is_outside=True))


def guess(operands: Sequence[Form], result: object) -> Probe:
    """Of a call that cannot be tried: that it saves all, and works in as much again."""
    forms, count = items_in(result, Form), len(operands)
    placed = [Placed(form, count + number) for number, form in enumerate(forms)]
    sizes, records = [form.nbytes for form in forms], any(form.requires_grad for form in forms)
    saved = [*(Placed(form, n) for n, form in enumerate(operands)), *placed]
    wanted = [form.gradient if form.requires_grad else None for form in operands]
    gradients = [Placed(form, len(forms) + n) if form else None for n, form in enumerate(wanted)]
    gradient_sizes = [form.nbytes if form else 0 for form in wanted]
    backward = Backward(gradients, gradient_sizes, 2 * sum(gradient_sizes) + sum(sizes))
    result = with_items(result, Form, placed) if forms else result
    return Probe(result, {}, saved * records, sizes, 2 * sum(sizes), 0, (), backward)


class Forward:
    def __init__(self, tries_backward: bool) -> None:
        self._incoming = None if tries_backward else ()
        self.events: list[Event] = []
        self.position = 0
        self._sizes: list[tuple[object, int]] = []  # of the running graph's symbols

    def run(
        self,
        module: fx.GraphModule,
        facts: Mapping[fx.Node, Facts],
        inputs: Sequence[object],
    ) -> object:
        """One graph, from its inputs to its outputs. Its calls switch this thread's modes."""
        placeholders = module.graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
        self._sizes = [(value_of(n), value) for n, value in values.items() if type(value) is int]
        for node in module.graph.nodes:
            arguments = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                value = attrgetter(node.target)(module)
                values[node] = given(Form.of(value)) if isinstance(value, Tensor) else value
            elif node in facts:
                sources = items_in((node.args, node.kwargs), fx.Node)
                nodes = [source for source in sources for _ in items_in(values[source], Sketch)]
                values[node] = self._call(facts[node], node, arguments, nodes)
            for sketch in items_in(arguments, Sketch):
                sketch.memory.content.last_use = len(self.events) - 1
        return arguments[0][0]

    def _call(self, facts: Facts, node: fx.Node, arguments: Any, nodes: list[fx.Node]) -> object:
        (args, kwargs), operands = arguments, items_in(arguments, Sketch)
        is_numbers = not operands and not items_in(facts.example, Tensor)
        is_choice = facts.function is operator.getitem and isinstance(args[0], list | tuple)
        if facts.function is not None and (is_numbers or is_choice):
            try:
                return facts.function(*args, **kwargs)
            except Exception:  # as a check may do, of a number from a stand-in
                return self._example(facts)
        forms, call, found = [sketch.edge.form for sketch in operands], None, None
        if facts.function is not None:
            call = Call.of(facts.function, with_items(arguments, Sketch, forms), facts.may_draw)
            found = probe(call, self._incoming)
        if found is None:
            call, found = None, guess(forms, self._example(facts))
        if not found.sizes and not found.written and not items_in(found.result, Placed):
            return found.result
        return self.add(Event(facts, self.position, node, call, found, nodes), operands)

    def _example(self, facts: Facts) -> object:
        """Dynamo's, at the present sizes."""

        def concrete(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return _compat.with_sizes(value, self._sizes)
            shape = tuple(map(concrete, value.shape))
            stride = torch.empty(shape, device="meta").stride()
            stride = (
                tuple(map(concrete, value.stride())) if value.layout == torch.strided else stride
            )
            return Form(
                shape, stride, value.dtype, value.device, value.requires_grad, value.is_leaf
            )

        return map_aggregate(facts.example, concrete)  # type: ignore[type-var]

    def add(self, event: Event, operands: Sequence[Sketch]) -> object:
        """Returns its result."""
        now, found = len(self.events), event.probe
        self.events.append(event)
        memories = [sketch.memory for sketch in operands]
        memories += [Memory(Content(size, now, now)) for size in found.sizes]
        event.edges = [sketch.edge for sketch in operands]
        event.contents = [memory.content for memory in memories]
        results = []
        for placed in items_in(found.result, Placed):
            if not placed.is_operand:
                results.append(Sketch(memories[placed.memory], Edge(placed.form)))
                event.outputs.append(results[-1].edge)
                continue
            results.append(operands[placed.memory])
            if (
                replace(results[-1].edge.form, is_leaf=placed.form.is_leaf) != placed.form
            ):  # as by requires_grad_
                results[-1].edge = Edge(placed.form, is_outside=True)
        for number, form in found.written.items():
            _overwrite(event, number, operands[number], form, now)
        return with_items(found.result, Placed, results) if results else found.result


def _overwrite(event: Event, number: int, sketch: Sketch, form: Form, now: int) -> None:
    memory, old = sketch.memory, sketch.memory.content
    old.last_use = now - 1
    size = form.extent if form.extent > sketch.edge.form.extent else old.size  # `out=` may resize
    memory.content = event.overwritten[number] = replace(old, size=size, born=now, last_use=now)
    sketch.edge = Edge(form)
    event.outputs.append(sketch.edge)
    for alias in memory.tensors if form.requires_grad else ():
        if alias is not sketch:
            after = Edge(replace(alias.edge.form, requires_grad=True, is_leaf=False))
            event.aliases.append((alias.edge, after))
            alias.edge = after
