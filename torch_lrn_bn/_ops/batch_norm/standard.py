"""Batch norm's ops in torch's own."""

from typing import Any

import torch
from torch import Tensor

from ..._compat import is_exporting_to_onnx
from ..activations import ACTIVATIONS, NO_ACTIVATION
from ..dispatch import ops
from ..standard import (
    activated,
    cast,
    channels_first,
    like_input,
    number,
    register_standard_form,
    spread,
)
from .arguments import Arguments, GradArguments


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _count(x: Tensor) -> Tensor:
    """Values a channel, as a node, so that it follows a dynamic shape."""
    return torch.ones_like(x[:, :1]).sum()


def _by_formula(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    gain = scale * (variance + epsilon).rsqrt()
    return (x - spread(mean, x)) * spread(gain, x) + spread(offset, x)


def _normalized(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    of_batch: bool = False,
) -> Tensor:
    scale = torch.ones_like(mean) if scale is None else cast(scale, x.dtype)
    offset = torch.zeros_like(mean) if offset is None else cast(offset, x.dtype)
    if (of_batch or mean.requires_grad or variance.requires_grad) and not is_exporting_to_onnx():
        # torch's op would drop their gradients.
        return _by_formula(x, scale, offset, mean, variance, epsilon)
    statistics = (mean.detach(), variance.detach())
    return torch.batch_norm(x, scale, offset, *statistics, False, 0.0, float(epsilon), False)


def _fused_batch_norm(*arguments: Any) -> tuple[Tensor, ...]:
    a = Arguments(*arguments)
    x = channels_first(a.x, a.channel_dim)
    if a.is_training:
        batch_mean = mean = x.mean(_other_axes(x))
        variance = (x - spread(mean, x)).square().mean(_other_axes(x))
        count = _count(x)
        batch_variance = variance * count / (count - 1).clamp(min=1)
        if a.exponential_avg_factor != 1:
            old, new = number(1 - a.exponential_avg_factor, x), number(a.exponential_avg_factor, x)
            batch_mean = old * cast(a.mean, x.dtype) + new * batch_mean
            batch_variance = old * cast(a.variance, x.dtype) + new * batch_variance
    else:
        batch_mean = mean = cast(a.mean, x.dtype)
        batch_variance = variance = cast(a.variance, x.dtype)
    z = _normalized(x, a.scale, a.offset, mean, variance, a.epsilon, a.is_training)
    if a.side_input is not None:
        z = z + channels_first(a.side_input, a.channel_dim)
    y = activated(z, a.activation, a.negative_slope, a.negative_slopes)
    if a.float64_reserves:
        mean, variance = mean.double(), variance.double()
    statistics = (batch_mean, batch_variance, mean, variance)
    return like_input(y, a.x, a.channel_dim), *(vector.detach().clone() for vector in statistics)


def _fused_batch_norm_grad(*arguments: Any) -> tuple[Tensor, ...]:
    a = GradArguments(*arguments)
    dy, x = channels_first(a.y_backprop, a.channel_dim), channels_first(a.x, a.channel_dim)
    mean, variance = cast(a.mean, x.dtype), cast(a.variance, x.dtype)
    if a.activation != NO_ACTIVATION:
        scale = a.scale if a.forward_scale is None else a.forward_scale
        z = _normalized(x, scale, a.offset, mean, variance, a.epsilon)
        dy = ACTIVATIONS[a.activation].gradient(dy, z, a.negative_slope)
    gain = spread((variance + number(a.epsilon, x)).rsqrt(), x)
    normalized = (x - spread(mean, x)) * gain
    scale_grad, offset_grad = (dy * normalized).sum(_other_axes(x)), dy.sum(_other_axes(x))
    if a.is_training:
        dy = dy - (spread(offset_grad, x) + normalized * spread(scale_grad, x)) / _count(x)
    dx = dy * (gain if a.scale is None else gain * spread(a.scale, x))
    scale_grad = scale_grad if a.scale is None else cast(scale_grad, a.scale.dtype)
    offset_grad = cast(offset_grad, scale_grad.dtype if a.offset is None else a.offset.dtype)
    return like_input(dx, a.x, a.channel_dim), scale_grad, offset_grad


register_standard_form(ops.fused_batch_norm.default, _fused_batch_norm)
register_standard_form(ops.fused_batch_norm_grad.default, _fused_batch_norm_grad)
