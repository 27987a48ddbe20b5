"""Batch norm as a kind of norm.

An eager call is one native op. It can also be made in two halves that give the same bits: the
statistics, with every side effect, and then the output, which is pure arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import is_exporting, without_frame
from ..activations import NO_ACTIVATION
from ..arguments import statistics_dtype
from ..dispatch import (
    call_below_autograd,
    call_native,
    ops,
    register_vmap,
    registry,
    restore_out_of_memory,
)
from ..function import backward_is_differentiated
from ..norm import running_stats
from ..norm.call import counting_once, finish, fits
from ..norm.kind import NormCall, Results, Saved, Wanted
from ..norm.running_stats import UNTRACKED, Tracking
from ..norm.tail import NO_TAIL, Tail
from ..norm.terms import Terms, attach_statistics
from ..standard import call_op
from . import sync
from .mapping import map_as_channels

_layer = ops._fused_batch_norm_layer.default
_statistics = ops._batch_norm_statistics.default
_output = ops._fused_batch_norm_output.default
_grad = ops.fused_batch_norm_grad.default
_grad_with_choices = ops._fused_batch_norm_grad.default
_run_layer = without_frame(_layer)


class BatchNorm(NamedTuple):
    """See `Norm`."""

    epsilon: float
    channel_dim: int
    of_input: bool
    tracking: Tracking = UNTRACKED
    peers: sync.Peers | None = None
    groups: None = None
    taken: tuple[Any, ...] | None = None  # once started: mean, variance, and the peers' count

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype

    def forward(
        self, x: Tensor, scale: Tensor | None, offset: Tensor | None, tail: Tail
    ) -> Results:
        epsilon, dim, of_input, tracking, peers, _, taken = self
        if taken is not None:
            mean, variance, count = taken
            if peers is not None:  # which a graph may hold
                y = self.output(x, scale, offset, tail, mean, variance)
                return y, mean, variance, None, None, count
            of_input, tracking = False, Tracking(mean, variance)
        side, slopes, activation, slope, _ = tail
        try:
            return *_run_layer(
                x, scale, offset, side, epsilon, dim, activation, slope, of_input, *tracking, slopes
            ), None
        except RuntimeError as error:
            restore_out_of_memory(error)
            raise

    def unstarted(self) -> "BatchNorm":
        return self if self.taken is None else self._replace(taken=None)

    def output(
        self,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        tail: Tail,
        mean: Tensor,
        variance: Tensor,
    ) -> Tensor:
        side_input, slopes, activation, slope, _ = tail
        settings = (self.epsilon, self.channel_dim, activation, slope)
        return call_native(_output, x, scale, offset, side_input, *settings, mean, variance, slopes)

    def in_steps(self, call: NormCall) -> Tensor:
        x, scale, offset, _, (side_input, slopes, activation, slope, _) = call
        epsilon, dim, of_input, tracking, peers, _, _ = self
        if peers is not None:
            taken, track = sync.take_statistics(x, dim, tracking, peers)
            y = finish(call._replace(norm=self._replace(taken=taken)))
            track()  # only now, as the arguments have been checked
            return y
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

    def started(self, call: NormCall) -> "BatchNorm":
        x, scale, offset, _, _ = call
        epsilon, dim, of_input, tracking, peers, _, _ = self
        given = () if of_input else (tracking.mean, tracking.variance)
        if not (
            0 <= epsilon < float("inf") and all(fits(v, x, dim) for v in (scale, offset, *given))
        ):
            unmoved = self._replace(tracking=UNTRACKED) if of_input else self
            unmoved.forward(x, scale, offset, NO_TAIL)  # raises while no state has changed
        taken: tuple[Any, ...]
        if peers is not None:
            taken, track = sync.take_statistics(x, dim, tracking, peers)
            track()
        elif of_input:
            moved = counting_once(self).tracking
            taken = (*call_below_autograd(_statistics, x, dim, *moved), None)
        else:
            taken = (tracking.mean.clone(), tracking.variance.clone(), None)
        return BatchNorm(epsilon, dim, of_input, tracking, peers, None, taken)

    def gradients(
        self,
        dy: Tensor,
        saved: Saved,
        count: Tensor | None,
        activation: int,
        negative_slope: float,
        wanted: Wanted,
    ) -> tuple[Any, ...]:
        epsilon, dim, of_input, _, peers, _, _ = self
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale = saved
        of_x, of_scale, of_offset, of_side, _, of_statistics = wanted
        if peers is not None and count is not None:
            backward = sync.Backward(self, peers, count, activation, negative_slope, of_x)
            return sync.gradients(backward, dy, saved)
        if x is None:
            x = (dy if y is None else y).detach()  # gives its shape and layout, and is not read
        if of_statistics or backward_is_differentiated():
            saved = (x, *saved[1:])
            return self._differentiable(dy, saved, activation, negative_slope, of_statistics)
        forward = (offset, activation, negative_slope, forward_scale)
        args = (dy, x, scale, mean, variance, epsilon, dim, of_input, *forward)
        takes_sums = of_input or of_scale or of_offset
        has_third_tensor = y is not None or side_input is not None
        if takes_sums and not has_third_tensor and slopes is None:
            return *call_below_autograd(_grad, *args), dy, None, None
        dx, dscale, doffset, dz, dslopes = call_below_autograd(
            _grad_with_choices, *args, side_input, slopes, y, of_side, takes_sums
        )
        return dx, dscale, doffset, dz if has_third_tensor else dy, dslopes, None

    def _differentiable(
        self, dy: Tensor, saved: Saved, activation: int, slope: float, of_statistics: bool
    ) -> tuple[Any, ...]:
        """A backward pass that can be differentiated, and that reaches given statistics too."""
        epsilon, dim, of_input, *_ = self
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale = saved
        if of_input:
            mean, variance = attach_statistics(self, x, mean, variance)
        dslopes = None
        if y is not None or side_input is not None or slopes is not None:
            t = Terms(self, (*saved[:5], mean, variance, *saved[7:]), activation, slope)
            if slopes is not None:
                dslopes = t.as_vector(t.over_positions(t.where_it_leaks(t.load(dy) * t.z)), slopes)
            dy, activation = t.store(t.through_activation(t.load(dy))), NO_ACTIVATION
        # The statistics' gradients are made of the parameters', which must not be rounded yet.
        dtype = statistics_dtype(x)
        scale, offset = (v if v is None else v.to(dtype) for v in (scale, offset))
        forward = (offset, activation, slope, forward_scale)
        dx, dscale, doffset = _grad(dy, x, scale, mean, variance, epsilon, dim, of_input, *forward)
        dstatistics = None
        if of_statistics:
            inverse_std = (variance.to(dtype) + epsilon).rsqrt()
            gain = inverse_std if scale is None else scale * inverse_std
            dstatistics = (-gain * doffset, -0.5 * gain * inverse_std * dscale)
        return dx, dscale, doffset, dy, dslopes, dstatistics


# `LayerFunction` gives it its derivative, and torch's default kernel at this key only takes time.
registry.impl(_layer, torch.library.fallthrough_kernel, "Autograd")
register_vmap(_output, map_as_channels)
