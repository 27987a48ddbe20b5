"""Splits calls so that more of a graph can be computed again. The bits stay the same."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._graph.calls import is_torchs, name_of_call, step_of
from ..._ops.arguments import NARROW
from ..._ops.norm.call import run_in_graph
from ..._ops.norm.steps import IDENTITY
from ..effects import EFFECT, Effect, effect_of
from ..recognise import named_arguments
from ..values import tensor_of, value_of

_RANKS: dict[object, int] = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}


def _known_calls(graph: fx.Graph) -> list[fx.Node]:
    known = (node for node in graph.nodes if is_torchs(node) and tensor_of(node) is not None)
    return [node for node in known if effect_of(node) is not Effect.UNKNOWN]


def split_dropouts(graph: fx.Graph) -> None:
    for node in _known_calls(graph):
        if node.target is F.dropout or node.target in _RANKS:
            _split_dropout(node)


def split_casts(graph: fx.Graph) -> None:
    may_be_wider = False  # see `with_real_dtypes`
    for node in _known_calls(graph):
        may_be_wider |= name_of_call(node) == "interpolate" and value_of(node).dtype in NARROW
        if name_of_call(node).startswith(("conv", "linear")) and node.args:
            _split_cast(node, may_be_wider)


def _add(beside: fx.Node, function: Callable[..., Tensor], *args: Any) -> fx.Node:
    with beside.graph.inserting_before(beside):
        new = beside.graph.call_function(function, args)
    new.meta = beside.meta | {EFFECT: Effect.FRESH}
    return new


def _split_dropout(node: fx.Node) -> None:
    """Into the draw, which is kept at a byte a value or less, and pure arithmetic."""
    a = named_arguments(node)
    x, p, example = a["input"], a["p"], value_of(node)
    if step_of(node) is not None or a["training"] is not True or type(p) is not float or p >= 1:
        return
    if node.target is F.dropout and example.is_cpu:  # CUDA's own keeps a byte
        noise = _add(node, _noise, _add(node, rand_mask, x, p), p, example.dtype)
    elif _RANKS.get(node.target) == example.dim():
        noise = _add(node, rand_channels, x, p)
    else:
        return
    node.op, node.target = "call_method", "mul_" if a["inplace"] else "mul"
    node.args, node.kwargs = (x, noise), {}


def rand_mask(x: Tensor, p: float) -> Tensor:
    return F.dropout(torch.ones_like(x), p, inplace=True).bool()


def rand_channels(x: Tensor, p: float) -> Tensor:
    return torch.feature_dropout(x.new_ones(x.shape[:2] + (1,) * (x.dim() - 2)), p, True)


def _noise(mask: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    return mask.to(dtype).div_(1 - p)


def _split_cast(node: fx.Node, may_be_wider: bool) -> None:
    """Under autocast, what a convolution keeps is a cast of its input."""
    source: Any = node.args[0]
    x, dtype = tensor_of(source), value_of(node).dtype
    if x is None or (x.is_leaf and x.requires_grad):  # that cast is cached
        return
    if source.target is F.interpolate and x.dtype == dtype and _only_repeats_for(source, node):
        source.meta[EFFECT], source.target = effect_of(source), interpolate
    if x.dtype != dtype and not _comes_from_a_norm(source):
        node.update_arg(0, _add(node, _cast, source, dtype))
    elif x.dtype != dtype or (may_be_wider and dtype in NARROW):
        node.update_arg(0, cast := _add(node, _cast_if_wider, source, dtype))
        cast.meta[EFFECT] = Effect.VIEW


def _only_repeats_for(upsampling: fx.Node, user: fx.Node) -> bool:
    is_narrow = value_of(upsampling).dtype in NARROW and effect_of(upsampling) is not Effect.UNKNOWN
    return (
        is_narrow
        and named_arguments(upsampling)["mode"] == "nearest"
        and [*upsampling.users] == [user]
    )


def interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Repeating values in float32, only to cast them back, would take three times the bytes."""
    with torch.autocast(input.device.type, enabled=False):
        return F.interpolate(input, *args, **kwargs)


def _comes_from_a_norm(node: Any) -> bool:
    """A fused one may stay in 16 bits, whatever its example says."""
    while node.target is not run_in_graph and (step_of(node) is IDENTITY or EFFECT in node.meta):
        node = node.all_input_nodes[0]
    return node.target is run_in_graph


def _cast_if_wider(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)
