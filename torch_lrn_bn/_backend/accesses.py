"""Which memory each node of a graph reads and writes, and so what a call may be moved past.

Memory is named by the input or the node that it first came from. All that an unknown call has seen
or returned is one memory, `None`. Dynamo's examples are not asked what aliases what: a real op may
return its input where its fake does not.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from torch import fx

from .effects import Effect, effect_of, keeps_modes
from .found import Found, FoundNorm
from .overlap import Apart
from .values import is_strided, value_of

_Memory = fx.Node | None


class Accesses:
    """Describes the graph as Dynamo gave it. Each list holds positions in it, in order."""

    def __init__(self, graph: fx.Graph, norms: Mapping[fx.Node, Found]) -> None:
        self._nodes = list(graph.nodes)
        self._inputs = graph.find_nodes(op="placeholder")
        self._position = {node: index for index, node in enumerate(self._nodes)}
        calls = [node for node in self._nodes if node.op.startswith("call_")]
        states = {
            n: f.moved_state for n, f in norms.items() if isinstance(f, FoundNorm) and not f.parts
        }
        effects = {node: Effect.FRESH if node in states else effect_of(node) for node in calls}
        self.effects = effects
        self._memory = _find_memories(self._inputs, effects)
        self._returned = self._memories(graph.output_node().all_input_nodes)
        self._enters_inference_mode = any("inference_mode" in node.name for node in calls)

        self._uses: dict[_Memory, list[int]] = defaultdict(list)
        self._writes: dict[_Memory, list[int]] = defaultdict(list)
        self._unknown: list[int] = []
        self._mode_changes: list[int] = []
        self._uses_of_inputs: list[int] = []
        for node, effect in effects.items():
            position, used = self._position[node], self._memories(node.all_input_nodes)
            targets = node.args[:1] if effect is Effect.IN_PLACE else states.get(node, ())
            written = self._memories(targets)
            for memory in used:
                self._uses[memory].append(position)
            for memory in written:
                self._writes[memory].append(position)
            if effect is Effect.UNKNOWN or None in written:
                self._unknown.append(position)
            if effect is Effect.UNKNOWN and not keeps_modes(node):
                self._mode_changes.append(position)
            if any(memory is None or memory.op == "placeholder" for memory in used):
                self._uses_of_inputs.append(position)
        self._crossings = [0] * len(self._nodes)  # how many more moves cross a node than the last

    def _memories(self, values: Iterable[object]) -> set[_Memory]:
        return {self._memory.get(value) for value in values if isinstance(value, fx.Node)}

    def _any_between(self, positions: list[int], first: fx.Node, last: fx.Node) -> bool:
        begin, end = self._position[first], self._position[last]
        return bisect_right(positions, begin) < bisect_left(positions, end)

    def note_replacement(self, old: fx.Node, new: fx.Node) -> None:
        self._memory[new] = self._memory.get(old)

    def modes_may_change(self, first: fx.Node, last: fx.Node) -> bool:
        return self._any_between(self._mode_changes, first, last)

    def obstacle_to_moving(
        self, first: fx.Node, last: fx.Node, reads: Iterable[object], writes: Iterable[object]
    ) -> str | None:
        """Why a call that reads and writes these values cannot go from `first` down to `last`."""
        if self._any_between(self._unknown, first, last):
            return "a call that is not known to be harmless comes before the add"
        written = self._memories(writes)
        conflicts = [self._writes[memory] for memory in self._memories(reads)]
        conflicts += [self._uses_of_inputs if m is None else self._uses[m] for m in written]
        if any(self._any_between(positions, first, last) for positions in conflicts):
            return "what it uses is touched before the add"
        return None

    def note_move(self, first: fx.Node, last: fx.Node) -> None:
        if self._any_between(self._uses_of_inputs, first, last):
            self._crossings[self._position[first]] += 1
            self._crossings[self._position[last]] -= 1

    def assumed_apart(self) -> Apart:
        """What the moves have taken for granted of the inputs. No guard of Dynamo's covers it."""
        is_crossed = list(accumulate(self._crossings))
        written, read = [], []
        for index, node in enumerate(self._inputs):
            memory = self._memory[node]
            if not is_strided(node):
                continue
            if memory is not None and any(is_crossed[at] for at in self._writes[memory]):
                written.append(index)
            elif memory is None or any(is_crossed[at] for at in self._uses[memory]):
                read.append(index)
        return Apart(written, read)

    def is_only_read(self, value: object) -> bool:
        """Within the graph."""
        return all(m is not None and not self._writes[m] for m in self._memories([value]))

    def is_private(self, value: fx.Node) -> bool:
        """Whether nothing has its memory but calls of this graph, whose effects are known."""
        memory = None if self._enters_inference_mode else self._memory.get(value)
        return memory is not None and memory.op != "placeholder" and memory not in self._returned

    def is_followed(self, value: fx.Node) -> bool:
        """Whether every call of this graph that gets its memory has known effects."""
        return not self._enters_inference_mode and self._memory.get(value) is not None

    def stays_unchanged(self, value: fx.Node, after: fx.Node) -> bool:
        """Whether backward can keep it, and nothing can overwrite it after that node."""
        last_write = self._writes[self._memory.get(value)][-1:]
        return self.is_private(value) and all(at <= self._position[after] for at in last_write)


def _find_memories(inputs: list[fx.Node], effects: dict[fx.Node, Effect]) -> dict[fx.Node, _Memory]:
    storages = {node: value_of(node).untyped_storage() for node in inputs if is_strided(node)}
    sharers = Counter(storages.values())
    roots: dict[fx.Node, _Memory] = {node: node for node in inputs}
    unknown: set[_Memory] = {node for node in storages if sharers[storages[node]] > 1}
    unknown |= {node for node in inputs if isinstance(value_of(node), list | tuple)}
    for node, effect in effects.items():
        if effect is Effect.UNKNOWN:
            unknown.update(roots.get(operand) for operand in node.all_input_nodes)
            roots[node] = None
        else:
            roots[node] = node if effect is Effect.FRESH else roots.get(node.all_input_nodes[0])
    return {node: None if root in unknown else root for node, root in roots.items()}
