"""Runs the checkpoints in Dynamo's graph as the model would have.

Dynamo's own node counts on a compiler to replay random numbers, and so does not. It has also made
an argument of every tensor that the body reaches, and a checkpoint refuses to find an argument
changed, as a layer's counter is. So state that the body may write to goes around the checkpoint.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .. import _compat
from .overlap import Graph

_IS_STATE = "torch_lrn_bn.is_state"


def checkpoints_in(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    """Each with its body."""
    for node in module.graph.nodes:
        if _compat.is_checkpoint(node):
            body = getattr(module, str(node.all_input_nodes[0].target))
            for inner, outer in zip(_inputs(body), node.args[1:], strict=True):
                inner.meta[_IS_STATE] = _is_state(outer)
            yield node, body


def _inputs(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def _is_state(value: object) -> bool:
    if not isinstance(value, fx.Node):
        return False
    return value.meta.get(_IS_STATE, value.op == "get_attr" or _compat.is_held_outside(value))


def eager_checkpoint(body: fx.GraphModule, run: Graph, only_read: Sequence[bool]) -> Graph:
    context = _compat.checkpoint_context(body)
    options: dict[str, Any] = {} if context is None else {"context_fn": context}
    options["use_reentrant"] = False
    goes_around = [
        _is_state(node) and not is_only_read
        for node, is_only_read in zip(_inputs(body), only_read, strict=True)
    ]

    def eager_checkpoint(_: fx.GraphModule, *args: object, **kwargs: Any) -> object:
        state = {
            index: arg
            for index, arg in enumerate(args)
            if goes_around[index] and isinstance(arg, Tensor) and not arg.requires_grad
        }

        def run_with_state(*rest: object) -> object:
            return run(*(state.get(index, arg) for index, arg in enumerate(rest)))

        rest = (None if index in state else arg for index, arg in enumerate(args))
        return checkpoint(run_with_state, *rest, **options | kwargs)

    return eager_checkpoint
