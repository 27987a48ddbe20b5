"""Saves what a norm's backward needs, and hands that back to the norm."""

from typing import Any

from torch import Tensor

from ... import _memory
from .kind import Norm, Wanted
from .tail import Tail, backward_keeps


def save(
    ctx: Any, norm: Norm, tail: Tail, values: tuple[Any, ...], wanted: Wanted, y: Tensor
) -> None:
    """`values` are x, scale, offset, mean and variance."""
    x, scale, offset, mean, variance = values
    side_input, slopes, activation, negative_slope, _ = tail
    _, of_scale, of_offset, _, _, of_statistics = wanted
    keeps_x, keeps_side, keeps_y = backward_keeps(
        tail, norm.of_input or of_scale or of_offset or of_statistics
    )
    x, side_input = x if keeps_x else None, side_input if keeps_side else None
    saved = (x, scale, offset, side_input, slopes, mean, variance, y if keeps_y else None)
    if norm.groups is not None and not activation and offset is not None and offset.dim() == 1:
        saved = (x, scale, None, *saved[3:])  # as torch's own does not keep it
    # A checkpoint knows saved tensors only by their order and shapes. With another order, it
    # notices a layer that is fused in one of its two runs and not in the other.
    ctx.save_for_backward(*(saved[::-1] if activation else saved))
    ctx.norm = (norm, activation, negative_slope, wanted)
    if _memory.open_blocks and _memory.is_saving():
        if keeps_x:
            _offer_recipe(ctx, norm, tail, values, y, keeps_side)
        else:
            _memory.note("its norms are frozen, and keep no input to compute their outputs from")


def _offer_recipe(
    ctx: Any, norm: Norm, tail: Tail, values: tuple[Any, ...], y: Tensor, saves_side_input: bool
) -> None:
    (x, scale, offset, mean, variance), slopes = values, tail.slopes
    scale, offset, slopes = (
        v if v is None else v.detach().clone() for v in (scale, offset, slopes)
    )
    if not norm.of_input:  # they may be the running ones
        mean, variance = mean.detach().clone(), variance.detach().clone()
    _, _, activation, negative_slope, _ = tail

    def compute(x: Tensor, side_input: Tensor | None = None) -> Tensor:
        again = Tail(side_input, slopes, activation, negative_slope)
        return norm.output(x, scale, offset, again, mean, variance)

    _memory.offer_recipe(ctx, y, compute, x, tail.side_input, saves_side_input)


def gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    """In the order of `Wanted`; None where not wanted."""
    norm, activation, negative_slope, wanted = ctx.norm
    saved = ctx.saved_tensors[::-1] if activation else ctx.saved_tensors
    dx, dscale, doffset, dside, dslopes, dstatistics = norm.gradients(
        dy, saved, activation, negative_slope, wanted
    )
    _, of_scale, of_offset, of_side, of_slopes, _ = wanted
    return (
        dx,
        dscale if of_scale else None,
        doffset if of_offset else None,
        dside if of_side else None,
        dslopes if of_slopes else None,
        dstatistics,
    )
