"""Says what a norm reduces over, for the derivatives that are written in torch's own ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat import is_transformed
from ..arguments import statistics_dtype
from ..function import Context, Gradients


class Axes:
    """One mean for each channel of the batch. Tensors are widened, and seen as (..., C)."""

    def __init__(self, x: Tensor, channel_dim: int) -> None:
        self.input, self.channel_dim = x, channel_dim
        self.dtype, self.channels = statistics_dtype(x), x.shape[channel_dim]
        self.means = self.channels

    @property
    def count(self) -> int:
        """The values that share a mean. It is at least 1, for means of 0 where x is empty."""
        return max(self.input.numel() // max(self.means, 1), 1)

    def load(self, tensor: Tensor | None) -> Tensor:
        """None gives zeros."""
        if tensor is None:
            tensor = torch.zeros((), dtype=self.dtype, device=self.input.device)
            tensor = tensor.expand(self.input.shape)
        return tensor.to(statistics_dtype(tensor)).movedim(self.channel_dim, -1)

    def store(self, values: Tensor) -> Tensor:
        return values.movedim(-1, self.channel_dim).to(self.input.dtype)

    def vector(self, tensor: Tensor | None) -> Tensor:
        """A value a channel, or one value. None gives zeros."""
        if tensor is None:
            tensor = torch.zeros(self.channels, dtype=self.dtype, device=self.input.device)
        return tensor.to(self.dtype)

    def statistic(self, tensor: Tensor) -> Tensor:
        return tensor

    def over_positions(self, values: Tensor) -> Tensor:
        return values.sum(tuple(range(values.dim() - 1)))

    def over_group(self, sums: Tensor) -> Tensor:
        return sums

    def as_vector(self, sums: Tensor, like: Tensor | None) -> Tensor:
        """Adds up what `over_positions` gave, to the gradient of such a vector."""
        shape = (self.channels,) if like is None else like.shape
        return sums.sum_to_size(self.vector(like).shape).reshape(shape)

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


class GroupAxes(Axes):
    """One mean for each sample's group of channels. Tensors are seen as (N, ..., G, C / G)."""

    def __init__(self, x: Tensor, channel_dim: int, groups: int) -> None:
        super().__init__(x, channel_dim)
        self.groups, self.means = groups, x.shape[0] * groups

    def _split(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:-1], self.groups, self.channels // self.groups)

    def _by_sample(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], *[1] * (self.input.dim() - 2), *values.shape[1:])

    def load(self, tensor: Tensor | None) -> Tensor:
        return self._split(super().load(tensor))

    def store(self, values: Tensor) -> Tensor:
        return super().store(values.reshape(*values.shape[:-2], self.channels))

    def vector(self, tensor: Tensor | None) -> Tensor:
        """It may have a row for each sample."""
        tensor = super().vector(tensor)
        tensor = self._split(tensor) if tensor.shape[-1] == self.channels else tensor
        return self._by_sample(tensor) if tensor.dim() == 3 else tensor

    def statistic(self, tensor: Tensor) -> Tensor:
        return self._by_sample(tensor.unsqueeze(-1))

    def over_positions(self, values: Tensor) -> Tensor:
        positions = tuple(range(1, values.dim() - 2))
        return values.sum(positions, keepdim=True) if positions else values

    def over_group(self, sums: Tensor) -> Tensor:
        return sums.sum(-1, keepdim=True)


class _AttachStatistics(torch.autograd.Function):
    """Keeps only x, where the formula would keep a second tensor of its size."""

    @staticmethod
    def forward(
        ctx: Context, axes_of: Callable[[Tensor], Axes], x: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        mean, ctx.rest = mean.clone(), (axes_of,)
        ctx.save_for_backward(x, mean)
        return mean, variance.clone()

    @staticmethod
    def backward(ctx: Context, mean_bar: Tensor, variance_bar: Tensor) -> Gradients:
        x, mean = ctx.saved_tensors
        axes = ctx.rest[0](x)
        shift, tilt = (
            axes.statistic(v / axes.count).to(axes.dtype) for v in (mean_bar, 2 * variance_bar)
        )
        return None, axes.store(torch.addcmul(shift, axes.center(x, mean), tilt)), None, None


def attach_statistics(
    axes_of: Callable[[Tensor], Axes], x: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The input's statistics with the kernel's exact values, but as functions of `x`."""
    if x.numel() == 0:
        return mean, variance
    if not is_transformed():
        return _AttachStatistics.apply(axes_of, x, mean, variance)
    axes = axes_of(x)
    centered = axes.center(x, mean)
    shift = axes.average(centered).reshape(mean.shape)
    spread = axes.average(centered * centered).reshape(mean.shape) - shift * shift
    return mean + (shift - shift.detach()), variance + (spread - spread.detach())
