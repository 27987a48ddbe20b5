"""Batch norm's ops on fake and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import statistics_dtype
from ..checks import Checks
from ..dispatch import ops, register_fake
from .arguments import Arguments


def _fake_results(*arguments: Any) -> tuple[Tensor, ...]:
    a = Arguments(*arguments)
    checks = Checks("fused_batch_norm", "x", a.x, a.channel_dim)
    checks.channel_vectors(scale=a.scale, offset=a.offset)
    checks.norm_options(a.epsilon, a.activation, a.negative_slope)
    checks.slopes(a.negative_slopes, a.activation)
    checks.like_main(side_input=a.side_input)
    checks.finite(exponential_avg_factor=a.exponential_avg_factor)
    if not a.is_training or a.exponential_avg_factor != 1:
        checks.require(
            a.mean is not None and a.variance is not None,
            f"{'mean' if a.mean is None else 'variance'} is None, but mean and variance are "
            "required with is_training=False, and when exponential_avg_factor is not 1",
        )
        checks.channel_vectors(mean=a.mean, variance=a.variance)
    dtype = statistics_dtype(a.x)
    dtypes = (dtype, dtype) + (torch.float64 if a.float64_reserves else dtype,) * 2
    return torch.empty_like(a.x), *(a.x.new_empty(checks.channels, dtype=d) for d in dtypes)


def _fake_layer(x: Tensor, scale: Any, offset: Any, side_input: Any, *rest: Any) -> Any:
    epsilon, dim, activation, slope, is_training, mean, variance, *_, slopes = rest
    if not is_training and mean is not None and mean.dtype == torch.float64:
        is_training = True  # which reads no statistics
    options = (epsilon, dim, is_training, 1.0, side_input, activation, slope, True, slopes)
    y, _, _, *reserves = _fake_results(x, scale, offset, mean, variance, *options)
    return y, *reserves, None, None


def _fake_statistics(x: Tensor, channel_dim: int, *_: Any) -> tuple[Tensor, ...]:
    arguments = Arguments(x, None, None, channel_dim=channel_dim, float64_reserves=True)
    return _fake_results(*arguments)[-2:]


def _fake_output(x: Tensor, scale: Any, offset: Any, side_input: Any, *rest: Any) -> Tensor:
    *settings, mean, variance, slopes = rest
    return _fake_layer(x, scale, offset, side_input, *settings, True, mean, variance, slopes)[0]


def _fake_gradients(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    channel_dim: int,
    is_training: bool,
    offset: Tensor | None,
    activation: int,
    negative_slope: float,
    forward_scale: Tensor | None,
    side_input: Tensor | None = None,
    slopes: Tensor | None = None,
    y: Tensor | None = None,
    side_grad: bool = True,
    parameter_grads: bool = True,
    sums_only: bool = False,
) -> tuple[Tensor, ...]:
    checks = Checks("fused_batch_norm_grad", "x", x, channel_dim)
    checks.like_main(y_backprop=dy, y=y, side_input=side_input)
    checks.channel_vectors(scale=scale, offset=offset, forward_scale=forward_scale)
    checks.channel_vectors(torch.float64, reserve_space_1=mean, reserve_space_2=variance)
    checks.norm_options(epsilon, activation, negative_slope)
    takes_sums = is_training or parameter_grads or sums_only or slopes is not None
    length = checks.channels if takes_sums else 0
    dscale = x.new_empty(length, dtype=statistics_dtype(x) if scale is None else scale.dtype)
    has_dz = side_grad and (y is not None or side_input is not None)
    return (
        x.new_empty(2 * length, dtype=torch.float64) if sums_only else torch.empty_like(x),
        dscale,
        x.new_empty(length, dtype=(dscale if offset is None else offset).dtype),
        torch.empty_like(x) if has_dz else x.new_empty(0),
        x.new_empty(0) if slopes is None else slopes.new_empty(slopes.shape),
    )


def _fake_moments(x: Tensor, channel_dim: int) -> Tensor:
    channels = Checks("batch_norm_moments", "x", x, channel_dim).channels
    return x.new_empty(1 + 2 * channels, dtype=torch.float64)


def _fake_merge(x: Tensor, channel_dim: int, gathered: Tensor) -> tuple[Tensor, ...]:
    arguments = Arguments(x, None, None, channel_dim=channel_dim, float64_reserves=True)
    return *_fake_results(*arguments)[1:], gathered.new_empty(())


for _op, _fake in (
    (ops.fused_batch_norm, _fake_results),
    (ops._fused_batch_norm_layer, _fake_layer),
    (ops._batch_norm_statistics, _fake_statistics),
    (ops._fused_batch_norm_output, _fake_output),
    (ops.fused_batch_norm_grad, lambda *arguments: _fake_gradients(*arguments)[:3]),
    (ops._fused_batch_norm_grad, _fake_gradients),
    (ops._batch_norm_moments, _fake_moments),
    (ops._batch_norm_merge, _fake_merge),
    (ops._batch_norm_grad_apply, lambda sums, count, dy, x, *_: torch.empty_like(x)),
):
    register_fake(_op.default, _fake)
