"""What batch norm keeps for backward, and how that reaches the grad kernel."""

from typing import Any, NamedTuple

from torch import Tensor

from ... import _memory
from ..._activations import NO_ACTIVATION
from ..._arguments import statistics_dtype
from ..dispatch import call_below_autograd, call_native, ops
from ..function import backward_is_differentiated
from .arguments import Settings
from .terms import Terms, attach_statistics

_grad = ops.fused_batch_norm_grad.default
_grad_with_choices = ops._fused_batch_norm_grad.default
_output = ops._fused_batch_norm_output.default


class Saved(NamedTuple):
    x: Any
    scale: Tensor | None
    offset: Tensor | None
    mean: Tensor
    variance: Tensor
    side_input: Tensor | None
    y: Tensor | None


class Wanted(NamedTuple):
    """Which gradients are asked for, besides that of x."""

    scale: bool
    offset: bool
    side_input: bool
    statistics: bool = False


def save(
    ctx: Any, call: Saved, settings: Settings, is_training: bool, wanted: Wanted, masks_by_y: bool
) -> None:
    """Keeps the least of `call` that backward needs. A frozen layer may not need x."""
    x, scale, offset, mean, variance, side_input, y = call
    recomputes_z = settings.activation != NO_ACTIVATION and not masks_by_y
    needs_x = is_training or recomputes_z or wanted.scale or wanted.offset or wanted.statistics
    kept = (
        x if needs_x else None,
        scale,
        offset,
        mean,
        variance,
        side_input if recomputes_z else None,
        y if masks_by_y else None,
    )
    # A checkpoint knows saved tensors only by their order and shapes. With another order, it
    # notices a layer that is fused in one of its two runs and not in the other.
    step = 1 if settings.activation == NO_ACTIVATION else -1
    ctx.save_for_backward(*kept[::step])
    ctx.batch_norm = (settings, is_training, wanted, step)
    if needs_x and _memory.is_saving():
        _offer_recipe(ctx, call, settings)


def _offer_recipe(ctx: Any, call: Saved, settings: Settings) -> None:
    scale, offset, mean, variance = (
        vector if vector is None else vector.detach().clone()
        for vector in (call.scale, call.offset, call.mean, call.variance)
    )

    def compute(x: Tensor, side_input: Tensor | None = None) -> Tensor:
        return call_native(_output, x, scale, offset, side_input, *settings, mean, variance)

    assert call.y is not None
    _memory.offer_recipe(ctx, call.y, compute, call.x, call.side_input)


def restore(ctx: Any) -> tuple[Saved, Settings, bool, Wanted]:
    settings, is_training, wanted, step = ctx.batch_norm
    return Saved(*ctx.saved_tensors[::step]), settings, is_training, wanted


def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x, scale, offset, side_input, mean and variance; None where not wanted."""
    saved, settings, is_training, wanted = restore(ctx)
    x, scale, offset, mean, variance, side_input, y = saved
    if x is None:
        x = (dy if y is None else y).detach()  # gives its shape and layout, and is not read
    dmean = dvariance = None
    if wanted.statistics or backward_is_differentiated():
        dx, dscale, doffset, dz, dmean, dvariance = _differentiable_gradients(
            dy, saved._replace(x=x), settings, is_training, wanted
        )
    else:
        epsilon, dim, activation, slope = settings
        args = (dy, x, scale, mean, variance, epsilon, dim, is_training, offset, activation)
        takes_sums = is_training or wanted.scale or wanted.offset
        has_third_tensor = y is not None or side_input is not None
        if takes_sums and not has_third_tensor:
            dx, dscale, doffset = call_below_autograd(_grad, *args, slope)
        else:
            dx, dscale, doffset, dz = call_below_autograd(
                _grad_with_choices, *args, y, takes_sums, slope, side_input, wanted.side_input
            )
        dz = dz if has_third_tensor else dy
    return (
        dx,
        dscale if wanted.scale else None,
        doffset if wanted.offset else None,
        dz if wanted.side_input else None,
        dmean,
        dvariance,
    )


def _differentiable_gradients(
    dy: Tensor, saved: Saved, settings: Settings, is_training: bool, wanted: Wanted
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
    if wanted.statistics:
        inverse_std = (variance.to(dtype) + epsilon).rsqrt()
        gain = inverse_std if scale is None else scale * inverse_std
        dmean, dvariance = -gain * doffset, -0.5 * gain * inverse_std * dscale
    return dx, dscale, doffset, dy, dmean, dvariance
