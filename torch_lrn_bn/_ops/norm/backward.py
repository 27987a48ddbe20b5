"""Saves what a norm's backward needs, and hands that back to the norm."""

import torch
from torch import Tensor

from ..._compat import is_transformed
from ..._memory.block import is_saving, open_blocks
from ..._memory.offers import offer_recipe
from ..function import Context, Gradients
from .kind import NormCall, Results, Saved, Wanted
from .tail import Tail, backward_keeps


def save(ctx: Context, call: NormCall, results: Results, wanted: Wanted) -> None:
    x, scale, offset, norm, tail = call
    y, mean, variance, forward_scale, forward_offset, count = results
    side_input, slopes, activation, negative_slope, _ = tail
    _, of_scale, of_offset, _, _, of_statistics = wanted
    keeps_x, keeps_side, keeps_y = backward_keeps(
        tail, norm.of_input or of_scale or of_offset or of_statistics
    )
    recomputes = activation and not keeps_y
    if not recomputes or is_transformed():
        forward_scale = forward_offset = None
    elif forward_scale is None and forward_offset is None:
        # An optimizer may step before backward, which has to find the activation's input again.
        forward_scale, forward_offset = _copy(scale), _copy(offset)
    # torch's norms do not keep the offset, so a parameter may change without an error.
    parameter = None
    if offset is not None and not (recomputes and forward_offset is None):
        if offset.is_leaf:
            parameter, offset = offset if of_offset else None, None
        elif not recomputes and offset.dim() == 1:
            offset = None
    saved: Saved = (x if keeps_x else None, scale, offset, side_input if keeps_side else None)
    saved += (slopes, mean, variance, y if keeps_y else None, forward_scale, count, forward_offset)
    # A checkpoint knows saved tensors only by their order and shapes. With another order, it
    # notices a layer that is fused in one of its two runs and not in the other.
    ctx.save_for_backward(*(saved[::-1] if activation else saved))
    # A spent graph may live long, so no tensor of this call stays on it.
    norm = norm if norm.taken is None else norm._replace(taken=None)
    ctx.rest = (norm, parameter, activation, negative_slope, wanted)
    if open_blocks and is_saving():
        _offer_recipe(ctx, call, results, forward_scale, forward_offset, (keeps_x, keeps_side))


def _copy(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.clone()


def _offer_recipe(
    ctx: Context,
    call: NormCall,
    results: Results,
    scale: Tensor | None,
    offset: Tensor | None,
    saves: tuple[bool, bool],
) -> None:
    norm, (side_input, slopes, activation, negative_slope, _) = ctx.rest[0], call.tail
    y, mean, variance, *_ = results
    if scale is None and offset is None:
        scale, offset = _copy(call.scale), _copy(call.offset)
    slopes = _copy(slopes)
    if not norm.of_input:  # they may be the running ones
        mean, variance = mean.clone(), variance.clone()

    def compute(x: Tensor, side_input: Tensor | None = None) -> Tensor:
        again = Tail(side_input, slopes, activation, negative_slope)
        return norm.output(NormCall(x, scale, offset, norm, again), mean, variance)

    offer_recipe(ctx, y, compute, call.x, side_input, saves)


def gradients(ctx: Context, dy: Tensor) -> Gradients:
    """In the order of `SAVED`; None where not wanted."""
    norm, parameter, activation, negative_slope, wanted = ctx.rest
    saved = list(ctx.saved_tensors[::-1] if activation else ctx.saved_tensors)
    forward_offset = saved.pop()
    offset = saved[2] if parameter is None else parameter
    if forward_offset is None:
        saved[2] = offset
    elif offset is not None and torch.is_grad_enabled():
        saved[2] = forward_offset + (offset - offset.detach())
    else:
        saved[2] = forward_offset
    results = norm.gradients(dy, saved, activation, negative_slope, wanted)
    _, of_scale, of_offset, of_side, of_slopes, of_statistics = wanted
    gradients = (
        results[0],
        results[1] if of_scale else None,
        results[2] if of_offset else None,
        results[3] if of_side else None,
        results[4] if of_slopes else None,
    )
    return gradients + (results[5:] if of_statistics else (None,))
