"""Which values of a graph may be written to where autograd does not see it.

That takes `.data`, NumPy, DLPack, a collective or code beyond the graph. Such a write changes what
stock's backward reads, so a fused norm must read the same tensors there.
"""

from torch import fx

from .._graph.calls import REVEALING, name_of_call
from .._graph.chains import is_torchs
from .effects import Effect, effect_of
from .recognise import state_of


def _sources(node: fx.Node) -> list[fx.Node]:
    """The values whose memory it may return."""
    if not node.op.startswith("call_") or state_of(node) is not None:
        return []
    effect = effect_of(node)
    if effect is Effect.UNKNOWN:
        return node.all_input_nodes
    return [] if effect is Effect.FRESH else node.all_input_nodes[:1]


def _reveals(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else name_of_call(node)
    return not is_torchs(node) or name in REVEALING


def exposed_values(graph: fx.Graph, with_outputs: bool) -> set[fx.Node]:
    sources = {node: _sources(node) for node in graph.nodes}
    exposed = set(graph.output_node().all_input_nodes if with_outputs else ())
    for node in reversed(sources):
        if sources[node] and (node in exposed or _reveals(node)):
            exposed.update(sources[node])
    for node in sources:
        if not exposed.isdisjoint(sources[node]):
            exposed.add(node)
    return exposed
