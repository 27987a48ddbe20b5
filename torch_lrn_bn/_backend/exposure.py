"""Which values of a graph may be written to where autograd does not see it.

That takes `.data`, NumPy, DLPack, a collective or code beyond the graph. Such a write changes what
stock's backward reads, so a fused norm must read the same tensors there.
"""

from collections.abc import Mapping

from torch import fx

from .._graph.calls import REVEALING, is_torchs, name_of_call
from .effects import Effect


def _sources(node: fx.Node, effect: Effect) -> list[fx.Node]:
    """The values whose memory it may return."""
    if effect is Effect.UNKNOWN:
        return node.all_input_nodes
    return [] if effect is Effect.FRESH else node.all_input_nodes[:1]


def _reveals(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else name_of_call(node)
    return not is_torchs(node) or name in REVEALING


def exposed_values(
    graph: fx.Graph, effects: Mapping[fx.Node, Effect], with_outputs: bool
) -> set[fx.Node]:
    sources = {node: _sources(node, effect) for node, effect in effects.items()}
    exposed = set(graph.output_node().all_input_nodes if with_outputs else ())
    for node in reversed(sources):
        if sources[node] and (node in exposed or _reveals(node)):
            exposed.update(sources[node])
    for node in sources:
        if not exposed.isdisjoint(sources[node]):
            exposed.add(node)
    return exposed
