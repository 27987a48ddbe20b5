"""Folds `group_norm(x) * factor + shift`, with a value for each sample's channel, into the norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._graph.calls import name_of_call
from .._ops.arguments import statistics_dtype
from .effects import Effect, effect_of
from .found import Derived, FoundNorm
from .values import are_equal, have_one_layout, tensor_of, value_of


def modulated(node: fx.Node, found: FoundNorm) -> tuple[fx.Node, FoundNorm] | None:
    """The last node, and the norm that ends there."""
    if node.target is not F.group_norm:
        return None
    if (both := _next_call(node, node, "addcmul")) and both[0].args[0] is not node:
        last, (shift, factor) = both
        parts: tuple[fx.Node, ...] = (node,)
    elif product := _next_call(node, node, "mul"):
        (last, (factor,)), shift, parts = product, None, (node,)
        if total := _next_call(last, node, "add"):
            parts, (last, (shift,)) = (node, last), total
    else:
        return None
    x, weight, bias, _, _ = found.call
    dtype = statistics_dtype(value_of(x))
    has_offset = bias is not None or shift is not None
    derived = (
        Derived(_scale, (dtype, weight, factor)),
        Derived(_offset, (dtype, bias, factor, shift)) if has_offset else None,
    )
    keeps_x = value_of(node).requires_grad  # or only the scale and the shift are trained
    call = found.call._replace(scale=None, offset=None)
    return last, found._replace(call=call, parts=parts, derived=derived, stock_keeps_x=keeps_x)


def _next_call(node: fx.Node, norm: fx.Node, name: str) -> tuple[fx.Node, list[Any]] | None:
    """The only user with its other operands, if it has that name and they are such vectors."""
    if len(node.users) != 1:
        return None
    (user,), expected = node.users, value_of(norm)
    if name_of_call(user) != name or user.kwargs or effect_of(user) is not Effect.FRESH:
        return None
    others, result = [arg for arg in user.args if arg is not node], tensor_of(user)
    if len(others) != len(user.args) - 1 or len(others) != 1 + (name == "addcmul"):
        return None
    if result is None or not all(_is_by_channel(tensor_of(v), expected) for v in others):
        return None
    is_alike = result.dtype == expected.dtype and have_one_layout(result, expected)
    return (user, others) if is_alike else None


def _is_by_channel(vector: Tensor | None, y: Tensor) -> bool:
    if vector is None or vector.dim() != y.dim() or vector.device != y.device:
        return False
    return vector.is_floating_point() and are_equal(
        vector.shape, [*y.shape[:2], *[1] * (y.dim() - 2)]
    )


def _rows(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return vector.flatten(1).to(dtype)


def _scale(dtype: torch.dtype, weight: Tensor | None, factor: Tensor) -> Tensor:
    return _rows(factor, dtype) * (1 if weight is None else weight)


def _offset(
    dtype: torch.dtype, bias: Tensor | None, factor: Tensor, shift: Tensor | None
) -> Tensor:
    scaled = 0 if bias is None else _rows(factor, dtype) * bias
    return scaled + (0 if shift is None else _rows(shift, dtype))  # type: ignore[return-value]
