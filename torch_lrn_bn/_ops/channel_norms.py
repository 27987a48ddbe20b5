"""Layer norm, RMS norm and GRN as kinds of norm. channel_norm_ops.py has the ops' rules.

They hand backward no statistics, as its kernel takes them again. So it keeps x alone.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .._compat import OpOverload
from .dispatch import call_below_autograd, ops
from .function import Gradients, Inputs, call_grad_op
from .norm.kind import Norm, NormCall, Results, Saved, Wanted
from .standard import call_op

_MOST_CHANNELS = 4096
_FEWEST_IN_A_SEQUENCE = {2: 1 << 20, 4: 1 << 22, 8: 1 << 22}  # by the bytes of an element


class ChannelNorm(Norm):
    __slots__ = ()
    name = "norm over channels"
    takes_side_input = False
    op: ClassVar[OpOverload]
    grad_op: ClassVar[OpOverload]

    def options(self, activation: int, negative_slope: float) -> Inputs:
        """The op's arguments after x, scale and offset."""
        return self.epsilon, self.channel_dim, activation, negative_slope, self.widens

    def _arguments(self, call: NormCall) -> Inputs:
        x, scale, offset, _, tail = call
        return x, scale, offset, *self.options(tail.activation, tail.negative_slope)

    def forward(self, call: NormCall) -> Results:
        return call_below_autograd(self.op, *self._arguments(call)), None, None, None, None, None

    def output(self, call: NormCall, mean: Tensor, variance: Tensor) -> Tensor:
        return self.forward(call)[0]

    def in_steps(self, call: NormCall) -> Tensor:
        return call_op(self.op, *self._arguments(call))

    def gradients(
        self, dy: Tensor, saved: Saved, activation: int, negative_slope: float, wanted: Wanted
    ) -> Gradients:
        x, scale, offset, _, _, _, _, _, forward_scale, _ = saved
        if forward_scale is not None:
            is_recorded = torch.is_grad_enabled()
            scale = forward_scale + (scale - scale.detach()) if is_recorded else forward_scale
        options = self.options(activation, negative_slope)
        return *call_grad_op(self.grad_op, dy, x, scale, offset, *options), None, None


class LayerNorm(ChannelNorm):
    __slots__ = ()
    name = "layer norm"
    op, grad_op = ops.fused_layer_norm.default, ops.fused_layer_norm_grad.default


class RmsNorm(ChannelNorm):
    __slots__ = ()
    name = "RMS norm"
    op, grad_op = ops.fused_rms_norm.default, ops.fused_rms_norm_grad.default
    clamps: ClassVar[bool] = False

    def options(self, activation: int, negative_slope: float) -> Inputs:
        return *super().options(activation, negative_slope), self.clamps


class ClampedRmsNorm(RmsNorm):
    """Its epsilon is the least mean square, and is not added."""

    __slots__ = ()
    name = "clamped RMS norm"
    clamps = True


def normalize_as_norm(eps: float, channel_dim: int, channels: int) -> tuple[Norm, float]:
    """`F.normalize` is this norm, times this number."""
    return ClampedRmsNorm(eps * eps / channels, channel_dim), channels**-0.5


class ResponseNorm(ChannelNorm):
    __slots__ = ()
    name = "GRN"
    takes_activation = False
    op, grad_op = ops.global_response_norm.default, ops.global_response_norm_grad.default

    def options(self, activation: int, negative_slope: float) -> Inputs:
        return self.epsilon, self.channel_dim, self.widens


def objection_to_taking(
    norm: Norm, shape: Sequence[int], x: Tensor, is_torchs_own: bool
) -> str | None:
    """Why a model's own spelling may be better. docs/contributing/benchmarks.md has the figures."""
    if shape[norm.channel_dim] > _MOST_CHANNELS and not isinstance(norm, ResponseNorm):
        return f"it reduces over more than {_MOST_CHANNELS} values"
    is_large = x.is_cpu and math.prod(shape) >= _FEWEST_IN_A_SEQUENCE[x.dtype.itemsize]
    if is_torchs_own and len(shape) <= 3 and not is_large:
        return "torch's own kernel is not known to be slower on such a sequence"
    return None
