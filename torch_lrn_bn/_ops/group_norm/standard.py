"""Group norm's ops in torch's own."""

from typing import Any

import torch
from torch import Tensor

from ..activations import ACTIVATIONS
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


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, -1)


def _before_activation(normalized: Tensor, a: Arguments | GradArguments) -> Tensor:
    z = normalized if a.scale is None else normalized * spread(a.scale, normalized)
    z = z if a.offset is None else z + spread(a.offset, z)
    return z if a.side_input is None else z + channels_first(a.side_input, a.channel_dim)


def _fused_group_norm(*arguments: Any) -> tuple[Tensor, ...]:
    a = Arguments(*arguments)
    x = channels_first(a.x, a.channel_dim)
    values = _by_group(x, a.num_groups)
    mean = values.mean(2, keepdim=True)
    variance = (values - mean).square().mean(2, keepdim=True)
    normalized = (values - mean) * (variance + number(a.epsilon, x)).rsqrt()
    z = _before_activation(normalized.reshape_as(x), a)
    y = activated(z, a.activation, a.negative_slope, a.negative_slopes)
    return like_input(y, a.x, a.channel_dim), *(
        v.detach()[:, :, 0].double() for v in (mean, variance)
    )


def _fused_group_norm_grad(*arguments: Any) -> tuple[Tensor, ...]:
    a = GradArguments(*arguments)
    dy, x = channels_first(a.y_backprop, a.channel_dim), channels_first(a.x, a.channel_dim)
    inverse_std = (cast(a.variance, x.dtype)[..., None] + number(a.epsilon, x)).rsqrt()
    normalized = (_by_group(x, a.num_groups) - cast(a.mean, x.dtype)[..., None]) * inverse_std
    forward = a if a.forward_scale is None else a._replace(scale=a.forward_scale)
    z = _before_activation(normalized.reshape_as(x), forward)
    z = z if a.y is None else channels_first(a.y, a.channel_dim)

    def gradient_for(parameter: Tensor | None, terms: Tensor) -> Tensor:
        sums = terms.unsqueeze(-1).flatten(2).sum(2)
        if parameter is None:
            return sums.sum(0)
        return cast(sums.sum_to_size(parameter.shape), parameter.dtype)

    if (slopes := a.negative_slopes) is None:
        dz, dslopes = ACTIVATIONS[a.activation].gradient(dy, z, a.negative_slope), x.new_empty(0)
    else:
        dz = torch.where(z > 0, dy, dy * spread(slopes, x))
        dslopes = gradient_for(slopes, torch.where(z > 0, 0.0, dy * z))
    weighted = _by_group(dz if a.scale is None else dz * spread(a.scale, x), a.num_groups)
    tilt = (weighted * normalized).mean(2, keepdim=True)
    dx = (weighted - weighted.mean(2, keepdim=True) - normalized * tilt) * inverse_std
    return (
        like_input(dx.reshape_as(x), a.x, a.channel_dim),
        gradient_for(a.scale, dz * normalized.reshape_as(x)),
        gradient_for(a.offset, dz),
        like_input(dz.clone(), a.x, a.channel_dim) if a.has_dz() else a.x.new_empty(0),
        dslopes,
    )


register_standard_form(ops.fused_group_norm.default, _fused_group_norm)
register_standard_form(ops.fused_group_norm_grad.default, _fused_group_norm_grad)
