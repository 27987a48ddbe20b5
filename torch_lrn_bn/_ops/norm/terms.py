"""The terms that the norms' derivatives share, in differentiable torch operations."""

from typing import Any

import torch
from torch import Tensor

from ..._compat import is_transformed
from ..activations import ACTIVATIONS, LEAKY_RELU, NO_ACTIVATION
from ..algebra import channels_last, restore, widen
from ..arguments import statistics_dtype
from .kind import Norm, Saved
from .tail import Tail


class Axes:
    """Lines up a norm's tensors, widened: as (..., C), or with groups as (N, ..., G, C / G)."""

    def __init__(self, x: Tensor, channel_dim: int, groups: int | None) -> None:
        self.input, self.channel_dim = x, channel_dim
        self.dtype, self.channels = statistics_dtype(x), x.shape[channel_dim]
        self.groups = groups = self.channels if groups == 0 else groups
        sets = self.channels if groups is None else x.shape[0] * groups
        self.count = max(x.numel() // max(sets, 1), 1)  # at least 1, for means of 0 where empty

    def _split(self, values: Tensor) -> Tensor:
        if self.groups is None:
            return values
        return values.reshape(*values.shape[:-1], self.groups, self.channels // self.groups)

    def _by_sample(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], *[1] * (self.input.dim() - 2), *values.shape[1:])

    def load(self, tensor: Tensor | None) -> Tensor:
        return self._split(channels_last(tensor, self.input, self.channel_dim))

    def store(self, values: Tensor) -> Tensor:
        if self.groups is not None:
            values = values.reshape(*values.shape[:-2], self.channels)
        return restore(values, self.input, self.channel_dim)

    def vector(self, tensor: Tensor | None) -> Tensor:
        """A value a channel, for all samples or for each; or one value. A missing one is zeros."""
        if tensor is None:
            tensor = torch.zeros(self.channels, dtype=self.dtype, device=self.input.device)
        tensor = tensor.to(self.dtype)
        tensor = self._split(tensor) if tensor.shape[-1] == self.channels else tensor
        return self._by_sample(tensor) if tensor.dim() == 3 else tensor

    def as_vector(self, sums: Tensor, like: Tensor | None) -> Tensor:
        """Adds up what `over_positions` gave, to the gradient of such a vector."""
        shape = (self.channels,) if like is None else like.shape
        return sums.sum_to_size(self.vector(like).shape).reshape(shape)

    def statistic(self, tensor: Tensor) -> Tensor:
        return tensor if self.groups is None else self._by_sample(tensor.unsqueeze(-1))

    def over_positions(self, values: Tensor) -> Tensor:
        if self.groups is None:
            return values.sum(tuple(range(values.dim() - 1)))
        positions = tuple(range(1, values.dim() - 2))
        return values.sum(positions, keepdim=True) if positions else values

    def over_group(self, sums: Tensor) -> Tensor:
        return sums if self.groups is None else sums.sum(-1, keepdim=True)

    def average(self, values: Tensor) -> Tensor:
        """Over what shares one mean."""
        return self.over_group(self.over_positions(values)) / self.count

    def center(self, x: Tensor, mean: Tensor) -> Tensor:
        """Loses nothing of a float64 mean."""
        mean = self.statistic(mean)
        rounded = mean.to(self.dtype)
        if mean.dtype != torch.float64 or self.dtype == torch.float64:
            return self.load(x) - rounded
        return self.load(x) - rounded - (mean - rounded).detach().to(self.dtype)


class _AttachStatistics(torch.autograd.Function):
    """Keeps only x, where the formula would keep a second tensor of its size."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, variance: Tensor, channel_dim: int, groups: int | None
    ) -> tuple[Tensor, Tensor]:
        mean, ctx.layout = mean.clone(), (channel_dim, groups)
        ctx.save_for_backward(x, mean)
        return mean, variance.clone()

    @staticmethod
    def backward(ctx: Any, mean_bar: Tensor, variance_bar: Tensor) -> tuple[Tensor | None, ...]:
        x, mean = ctx.saved_tensors
        axes = Axes(x, *ctx.layout)
        shift, tilt = (
            axes.statistic(v / axes.count).to(axes.dtype) for v in (mean_bar, 2 * variance_bar)
        )
        return axes.store(torch.addcmul(shift, axes.center(x, mean), tilt)), None, None, None, None


def attach_statistics(
    norm: Norm, x: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The input's statistics with the kernel's exact values, but as functions of `x`."""
    if x.numel() == 0:
        return mean, variance
    if not is_transformed():
        return _AttachStatistics.apply(x, mean, variance, norm.channel_dim, norm.groups)
    axes = Axes(x, norm.channel_dim, norm.groups)
    centered = axes.center(x, mean)
    shift = axes.average(centered).reshape(mean.shape)
    spread = axes.average(centered * centered).reshape(mean.shape) - shift * shift
    return mean + (shift - shift.detach()), variance + (spread - spread.detach())


class Terms(Axes):
    """One call's values. `z` is that before the activation; for a mask, y may stand for it."""

    def __init__(self, norm: Norm, saved: Saved, activation: int, negative_slope: float) -> None:
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale = saved
        super().__init__(x, norm.channel_dim, norm.groups)
        self.norm, self.activation = norm, ACTIVATIONS[activation]
        self.slopes = None if slopes is None else self.vector(slopes)
        self.negative_slope = negative_slope
        mean, variance = (
            vector if vector.dtype == torch.float64 else vector.to(self.dtype)
            for vector in (mean, variance)
        )
        self.scale = self.vector(None) + 1 if scale is None else self.vector(scale)
        self.z = self.centered = self.center(x, mean)
        # An empty batch has NaN statistics, which must not reach its gradients of 0.
        padded = (variance if x.numel() != 0 else variance.nan_to_num(1.0)) + norm.epsilon
        self.inverse_std = self.statistic(padded.rsqrt().to(self.dtype))
        self.gain = self.scale * self.inverse_std
        if y is not None:
            self.z = self.load(y)
        elif activation != NO_ACTIVATION:
            scale = scale if forward_scale is None else forward_scale
            self.z = self._kernels_z(x, scale, offset, side_input, mean, variance)
            if self.activation.curvature is not None or slopes is not None:
                z = self.centered * self.gain + self.vector(offset) + self.load(side_input)
                self.z = self.z + (z - z.detach())

    def _kernels_z(self, *tensors: Tensor | None) -> Tensor:
        """At a kink it must be the kernels' value, to the bit."""
        x, scale, offset, side, mean, variance = (t if t is None else t.detach() for t in tensors)
        assert x is not None and mean is not None and variance is not None
        scale, offset, side = (t if t is None else t.to(self.dtype) for t in (scale, offset, side))
        return self.load(self.norm.output(widen(x), scale, offset, Tail(side), mean, variance))

    def statistic_or_zero(self, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return torch.zeros_like(self.inverse_std)
        return self.statistic(tensor.to(self.dtype))

    def through_activation(self, values: Tensor) -> Tensor:
        if self.slopes is not None:
            return torch.where(self.z > 0, values, values * self.slopes)
        if self.activation.code == LEAKY_RELU:  # with no tensor of slopes beside the result
            return torch.ops.aten.leaky_relu_backward(values, self.z, self.negative_slope, False)
        return self.activation.gradient(values, self.z, self.negative_slope)

    def where_it_leaks(self, values: Tensor) -> Tensor:
        return torch.where(self.z > 0, 0.0, values)

    def curvature(self) -> Tensor | None:
        formula = self.activation.curvature
        return None if formula is None else formula(self.z, self.negative_slope)

    def output_tangent(self, dots: Saved) -> Tensor:
        """`dots` are the tangents of what was saved, with None for none."""
        x_dot, scale_dot, offset_dot, side_dot, slopes_dot, mean_dot, variance_dot, *_ = dots
        x_dot, s = self.load(x_dot), self.inverse_std
        if self.norm.of_input:
            mean_dot = self.average(x_dot)
            variance_dot = 2 * self.average(self.centered * (x_dot - mean_dot))
        else:
            mean_dot, variance_dot = map(self.statistic_or_zero, (mean_dot, variance_dot))
        gain_dot = (self.vector(scale_dot) - 0.5 * self.scale * s * s * variance_dot) * s
        z_dot = (x_dot - mean_dot) * self.gain + self.centered * gain_dot + self.vector(offset_dot)
        y_dot = self.through_activation(z_dot + self.load(side_dot))
        if slopes_dot is not None:
            y_dot = y_dot + self.where_it_leaks(self.z) * self.vector(slopes_dot)
        return self.store(y_dot)
