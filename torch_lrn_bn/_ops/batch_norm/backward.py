"""What batch norm keeps for backward, and how that reaches the grad kernel."""

from typing import Any

import torch
from torch import Tensor

from ... import _memory
from ..._activations import NO_ACTIVATION
from ..._arguments import statistics_dtype
from ..._compat import is_transformed
from ..dispatch import call_below_autograd, call_native, ops
from .arguments import Settings
from .terms import Terms, attach_statistics

_grad = ops.fused_batch_norm_grad.default
_grad_with_choices = ops._fused_batch_norm_grad.default
_output = ops._fused_batch_norm_output.default


# Plain tuples, as making a named one takes as long as a small kernel.
Saved = tuple[Any, ...]  # x, scale, offset, mean, variance, side_input, y
Wanted = tuple[bool, ...]  # the gradients of x, scale, offset, side_input, mean, variance


def save(
    ctx: Any, call: Saved, settings: Settings, is_training: bool, wanted: Wanted, masks_by_y: bool
) -> None:
    """Keeps the least of `call` that backward needs. A frozen layer may not need x."""
    x, scale, offset, mean, variance, side_input, y = call
    _, of_scale, of_offset, _, of_mean, of_variance = wanted
    _, _, activation, _ = settings
    is_activated = activation != NO_ACTIVATION
    recomputes_z = is_activated and not masks_by_y
    needs_x = is_training or recomputes_z or of_scale or of_offset or of_mean or of_variance
    x = x if needs_x else None
    side_input = side_input if recomputes_z else None
    y = y if masks_by_y else None
    # A checkpoint knows saved tensors only by their order and shapes. With another order, it
    # notices a layer that is fused in one of its two runs and not in the other.
    if is_activated:
        ctx.save_for_backward(y, side_input, variance, mean, offset, scale, x)
    else:
        ctx.save_for_backward(x, scale, offset, mean, variance, side_input, y)
    ctx.batch_norm = (settings, is_training, wanted)
    if needs_x and _memory.open_blocks and _memory.is_saving():
        _offer_recipe(ctx, call, settings, recomputes_z)


def _offer_recipe(ctx: Any, call: Saved, settings: Settings, saves_side_input: bool) -> None:
    x, *vectors, side_input, y = call
    scale, offset, mean, variance = (v if v is None else v.detach().clone() for v in vectors)

    def compute(x: Tensor, side_input: Tensor | None = None) -> Tensor:
        return call_native(_output, x, scale, offset, side_input, *settings, mean, variance)

    _memory.offer_recipe(ctx, y, compute, x, side_input, saves_side_input)


def saved_by(ctx: Any, activation: int) -> Saved:
    return ctx.saved_tensors if activation == NO_ACTIVATION else ctx.saved_tensors[::-1]


def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """In the order of `Wanted`; None where not wanted."""
    settings, is_training, (_, of_scale, of_offset, of_side, of_mean, of_variance) = ctx.batch_norm
    epsilon, dim, activation, slope = settings
    saved = ctx.saved_tensors  # as in `saved_by`
    x, scale, offset, mean, variance, side_input, y = saved[::-1] if activation else saved
    if x is None:
        x = (dy if y is None else y).detach()  # gives its shape and layout, and is not read
    dmean = dvariance = None
    if of_mean or of_variance or torch.is_grad_enabled() or is_transformed():
        saved = (x, scale, offset, mean, variance, side_input, y)
        dx, dscale, doffset, dz, dmean, dvariance = _differentiable_gradients(
            dy, saved, Settings(*settings), is_training, of_mean or of_variance
        )
    else:
        args = (dy, x, scale, mean, variance, epsilon, dim, is_training, offset, activation)
        takes_sums = is_training or of_scale or of_offset
        has_third_tensor = y is not None or side_input is not None
        if takes_sums and not has_third_tensor:
            dx, dscale, doffset = call_below_autograd(_grad, *args, slope)
        else:
            dx, dscale, doffset, dz = call_below_autograd(
                _grad_with_choices, *args, y, takes_sums, slope, side_input, of_side
            )
        dz = dz if has_third_tensor else dy
    return (
        dx,
        dscale if of_scale else None,
        doffset if of_offset else None,
        dz if of_side else None,
        dmean,
        dvariance,
    )


def _differentiable_gradients(
    dy: Tensor, saved: Saved, settings: Settings, is_training: bool, of_statistics: bool
) -> tuple[Any, ...]:
    """A backward pass that can be differentiated, and that reaches given statistics too."""
    x, scale, offset, mean, variance, side_input, y = saved
    epsilon, dim, activation, slope = settings
    if is_training:
        mean, variance = attach_statistics(x, mean, variance, dim)
    if y is not None or side_input is not None:
        terms = Terms(x, scale, mean, variance, settings)
        terms.find_z(offset, side_input, y)
        dy, activation = terms.store(terms.through_activation(terms.load(dy))), NO_ACTIVATION
    # The statistics' gradients are made of the parameters', which must not be rounded yet.
    dtype = statistics_dtype(x)
    scale, offset = (vector if vector is None else vector.to(dtype) for vector in (scale, offset))
    dx, dscale, doffset = _grad(
        dy, x, scale, mean, variance, epsilon, dim, is_training, offset, activation, slope
    )
    dmean = dvariance = None
    if of_statistics:
        inverse_std = (variance.to(dtype) + epsilon).rsqrt()
        gain = inverse_std if scale is None else scale * inverse_std
        dmean, dvariance = -gain * doffset, -0.5 * gain * inverse_std * dscale
    return dx, dscale, doffset, dy, dmean, dvariance
