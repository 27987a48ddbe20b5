"""Group norm as a kind of norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import statistics_dtype
from ..dispatch import call_below_autograd, call_native, ops, register_vmap
from ..function import backward_is_differentiated
from ..norm import running_stats
from ..norm.kind import NormCall, Results, Saved, Wanted
from ..norm.running_stats import UNTRACKED, Tracking
from ..norm.tail import Tail
from ..norm.terms import attach_statistics
from ..standard import call_op
from .mapping import map_as_samples

_op = ops.fused_group_norm.default
_output = ops._fused_group_norm_output.default
_grad = ops.fused_group_norm_grad.default


def _in_float32(*tensors: Any) -> list[Any]:
    return [tensor if tensor is None else tensor.float() for tensor in tensors]


class GroupNorm(NamedTuple):
    """See `Norm`. Only an instance norm tracks statistics."""

    epsilon: float
    channel_dim: int
    of_input: bool = True
    tracking: Tracking = UNTRACKED
    peers: None = None
    groups: int = 0
    widens: bool = False  # it works in float32, as under CUDA's autocast, but keeps x as it is

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return torch.float32 if self.widens else x.dtype

    def _arguments(
        self, x: Tensor, scale: Tensor | None, offset: Tensor | None, tail: Tail
    ) -> tuple[Any, ...]:
        epsilon, dim, _, _, _, groups, widens = self
        side_input, slopes, activation, slope, _ = tail
        if widens:
            x, scale, offset, slopes = _in_float32(x, scale, offset, slopes)
        groups = groups or x.shape[dim]
        return x, groups, scale, offset, epsilon, dim, side_input, activation, slope, slopes

    def _track(self, x: Tensor, mean: Tensor, variance: Tensor) -> None:
        count, dtype = x.numel() // mean.numel(), statistics_dtype(x)
        unbiased = variance.mean(0) * (count / (count - 1))
        running_stats.update(self.tracking, mean.mean(0).to(dtype), unbiased.to(dtype), None)

    def forward(
        self, x: Tensor, scale: Tensor | None, offset: Tensor | None, tail: Tail
    ) -> Results:
        y, mean, variance = call_below_autograd(_op, *self._arguments(x, scale, offset, tail))
        if self.tracking.mean is not None:
            self._track(x, mean, variance)
        return y, mean, variance, None, None, None

    def unstarted(self) -> "GroupNorm":
        return self

    def output(
        self,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        tail: Tail,
        mean: Tensor,
        variance: Tensor,
    ) -> Tensor:
        return call_native(_output, *self._arguments(x, scale, offset, tail), mean, variance)

    def in_steps(self, call: NormCall) -> Tensor:
        results = call_op(_op, *self._arguments(call.x, call.scale, call.offset, call.tail))
        if self.tracking.mean is not None:
            self._track(call.x, results[1], results[2])
        return results[0]

    def started(self, call: NormCall) -> "GroupNorm":
        """Its layers have checked their arguments."""
        if self.tracking.mean is None:
            return self
        self.forward(call.x.detach(), None, None, call.tail)
        return self._replace(tracking=UNTRACKED)

    def gradients(
        self,
        dy: Tensor,
        saved: Saved,
        count: Tensor | None,
        activation: int,
        negative_slope: float,
        wanted: Wanted,
    ) -> tuple[Any, ...]:
        epsilon, dim, _, _, _, groups, widens = self
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale = saved
        if widens:
            x, scale, offset, slopes, forward_scale = _in_float32(
                x, scale, offset, slopes, forward_scale
            )
        call = call_below_autograd
        if backward_is_differentiated():
            call, (mean, variance) = call_native, attach_statistics(self, x, mean, variance)
        norm = (x, groups or x.shape[dim], scale, mean, variance, epsilon, dim, offset)
        tail = (side_input, activation, negative_slope, slopes, y, wanted[3], forward_scale)
        dx, dscale, doffset, dz, dslopes = call(_grad, dy, *norm, *tail)
        return dx, dscale, doffset, dy if side_input is None and y is None else dz, dslopes, None


register_vmap(_output, map_as_samples)
