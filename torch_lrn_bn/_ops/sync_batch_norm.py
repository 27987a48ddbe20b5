"""Statistics over the batches of several processes: one all-gather each way.

Rows are gathered rather than all-reduced so that every rank merges them itself, in rank order, and
gets the same bits on any transport. Counts stay on the device, so nothing waits for the host.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .activations import NO_ACTIVATION
from .arguments import statistics_dtype
from .batch_norm import BatchNorm
from .batch_norm_ops import fake_statistics
from .dispatch import call_below_autograd, ops
from .function import Gradients, register_without_derivative
from .norm import running_stats
from .norm.call import finish
from .norm.kind import Norm, NormCall, Peers, Results, Saved, Wanted
from .rules import register_rules

_moments = ops._batch_norm_moments.default
_merge = ops._batch_norm_merge.default
_grad = ops._fused_batch_norm_grad.default
_grad_apply = ops._batch_norm_grad_apply.default


def _refuse(limit: str) -> NoReturn:
    raise NotImplementedError(
        f"While it synchronises, SyncBatchNorm {limit}. Put the layer in eval mode, or use "
        "FusedBatchNorm or BatchNorm2d here."
    )


class SyncBatchNorm(BatchNorm):
    """Takes each channel's statistics over the batches of all its `peers`."""

    name = "synchronised batch norm"
    peers: Peers
    taken: Results

    def _gather(self, row: Tensor) -> Tensor:
        group, ranks = self.peers
        if isinstance(group, str):
            rows = _compat.all_gather_by_group_name(row, ranks, group)
        else:
            rows = row.new_empty(ranks * row.numel())
            if hasattr(dist, "all_gather_single"):  # newer releases deprecate the other name
                dist.all_gather_single(rows, row, group)
            else:
                dist.all_gather_into_tensor(rows, row, group)
        return rows.view(ranks, row.numel())

    def _merged(self, x: Tensor) -> Results:
        """The batch's mean and unbiased variance, then what is `taken`."""
        if _compat.is_transformed():
            _refuse("has no forward-mode derivative or torch.func support")
        if _compat.is_exporting():  # the program would lose the gradient
            _refuse("cannot be exported")
        gathered = self._gather(call_below_autograd(_moments, x.detach(), self.channel_dim))
        return call_below_autograd(_merge, x.detach(), self.channel_dim, gathered)

    def _track(self, x: Tensor, merged: Results) -> None:
        batch_mean, unbiased, _, variance, count = merged
        if self.tracking.mean is not None:
            tracked = variance.to(statistics_dtype(x)) if self.tracking.biased else unbiased
            running_stats.update(self.tracking, batch_mean, tracked, count)

    def started(self, call: NormCall) -> Norm:
        no_batch = call._replace(x=call.x.detach()[:0])
        BatchNorm(self.epsilon, self.channel_dim).started(no_batch)  # checks the parameters
        self._track(call.x, merged := self._merged(call.x))
        return self._replace(taken=merged[2:])

    def in_steps(self, call: NormCall) -> Tensor:
        merged = self._merged(call.x)
        y = finish(call._replace(norm=self._replace(taken=merged[2:])))
        self._track(call.x, merged)  # only now, as the arguments have been checked
        return y

    def forward(self, call: NormCall) -> Results:
        mean, variance, count = self.taken
        y = self.output(call, mean, variance)  # an op that a graph can hold
        return y, mean, variance, None, None, count

    def gradients(
        self, dy: Tensor, saved: Saved, activation: int, negative_slope: float, wanted: Wanted
    ) -> Gradients:
        """From this rank's batch."""
        compute = partial(self._gradients, activation, negative_slope, wanted[0])
        if torch.is_grad_enabled():
            return _NoSecondDerivative.apply(compute, dy, *saved)
        return compute(dy, *saved)

    def _gradients(
        self, activation: int, slope: float, needs_dx: bool, *tensors: Tensor
    ) -> Gradients:
        dy, x, scale, offset, side_input, slopes, mean, variance, y, forward_scale, count = tensors
        call = (x, scale, mean, variance, self.epsilon, self.channel_dim)
        tail = (slope, forward_scale, side_input, slopes)
        sums, dscale, doffset, dz, dslopes = call_below_autograd(
            _grad, dy, *call, True, offset, activation, *tail, y, True, True, True
        )
        dz = dy if y is None and side_input is None else dz
        if y is not None:
            dy, activation = dz, NO_ACTIVATION
        gathered = self._gather(sums)  # Even where dx is not needed: another rank's may be.
        dx = None
        if needs_dx:
            dx = call_below_autograd(
                _grad_apply, gathered, count, dy, *call, offset, activation, *tail
            )
        return dx, dscale, doffset, dz, dslopes


class _NoSecondDerivative(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that differentiating them raises.

    `once_differentiable` ties them to `dy` alone, and drops the derivative where that is constant.
    """

    @staticmethod
    def forward(ctx: object, compute: Callable[..., Gradients], *arguments: object) -> Gradients:
        return compute(*arguments)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> NoReturn:
        _refuse("has no second derivative")


def _fake_moments(x: Tensor, channel_dim: int) -> Tensor:
    return x.new_empty(1 + 2 * fake_statistics(x, channel_dim)[0].shape[0], dtype=torch.float64)


register_rules(_moments, _fake_moments)
register_rules(_merge, lambda x, dim, gathered: (*fake_statistics(x, dim), gathered.new_empty(())))
register_rules(_grad_apply, lambda sums, count, dy, x, *_: torch.empty_like(x))
for _op in _moments, _merge, _grad_apply:
    register_without_derivative(_op)
