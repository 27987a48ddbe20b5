"""Group norm's ops on fake and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import statistics_dtype
from ..checks import Checks
from ..dispatch import ops, register_fake
from .arguments import Arguments, GradArguments


def _check(op: str, a: Arguments | GradArguments, **statistics: Tensor) -> Checks:
    checks = Checks(op, "x", a.x, a.channel_dim)
    checks.channel_matrices(scale=a.scale, offset=a.offset)
    checks.groups(a.num_groups, **statistics)
    checks.norm_options(a.epsilon, a.activation, a.negative_slope)
    checks.slopes(a.negative_slopes, a.activation, by_sample=True)
    checks.like_main(side_input=a.side_input)
    return checks


def _fake_results(*arguments: Any) -> tuple[Tensor, ...]:
    a = Arguments(*arguments)
    _check("fused_group_norm", a)
    mean = a.x.new_empty((a.x.shape[0], a.num_groups), dtype=torch.float64)
    return torch.empty_like(a.x), mean, torch.empty_like(mean)


def _fake_output(*arguments: Any) -> Tensor:
    *leading, mean, variance = arguments
    a = Arguments(*leading)
    _check("fused_group_norm", a, mean=mean, variance=variance)
    return torch.empty_like(a.x)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    a = GradArguments(*arguments)
    checks = _check("fused_group_norm_grad", a, mean=a.mean, variance=a.variance)
    checks.channel_matrices(forward_scale=a.forward_scale)
    checks.like_main(y_backprop=a.y_backprop, y=a.y)

    def gradient_for(parameter: Tensor | None, size: int) -> Tensor:
        if parameter is None:
            return a.x.new_empty(size, dtype=statistics_dtype(a.x))
        return parameter.new_empty(parameter.shape)

    return (
        torch.empty_like(a.x),
        gradient_for(a.scale, checks.channels),
        gradient_for(a.offset, checks.channels),
        torch.empty_like(a.x) if a.has_dz() else a.x.new_empty(0),
        gradient_for(a.negative_slopes, 0),
    )


register_fake(ops.fused_group_norm.default, _fake_results)
register_fake(ops._fused_group_norm_output.default, _fake_output)
register_fake(ops.fused_group_norm_grad.default, _fake_gradients)
