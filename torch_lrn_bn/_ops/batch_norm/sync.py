"""Statistics over the batches of several processes: one all-gather each way.

Rows are gathered rather than all-reduced so that every rank merges them itself, in rank order, and
gets the same bits on any transport. Counts stay on the device, so nothing waits for the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _compat
from ..activations import NO_ACTIVATION
from ..arguments import statistics_dtype
from ..dispatch import call_below_autograd, ops
from ..function import Gradients, register_without_derivative
from ..norm import running_stats
from ..norm.kind import Norm, Saved
from ..norm.running_stats import Tracking

_moments = ops._batch_norm_moments.default
_merge = ops._batch_norm_merge.default
_grad = ops._fused_batch_norm_grad.default
_grad_apply = ops._batch_norm_grad_apply.default


class Peers(NamedTuple):
    group: Any  # a graph can hold only its name
    ranks: int

    def gather(self, row: Tensor) -> Tensor:
        if isinstance(self.group, str):
            rows = _compat.all_gather_by_group_name(row, self.ranks, self.group)
        else:
            rows = row.new_empty(self.ranks * row.numel())
            if hasattr(dist, "all_gather_single"):  # newer releases deprecate the other name
                dist.all_gather_single(rows, row, self.group)
            else:
                dist.all_gather_into_tensor(rows, row, self.group)
        return rows.view(self.ranks, row.numel())


def _refuse(limit: str) -> NoReturn:
    raise NotImplementedError(
        f"While it synchronises, SyncBatchNorm {limit}. Put the layer in eval mode, or use "
        "FusedBatchNorm or BatchNorm2d here."
    )


def take_statistics(
    x: Tensor, channel_dim: int, tracking: Tracking, peers: Peers
) -> tuple[tuple[Tensor, Tensor, Tensor], Callable[[], None]]:
    """The whole batch's mean, variance and count, and a call that moves the running statistics."""
    if _compat.is_transformed():
        _refuse("has no forward-mode derivative or torch.func support")
    if _compat.is_exporting():  # the program would lose the gradient
        _refuse("cannot be exported")
    gathered = peers.gather(call_below_autograd(_moments, x.detach(), channel_dim))
    merged = call_below_autograd(_merge, x.detach(), channel_dim, gathered)
    batch_mean, unbiased, mean, variance, count = merged

    def track() -> None:
        if tracking.mean is not None:
            tracked = variance.to(statistics_dtype(x)) if tracking.biased else unbiased
            running_stats.update(tracking, batch_mean, tracked, count)

    return (mean, variance, count), track


class Backward(NamedTuple):
    norm: Norm
    peers: Peers
    values: Tensor  # how many a channel has, over all peers
    activation: int
    negative_slope: float
    needs_dx: bool


def _gradients(backward: Backward, dy: Tensor, *saved: Any) -> Gradients:
    x, scale, offset, side_input, slopes, mean, variance, y, forward_scale = saved
    norm, peers, count, activation, slope, needs_dx = backward
    call = (x, scale, mean, variance, norm.epsilon, norm.channel_dim)
    tail = (slope, forward_scale, side_input, slopes)
    sums, dscale, doffset, dz, dslopes = call_below_autograd(
        _grad, dy, *call, True, offset, activation, *tail, y, True, True, True
    )
    dz = dy if y is None and side_input is None else dz
    if y is not None:
        dy, activation = dz, NO_ACTIVATION
    gathered = peers.gather(sums)  # Even where dx is not needed: another rank's may be.
    dx = None
    if needs_dx:
        dx = call_below_autograd(_grad_apply, gathered, count, dy, *call, offset, activation, *tail)
    return dx, dscale, doffset, dz, dslopes, None


class _NoSecondDerivative(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that differentiating them raises.

    `once_differentiable` ties them to `dy` alone, and drops the derivative where that is constant.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Gradients:
        return _gradients(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        _refuse("has no second derivative")


def gradients(backward: Backward, dy: Tensor, saved: Saved) -> Gradients:
    """From this rank's batch."""
    compute = _NoSecondDerivative.apply if torch.is_grad_enabled() else _gradients
    return compute(backward, dy, *saved)


for _op in _moments, _merge, _grad_apply:
    register_without_derivative(_op)
