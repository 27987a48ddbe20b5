"""Batch norm's ops on fake and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from ..._activations import LEAKY_RELU
from ..._arguments import statistics_dtype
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
    options = (epsilon, dim, is_training, 1.0, side_input, activation, slope, True, slopes)
    y, _, _, *reserves = _fake_results(x, scale, offset, mean, variance, *options)
    return y, *reserves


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
    y: Tensor | None = None,
    parameter_grads: bool = True,
    negative_slope: float = 0.0,
    side_input: Tensor | None = None,
    side_grad: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    checks = Checks("fused_batch_norm_grad", "x", x, channel_dim)
    checks.like_main(y_backprop=dy, y=y, side_input=side_input)
    checks.channel_vectors(scale=scale, offset=offset)
    checks.channel_vectors(torch.float64, reserve_space_1=mean, reserve_space_2=variance)
    checks.norm_options(epsilon, activation, negative_slope)
    length = checks.channels if is_training or parameter_grads else 0
    dscale = x.new_empty(length, dtype=statistics_dtype(x) if scale is None else scale.dtype)
    doffset = x.new_empty(length, dtype=(dscale if offset is None else offset).dtype)
    has_dz = side_grad and (y is not None or side_input is not None)
    return torch.empty_like(x), dscale, doffset, torch.empty_like(x) if has_dz else x.new_empty(0)


def _fake_grad(*arguments: Any) -> tuple[Tensor, ...]:
    *shared, negative_slope = arguments
    return _fake_gradients(*shared, negative_slope=negative_slope)[:3]  # type: ignore[misc]


def _fake_moments(x: Tensor, channel_dim: int) -> Tensor:
    channels = Checks("batch_norm_moments", "x", x, channel_dim).channels
    return x.new_empty(1 + 2 * channels, dtype=torch.float64)


def _fake_merge(
    x: Tensor, scale: Any, offset: Any, gathered: Tensor, epsilon: float, dim: int, *rest: Any
) -> tuple[Tensor, ...]:
    arguments = Arguments(x, scale, offset, None, None, epsilon, dim, True, 1.0, *rest)
    return *_fake_results(*arguments), gathered.new_empty(())


def _fake_grad_sums(*arguments: Any) -> tuple[Tensor, ...]:
    *leading, offset, activation, y, slope, side_input = arguments
    trailing: Any = (True, offset, activation, y, True, slope, side_input)
    _, dscale, doffset, dz = _fake_gradients(*leading, *trailing)
    return dscale.new_empty(2 * dscale.numel(), dtype=torch.float64), dscale, doffset, dz


def _fake_grad_apply(*arguments: Any) -> Tensor:
    *leading, offset, activation, _, _, slope, side_input, _ = arguments
    trailing: Any = (True, offset, activation, None, True, slope, side_input)
    return _fake_gradients(*leading, *trailing)[0]


def _fake_prelu_grad(*arguments: Any) -> tuple[Tensor, ...]:
    *leading, slopes, side_input, side_grad, sums_only = arguments
    trailing: Any = (LEAKY_RELU, None, True, 0.0, side_input, side_grad)
    dx, dscale, doffset, dz = _fake_gradients(*leading, *trailing)
    first = dscale.new_empty(2 * dscale.numel(), dtype=torch.float64) if sums_only else dx
    return first, dscale, doffset, dz, slopes.new_empty(slopes.shape)


for _op, _fake in (
    (ops.fused_batch_norm, _fake_results),
    (ops._fused_batch_norm_layer, _fake_layer),
    (ops._batch_norm_statistics, _fake_statistics),
    (ops._fused_batch_norm_output, _fake_output),
    (ops.fused_batch_norm_grad, _fake_grad),
    (ops._fused_batch_norm_grad, _fake_gradients),
    (ops._batch_norm_prelu_grad, _fake_prelu_grad),
    (ops._batch_norm_moments, _fake_moments),
    (ops._batch_norm_apply, _fake_merge),
    (ops._batch_norm_grad_sums, _fake_grad_sums),
    (ops._batch_norm_grad_apply, _fake_grad_apply),
):
    register_fake(_op.default, _fake)
