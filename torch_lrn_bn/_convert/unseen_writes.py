"""Finds a traced forward's writes to activations through `.data`, NumPy or a collective.

Such a write changes what stock's backward reads, and a fused norm keeps other tensors than stock's
layers do. Traces do not tell whose memory it reaches, so one is enough to leave a model unfused.
"""

from torch import fx

from .._graph.calls import (
    FRESH,
    REVEALING,
    is_torchs,
    name_of_call,
    reads_metadata,
    writes_in_place,
)
from .tracing import Trace

_WRITING_COLLECTIVES = ("all_reduce", "broadcast", "reduce", "recv", "irecv", "scatter")


def has_unseen_write(trace: Trace) -> bool:
    activations: set[fx.Node] = set()
    revealed: set[fx.Node] = set()
    for node in trace.graph.nodes:
        inputs = node.all_input_nodes
        is_from_outside = node.meta.get("is_argument") or node.op == "call_module"
        if is_from_outside or not activations.isdisjoint(inputs):
            activations.add(node)
        if node.op == "output" or not inputs or node not in activations or reads_metadata(node):
            continue
        name, subject = name_of_call(node), node.kwargs.get("out", inputs[0])
        is_collective = (
            getattr(node.target, "__module__", None) == "torch.distributed.distributed_c10d"
        )
        if is_collective and name in _WRITING_COLLECTIVES and subject in activations:
            return True
        if subject in revealed and writes_in_place(node):
            return True
        if node.op == "call_function" and not is_torchs(node) and not revealed.isdisjoint(inputs):
            return True
        reveals = (node.args[1] if node.target is getattr else name) in REVEALING
        if (reveals and subject in activations) or (subject in revealed and name not in FRESH):
            revealed.add(node)
    # What the rest of a forward that stops tracing does with them is not known.
    return (
        trace.failure is not None
        and not trace.refuses_input
        and any(not node.users for node in revealed)
    )
