"""What is known of each call in a graph, whatever the sizes of its tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, fx

from ... import _compat
from ..._graph.backend_report import origin_of
from ..._graph.calls import DROPOUTS, function_of, is_torchs, name_of_call, names, step_of
from ..._memory.calls import items_in
from ..._ops.norm.call import from_plain_tuples, run_in_graph
from ..._ops.norm.steps import IDENTITY
from ..accesses import Accesses
from ..effects import EFFECT, Effect, effect_of
from ..recognise import recognise
from ..values import value_of

PRODUCTS = names(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    linear matmul mm bmm addmm baddbmm
    """
)
# Attention may have a dropout, and its kernel depends on settings that backward does not share.
_UNREPEATABLE = DROPOUTS | names(
    """
    rand randn rand_like randn_like bernoulli uniform normal empty empty_like new_empty
    rand_mask rand_channels scaled_dot_product_attention
    """
)


class Operand(NamedTuple):
    is_private: bool  # only calls with known effects have its memory
    is_overwritten: bool  # if so: by this call or a later one
    is_followed: bool  # no call with unknown effects gets its memory in this graph


@dataclass(frozen=True)
class Facts:
    name: str
    layer: str
    example: object
    function: Callable[..., object] | None  # None unless it is harmless to try on stand-ins
    may_draw: bool = True
    is_known: bool = False  # its effects are
    is_pure: bool = False  # calling it again gives the same bits, and does nothing else
    is_norm: bool = False  # it offers a way to compute its output again
    is_private: bool = False  # its result's memory
    is_followed: bool = False  # likewise
    operands: dict[fx.Node, Operand] = field(default_factory=dict)


def _without_peers(x: Tensor, scale: Tensor, offset: Tensor, norm: tuple, tail: tuple) -> Tensor:
    """It takes the same memory, and no other rank has to join in."""
    return run_in_graph(x, scale, offset, ("batch norm", *norm[1:-1], None), tail)


def _synchronises(node: fx.Node) -> bool:
    return node.target is run_in_graph and from_plain_tuples(*node.args).norm.peers is not None


def _bodies(node: fx.Node, module: fx.GraphModule) -> list[fx.GraphModule]:
    read = (source for source in node.all_input_nodes if source.op == "get_attr")
    attributes = (getattr(module, str(source.target), None) for source in read)
    return [value for value in attributes if isinstance(value, fx.GraphModule)]


def _is_harmless(node: fx.Node, module: fx.GraphModule) -> bool:
    """Whether it touches nothing but its arguments, its thread's modes and the generators."""
    if not node.op.startswith("call_") or _compat.switches_a_mode(node):
        return True
    if bodies := _bodies(node, module):
        is_plain = name_of_call(node) in ("eager_checkpoint", "autograd_function_apply")
        return is_plain and all(_is_harmless(n, body) for body in bodies for n in body.graph.nodes)
    if node.target is run_in_graph:
        return not _synchronises(node)
    is_op = getattr(node.target, "namespace", None) in ("aten", "torch_lrn_bn")
    return EFFECT in node.meta or is_op or is_torchs(node)


def _function(node: fx.Node, module: fx.GraphModule) -> Callable[..., object] | None:
    if _synchronises(node):
        return _without_peers
    if (function := function_of(node)) is None or not _is_harmless(node, module):
        return None
    return functools.partial(function) if _bodies(node, module) else function  # one of its own


def _is_repeatable(node: fx.Node) -> bool:
    is_listed = name_of_call(node).removesuffix("_") not in _UNREPEATABLE
    return is_listed or step_of(node) is IDENTITY


def _plain_facts(node: fx.Node, module: fx.GraphModule) -> Facts:
    is_norm = node.target is run_in_graph
    name = from_plain_tuples(*node.args).norm.name if is_norm else name_of_call(node).strip("_")
    is_pure = not is_norm and effect_of(node) is not Effect.UNKNOWN and _is_repeatable(node)
    return Facts(
        name,
        origin_of(node)[0] if node.meta.get("nn_module_stack") else "",
        value_of(node),
        _function(node, module),
        may_draw=not (is_pure or is_norm),
        is_pure=is_pure,
        is_norm=is_norm,
    )


def facts_of(module: fx.GraphModule) -> dict[fx.Node, Facts]:
    norms = recognise(module.graph)
    accesses, facts = Accesses(module.graph, norms), {}
    for node, effect in accesses.effects.items():
        operands = {
            operand: Operand(
                accesses.is_private(operand),
                not accesses.stays_unchanged(operand, node.prev),
                accesses.is_followed(operand),
            )
            for operand in items_in((node.args, node.kwargs), fx.Node)
        }
        plain = _plain_facts(node, module)
        facts[node] = replace(
            plain,
            is_known=effect is not Effect.UNKNOWN,
            is_private=accesses.is_private(node),
            is_followed=accesses.is_followed(node),
            operands=operands,
        )
    return facts


def facts_of_stock(module: fx.GraphModule) -> dict[fx.Node, Facts]:
    """Enough to count its memory, but not to plan."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return {
        node: replace(_plain_facts(node, module), is_pure=False, is_norm=False) for node in calls
    }
