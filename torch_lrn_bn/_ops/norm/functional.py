"""The derivatives of a norm's functional op, whose results are y, a mean and a variance."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..function import Gradients
from . import backward
from .kind import SAVED, NormCall
from .tail import backward_keeps
from .terms import Terms, attach_statistics


def save(ctx: Any, call: NormCall, results: Sequence[Tensor], of_statistics: bool = False) -> None:
    x, scale, offset, _, tail = call
    inputs = (x, scale, offset, tail.side_input, tail.slopes)
    wanted = (*(tensor is not None and tensor.requires_grad for tensor in inputs), of_statistics)
    backward.save(ctx, call, (*results, None, None, None), wanted)


def gradients(ctx: Any, dy: Tensor | None, arguments: Sequence[str]) -> Gradients:
    if dy is None:
        return (None,) * len(arguments)
    *of_inputs, of_statistics = backward.gradients(ctx, dy)
    named = dict(zip(SAVED, (*of_inputs, *(of_statistics or ())), strict=False))
    return tuple(named.get(name) for name in arguments)


def tangent(call: NormCall, results: Sequence[Tensor], dots: Mapping[str, Any]) -> Tensor:
    """Of y, given those of the arguments by name."""
    x, scale, offset, norm, tail = call
    y, mean, variance = results
    if norm.of_input:
        mean, variance = attach_statistics(norm, x, mean, variance)
    _, _, reads_y = backward_keeps(tail, needs_x=True)
    saved = (x, scale, offset, *tail[:2], mean, variance, y if reads_y else None, None)
    terms = Terms(norm, saved, tail.activation, tail.negative_slope)
    return terms.output_tangent(tuple(dots.get(name) for name in SAVED))
