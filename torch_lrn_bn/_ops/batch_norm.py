"""Batch norm as a kind of norm: the calls that layers make. batch_norm_ops.py has the ops' rules.

An eager call is one native op. It can also be made in two halves that give the same bits: the
statistics, with every side effect, and then the output, which is pure arithmetic.
"""

import torch
from torch import Tensor

from .._compat import is_exporting, without_frame
from .activations import NO_ACTIVATION
from .arguments import statistics_dtype
from .dispatch import call_below_autograd, call_native, ops, restore_out_of_memory
from .function import Gradients, backward_is_differentiated
from .norm import running_stats
from .norm.axes import Axes, attach_statistics
from .norm.call import counting_once
from .norm.kind import Norm, NormCall, Results, Saved, Wanted
from .norm.running_stats import Tracking
from .norm.terms import Terms
from .standard import call_op

_layer = without_frame(ops._fused_batch_norm_layer.default)
_statistics = ops._batch_norm_statistics.default
OUTPUT = ops._fused_batch_norm_output.default
_grad = ops.fused_batch_norm_grad.default
_grad_with_choices = ops._fused_batch_norm_grad.default


class BatchNorm(Norm):
    """Takes each channel's statistics over the whole batch."""

    __slots__ = ()
    name = "batch norm"

    def axes(self, x: Tensor) -> Axes:
        return Axes(x, self.channel_dim)

    def forward(self, call: NormCall) -> Results:
        epsilon, dim, of_input, tracking, _, _, _, taken = self
        if taken is not None:
            of_input, tracking = False, Tracking(*taken)
        x, scale, offset, _, (side, slopes, activation, slope, _) = call
        try:
            return *_layer(
                x, scale, offset, side, epsilon, dim, activation, slope, of_input, *tracking, slopes
            ), None
        except RuntimeError as error:
            restore_out_of_memory(error)
            raise

    def output(self, call: NormCall, mean: Tensor, variance: Tensor) -> Tensor:
        x, scale, offset, _, (side_input, slopes, activation, slope, _) = call
        settings = (self.epsilon, self.channel_dim, activation, slope)
        return call_native(OUTPUT, x, scale, offset, side_input, *settings, mean, variance, slopes)

    def in_steps(self, call: NormCall) -> Tensor:
        x, scale, offset, _, (side_input, slopes, activation, slope, _) = call
        epsilon, dim, of_input, tracking = (
            self.epsilon,
            self.channel_dim,
            self.of_input,
            self.tracking,
        )
        given = (None, None) if of_input else (tracking.mean, tracking.variance)
        options = (epsilon, dim, of_input, 1.0, side_input, activation, slope, False, slopes)
        results = call_op(ops.fused_batch_norm.default, x, scale, offset, *given, *options)
        # Indexed, because an fx proxy cannot be iterated.
        y, mean, unbiased, _, biased = (results[index] for index in range(5))
        if of_input and tracking.mean is not None:
            # An exported program may be given an empty batch later.
            count = x.new_full((), x.numel(), dtype=torch.float64) if is_exporting() else None
            if count is not None or not isinstance(x, Tensor) or x.numel() != 0:
                running_stats.update(tracking, mean, biased if tracking.biased else unbiased, count)
        return y

    def started(self, call: NormCall) -> Norm:
        if not self.of_input:
            # On no samples, the op only checks its arguments and copies the statistics.
            return self._replace(taken=self.forward(call._replace(x=call.x.detach()[:0]))[1:3])
        settings = (self.epsilon, self.channel_dim, *counting_once(self).tracking)
        return self._replace(taken=call_below_autograd(_statistics, *call[:3], *settings))

    def gradients(
        self, dy: Tensor, saved: Saved, activation: int, negative_slope: float, wanted: Wanted
    ) -> Gradients:
        epsilon, dim, of_input, _, _, _, _, _ = self
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale, _ = saved
        _, of_scale, of_offset, of_side, _, of_statistics = wanted
        if x is None:
            x = (dy if y is None else y).detach()  # gives its shape and layout, and is not read
        if of_statistics or backward_is_differentiated():
            saved = (x, *saved[1:])
            return self._differentiable(dy, saved, activation, negative_slope, of_statistics)
        args: Saved = (dy, x, scale, mean, variance, epsilon, dim, of_input)
        args += (offset, activation, negative_slope, forward_scale)
        takes_sums = of_input or of_scale or of_offset
        has_third_tensor = y is not None or side_input is not None
        if takes_sums and not has_third_tensor and slopes is None:
            return *call_below_autograd(_grad, *args), dy, None
        dx, dscale, doffset, dz, dslopes = call_below_autograd(
            _grad_with_choices, *args, side_input, slopes, y, of_side, takes_sums
        )
        return dx, dscale, doffset, dz if has_third_tensor else dy, dslopes

    def _differentiable(
        self, dy: Tensor, saved: Saved, activation: int, slope: float, of_statistics: bool
    ) -> Gradients:
        """A backward pass that can be differentiated, and that reaches given statistics too."""
        epsilon, dim, of_input, *_ = self
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale, _ = saved
        if of_input:
            mean, variance = attach_statistics(self.axes, x, mean, variance)
        dslopes = None
        if y is not None or side_input is not None or slopes is not None:
            t = Terms(self, (*saved[:5], mean, variance, *saved[7:]), activation, slope)
            if slopes is not None:
                leaks = t.where_it_leaks(t.axes.load(dy) * t.z)
                dslopes = t.axes.as_vector(t.axes.over_positions(leaks), slopes)
            dy, activation = t.axes.store(t.through_activation(t.axes.load(dy))), NO_ACTIVATION
        # The statistics' gradients are made of the parameters', which must not be rounded yet.
        dtype = statistics_dtype(x)
        scale, offset = (v if v is None else v.to(dtype) for v in (scale, offset))
        forward = (offset, activation, slope, forward_scale)
        dx, dscale, doffset = _grad(dy, x, scale, mean, variance, epsilon, dim, of_input, *forward)
        if not of_statistics:
            return dx, dscale, doffset, dy, dslopes
        inverse_std = (variance.to(dtype) + epsilon).rsqrt()
        gain = inverse_std if scale is None else scale * inverse_std
        return dx, dscale, doffset, dy, dslopes, -gain * doffset, -0.5 * gain * inverse_std * dscale
