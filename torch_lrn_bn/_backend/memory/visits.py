"""What is noted of each graph that a compiled call runs, and of the uncompiled code between."""

import threading
import weakref
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, UntypedStorage, fx, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from ... import _compat
from ..._memory.calls import Modes, items_in
from ..._memory.kept import is_ordinary, plain
from .facts import Facts
from .probes import Form

Output = tuple[int, int]  # a graph's position in the call, and a place among its outputs


class Program(NamedTuple):
    module: fx.GraphModule
    facts: Mapping[fx.Node, Facts]
    name: object  # for the report, which must not keep the graph alive


@dataclass(frozen=True)
class Seen:
    """A real tensor. It has names if an earlier graph or uncompiled code has made it."""

    form: Form
    is_parameter: bool
    tensor: Hashable | None = None
    memory: Hashable | None = None
    size: int = 0  # of a memory that is seen for the first time


class Gap(NamedTuple):
    """The uncompiled code before a graph, as far as autograd has recorded it."""

    operands: Sequence[Seen]
    saved: Sequence[Seen]
    results: Sequence[Seen]


class Visit(NamedTuple):
    program: Program
    stock: Program  # as Dynamo gave it
    modes: Modes
    inputs: Sequence[object]  # with a `Seen` for each tensor
    gap: Gap = Gap((), (), ())

    def outputs_taken(self) -> list[Output]:
        """Of earlier graphs."""
        seen = (x for x in (*self.inputs, *self.gap.operands) if isinstance(x, Seen))
        return [x.memory for x in seen if isinstance(x.memory, tuple)]


class Lifetimes(NamedTuple):
    in_use: Container[Output] = ()  # beyond the call
    ends: Mapping[Hashable, int] = {}  # by output: a graph before which the program let go of it
    keeps_weights: bool = True  # FSDP frees a graph's weights until its own backward pass
    kept: Mapping[Output, int] = {}  # as `Stop.kept`


class _LatestGraph(threading.local):
    end = 0  # as a sequence number of autograd's


_latest_graph = _LatestGraph()


class Observer:
    """Follows the tensors that go from one graph of a call to another.

    Nothing tells when a call begins, and uncompiled code may run before its first graph. So all
    that autograd has recorded since the arguments, and since any earlier graph, is the call's.
    """

    def __init__(self, arguments: Sequence[Tensor] = ()) -> None:
        made = (_compat.sequence_number(x.grad_fn) + 1 for x in arguments if x.grad_fn is not None)
        self._start = min(max([_latest_graph.end, *made]), _compat.next_sequence_number())
        self._tensors = WeakIdKeyDictionary()
        self._memories = weakref.WeakKeyDictionary[UntypedStorage, Hashable | None]()
        self._edges: dict[tuple[int, int], Seen] = {}  # by sequence number and output
        self._walked: set[int] = set()
        self._outputs: dict[Output, weakref.ref[Tensor]] = {}  # that may still be in use
        self.given_to_autograd: set[Output] = set()
        self._moved: set[Output] = set()
        self._ends: dict[Hashable, int] = {}
        self._weights: list[weakref.ref[UntypedStorage]] = []
        self._position = 0
        for x in filter(is_ordinary, arguments):  # they are no part of the call's memory
            self._memories[x.untyped_storage()] = None

    def note_outputs(self, position: int, outputs: object) -> None:
        self._position, _latest_graph.end = position + 1, _compat.next_sequence_number()
        for index, tensor in enumerate(items_in(outputs, Tensor)):
            if plain(tensor) is not None:
                self._outputs[position, index] = weakref.ref(tensor)
                self._name(tensor, (position, index))

    def _name(self, tensor: Tensor, name: Hashable) -> Seen:
        storage = tensor.untyped_storage()
        size = 0 if storage in self._memories else storage.nbytes()
        memory = self._memories.setdefault(storage, name)
        seen = self._tensors[tensor] = Seen(Form.of(tensor), False, name, memory)
        if tensor.grad_fn is not None:
            self._edges[_compat.sequence_number(tensor.grad_fn), tensor.output_nr] = seen
        return replace(seen, size=size)

    def output_in(self, storage: UntypedStorage) -> Output | None:
        """The one that it was made for."""
        name = self._memories.get(storage)
        return name if isinstance(name, tuple) else None

    def _has_moved(self, tensor: Tensor) -> bool:
        """Of a named one, as by an assignment to its `data`."""
        return self._memories.get(tensor.untyped_storage(), ...) != self._tensors[tensor].memory

    def note_arrival(self, inputs: Sequence[object]) -> Hashable:
        """At any graph. Returns which outputs it takes, and which have moved since the last one."""
        for output in self._outputs.keys() - self.outputs_in_use():
            self._ends[output] = self._position
            del self._outputs[output]
        tensors = ((output, reference()) for output, reference in self._outputs.items())
        moved = {output for output, y in tensors if y is not None and self._has_moved(y)}
        new, self._moved = moved - self._moved, moved | self._moved
        return self._outputs_among(inputs), frozenset(new)

    def _outputs_among(self, inputs: Sequence[object]) -> tuple[tuple[int, Output], ...]:
        """Each after its place."""
        names = {id(y): name for name, ref in self._outputs.items() if (y := ref()) is not None}
        return tuple(
            (at, names[id(x)]) for at, x in enumerate(inputs if names else ()) if id(x) in names
        )

    def note_no_hooks(self, inputs: Sequence[object]) -> None:
        """Of a graph whose ops save the very tensors that they are given."""
        self.given_to_autograd.update(output for _, output in self._outputs_among(inputs))

    def outputs_in_use(self) -> set[Output]:
        return {output for output, tensor in self._outputs.items() if tensor() is not None}

    def lifetimes(self, in_use: Container[Output], kept: Mapping[Output, int]) -> Lifetimes:
        storages = (storage for reference in self._weights if (storage := reference()) is not None)
        return Lifetimes(in_use, self._ends, all(storage.nbytes() for storage in storages), kept)

    def note_weights(self, inputs: Sequence[object]) -> None:
        weights = (x for x in inputs if type(x) is nn.Parameter and x.dim() > 1 and x.numel())
        self._weights += (weakref.ref(x.untyped_storage()) for x in weights)

    def _is_given(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        if tensor.grad_fn is not None:
            return _compat.sequence_number(tensor.grad_fn) < self._start
        return tensor.requires_grad or self._memories.get(tensor.untyped_storage(), ...) is None

    def see(self, inputs: Sequence[object], given: Container[int]) -> tuple[list[object], Gap]:
        """A graph's inputs, as it is about to run. The call has not made those at `given`."""
        seen, results, moved, roots = list(inputs), list[Seen](), list[Seen](), list[Node]()
        for index, x in enumerate(inputs):
            if not isinstance(x, Tensor):
                continue
            if (known := self._tensors.get(x)) is not None and known.form.nbytes < x.nbytes:
                self._memories.pop(x.untyped_storage(), None)  # it has been resized
                known = None
            if known is not None and self._has_moved(x):
                moved.append(known)
                results.append(self._name(x, object()))
                seen[index] = results[-1]
            elif known is not None:
                seen[index] = replace(known, form=Form.of(x))
            elif index in given or self._is_given(x):
                seen[index] = Seen(Form.of(x), isinstance(x, nn.Parameter))
            else:
                results.append(self._name(x, object()))
                seen[index] = results[-1]
                roots += [] if x.grad_fn is None else [x.grad_fn]
        operands, saved = self._behind(roots)
        return seen, Gap(operands + moved, saved, results)

    def _behind(self, nodes: list[Node]) -> tuple[list[Seen], list[Seen]]:
        """The operands of the uncompiled code that ends in those nodes, and what it has saved."""
        operands, saved = dict[object, Seen](), list[Seen]()
        edges = dict(self._edges)  # without what this code has saved, where the walk must go on
        while nodes:
            if (number := _compat.sequence_number(node := nodes.pop())) in self._walked:
                continue
            self._walked.add(number)
            for tensor in _compat.saved_by(node):
                if plain(tensor) is not None and not self._is_given(tensor):
                    saved.append(self._tensors.get(tensor) or self._name(tensor, object()))
            for source, output in node.next_functions:
                if (leaf := getattr(source, "variable", None)) is not None:
                    operands[source] = Seen(Form.of(leaf), True)
                elif source is not None and _compat.sequence_number(source) >= self._start:
                    key = (_compat.sequence_number(source), output)
                    if key in edges:
                        operands[key] = edges[key]
                    else:
                        nodes.append(source)
        return list(operands.values()), saved
