"""Group and instance norm as kinds of norm. group_norm_ops.py has the ops' rules."""

from torch import Tensor

from .arguments import statistics_dtype
from .dispatch import call_below_autograd, call_native, ops
from .function import Gradients, Inputs, backward_is_differentiated
from .norm import running_stats
from .norm.axes import GroupAxes, attach_statistics
from .norm.kind import Norm, NormCall, Results, Saved, Wanted
from .norm.running_stats import UNTRACKED
from .standard import call_op

_op = ops.fused_group_norm.default
_output = ops._fused_group_norm_output.default
_grad = ops.fused_group_norm_grad.default


class GroupNorm(Norm):
    """Takes statistics over each of a sample's `num_groups` groups of channels."""

    __slots__ = ()
    name = "group norm"

    def _groups(self, x: Tensor) -> int:
        return self.num_groups

    def _track(self, x: Tensor, mean: Tensor, variance: Tensor) -> None:
        """It has no running statistics."""

    def axes(self, x: Tensor) -> GroupAxes:
        return GroupAxes(x, self.channel_dim, self._groups(x))

    def _arguments(self, call: NormCall) -> Inputs:
        x, scale, offset, _, (side_input, slopes, activation, slope, _) = call
        settings = (self.epsilon, self.channel_dim, side_input, activation, slope, slopes)
        return x, self._groups(x), scale, offset, *settings

    def forward(self, call: NormCall) -> Results:
        y, mean, variance = call_below_autograd(_op, *self._arguments(call), self.widens)
        self._track(call.x, mean, variance)
        return y, mean, variance, None, None, None

    def output(self, call: NormCall, mean: Tensor, variance: Tensor) -> Tensor:
        return call_native(_output, *self._arguments(call), mean, variance, self.widens)

    def in_steps(self, call: NormCall) -> Tensor:
        results = call_op(_op, *self._arguments(call), self.widens)
        self._track(call.x, results[1], results[2])
        return results[0]

    def gradients(
        self, dy: Tensor, saved: Saved, activation: int, negative_slope: float, wanted: Wanted
    ) -> Gradients:
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale, _ = saved
        call = call_below_autograd
        if backward_is_differentiated():
            call, (mean, variance) = call_native, attach_statistics(self.axes, x, mean, variance)
        norm = (x, self._groups(x), scale, mean, variance, self.epsilon, self.channel_dim, offset)
        tail = (side_input, activation, negative_slope, slopes, y, wanted[3], forward_scale)
        dx, dscale, doffset, dz, dslopes = call(_grad, dy, *norm, *tail, self.widens)
        return dx, dscale, doffset, dy if side_input is None and y is None else dz, dslopes


class InstanceNorm(GroupNorm):
    """Takes statistics over each channel of a sample, and may track their means."""

    __slots__ = ()
    name = "instance norm"

    def _groups(self, x: Tensor) -> int:
        return x.shape[self.channel_dim]

    def _track(self, x: Tensor, mean: Tensor, variance: Tensor) -> None:
        if self.tracking.mean is not None:
            count, dtype = x.numel() // mean.numel(), statistics_dtype(x)
            unbiased = variance.mean(0) * (count / (count - 1))
            running_stats.update(self.tracking, mean.mean(0).to(dtype), unbiased.to(dtype), None)

    def started(self, call: NormCall) -> Norm:
        """Its layers have checked their arguments."""
        if self.tracking.mean is None:
            return self
        self.forward(call._replace(x=call.x.detach(), scale=None, offset=None))
        return self._replace(tracking=UNTRACKED)
