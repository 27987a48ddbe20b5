"""The terms that batch norm's derivatives share, in differentiable torch operations."""

import torch
from torch import Tensor

from ..._activations import ACTIVATIONS, NO_ACTIVATION
from ..._arguments import statistics_dtype
from ..algebra import channels_last, restore, widen
from ..dispatch import ops
from .arguments import Settings


def channel_sum(values: Tensor) -> Tensor:
    return values.sum(tuple(range(values.dim() - 1)))


def values_per_channel(values: Tensor) -> int:
    """At least 1, so that an empty batch has means of 0."""
    return max(values.numel() // max(values.shape[-1], 1), 1)


def _center(values: Tensor, mean: Tensor) -> Tensor:
    """Loses nothing of a float64 mean."""
    rounded = mean.to(values.dtype)
    if mean.dtype != torch.float64 or values.dtype == torch.float64:
        return values - rounded
    return values - rounded - (mean - rounded).detach().to(values.dtype)


def attach_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, channel_dim: int
) -> tuple[Tensor, Tensor]:
    """The batch's statistics with the kernel's exact values, but as functions of `x`."""
    if x.numel() == 0:
        return mean, variance
    centered = _center(channels_last(x, x, channel_dim), mean)
    count = values_per_channel(centered)
    shift = channel_sum(centered) / count
    spread = channel_sum(centered * centered) / count - shift * shift
    return mean + (shift - shift.detach()), variance + (spread - spread.detach())


class Terms:
    """One call's values, widened, with channels on the last axis."""

    def __init__(
        self, x: Tensor, scale: Tensor | None, mean: Tensor, variance: Tensor, settings: Settings
    ) -> None:
        self.input, self.settings, self.channel_dim = x, settings, settings.channel_dim
        self.activation = ACTIVATIONS[settings.activation]
        self.dtype = statistics_dtype(x)
        self.mean, self.variance = (
            vector if vector.dtype == torch.float64 else vector.to(self.dtype)
            for vector in (mean, variance)
        )
        self.scale = self.vector(None) + 1 if scale is None else self.vector(scale)
        self.centered = _center(self.load(x), self.mean)
        self.count = values_per_channel(self.centered)
        # An empty batch has NaN statistics, which must not reach its gradients of 0.
        variance = self.variance if x.numel() != 0 else self.variance.nan_to_num(1.0)
        self.inverse_std = (variance + settings.epsilon).rsqrt().to(self.dtype)
        self.z = self.centered

    def load(self, tensor: Tensor | None) -> Tensor:
        return channels_last(tensor, self.input, self.channel_dim)

    def store(self, tensor: Tensor) -> Tensor:
        return restore(tensor, self.input, self.channel_dim)

    def vector(self, tensor: Tensor | None) -> Tensor:
        """A value a channel. A missing one is zeros."""
        return (torch.zeros_like(self.mean) if tensor is None else tensor).to(self.dtype)

    def find_z(self, offset: Tensor | None, side_input: Tensor | None, y: Tensor | None) -> None:
        """The value before the activation. For a mask, the output `y` may stand for it."""
        if self.activation.code == NO_ACTIVATION:
            return
        if y is not None:
            self.z = self.load(y)
            return
        # At a kink it must be the kernels' value, to the bit.
        offset, side = self.vector(offset), None if side_input is None else widen(side_input)
        x, scale, offset_value, side, mean, variance = (
            tensor if tensor is None else tensor.detach()
            for tensor in (widen(self.input), self.scale, offset, side, self.mean, self.variance)
        )
        settings = self.settings._replace(activation=NO_ACTIVATION)
        z = ops._fused_batch_norm_output(x, scale, offset_value, side, *settings, mean, variance)
        self.z = self.load(z)
        if self.activation.curvature is not None:
            z = self.centered * (self.scale * self.inverse_std) + offset + self.load(side_input)
            self.z = self.z + (z - z.detach())

    def through_activation(self, values: Tensor) -> Tensor:
        return self.activation.gradient(values, self.z, self.settings.negative_slope)

    def curvature(self) -> Tensor | None:
        formula = self.activation.curvature
        return None if formula is None else formula(self.z, self.settings.negative_slope)
