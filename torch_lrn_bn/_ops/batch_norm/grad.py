"""fused_batch_norm_grad, and its derivatives as the plain function of its arguments.

With d = x - mean, s = rsqrt(variance + epsilon), f the activation and n values a channel:

    z = d * scale * s + offset        dz = y_backprop * f'(z)
    total = sum(dz)        offset_backprop = total
    moment = sum(dz * d)   scale_backprop = moment * s
    residual = dz - w * (total + d * s^2 * moment)     w = 1 / n in training, else 0
    x_backprop = scale * s * residual

A name that ends in `_dot` is a tangent, and one in `_bar` a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ..._arguments import statistics_dtype
from ..checks import Checks
from ..dispatch import ops, register_fake, register_vmap
from ..function import Gradients, OpFunction, register, register_without_derivative
from .arguments import GradArguments
from .mapping import map_as_channels
from .terms import Terms, channel_sum


class _GradTerms(Terms):
    def __init__(self, a: GradArguments) -> None:
        super().__init__(a.x, a.scale, a.mean, a.variance, a.settings)
        self.find_z(a.offset, None, None)
        self.is_training = a.is_training
        self.dy = self.load(a.y_backprop)
        self.dz = self.residual = self.through_activation(self.dy)
        self.moment = channel_sum(self.dz * self.centered)
        if a.is_training:
            self.slope = self.inverse_std.square() * self.moment / self.count
            self.residual = self.dz - channel_sum(self.dz) / self.count - self.centered * self.slope


class FusedBatchNormGradFunction(OpFunction):
    _op = ops.fused_batch_norm_grad.default

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        a = GradArguments(*inputs)
        ctx.save_for_backward(a.y_backprop, a.x, a.scale, a.mean, a.variance, a.offset)
        ctx.rest = [None if isinstance(value, Tensor) else value for value in a]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        names = ("y_backprop", "x", "scale", "mean", "variance", "offset")
        saved = dict(zip(names, ctx.saved_tensors, strict=True))
        t = _GradTerms(GradArguments(*ctx.rest)._replace(**saved))
        dx_bar, dscale_bar, total_bar = grads
        dx_bar, dscale_bar, total_bar = t.load(dx_bar), t.vector(dscale_bar), t.vector(total_bar)
        s = t.inverse_std
        residual_bar = dx_bar * (t.scale * s)
        gain_bar = channel_sum(dx_bar * t.residual)
        moment_bar = dscale_bar * s
        s_bar = dscale_bar * t.moment
        if t.is_training:
            slope_bar = -channel_sum(residual_bar * t.centered)
            total_bar = total_bar - channel_sum(residual_bar) / t.count
            moment_bar = moment_bar + slope_bar * s * s / t.count
            s_bar = s_bar + 2 * slope_bar * s * t.moment / t.count
        centered_bar = moment_bar * t.dz
        if t.is_training:
            centered_bar = centered_bar - residual_bar * t.slope
        dz_bar = residual_bar + total_bar + moment_bar * t.centered
        offset_bar = t.vector(None)
        if (curvature := t.curvature()) is not None:
            z_bar = dz_bar * t.dy * curvature
            centered_bar = centered_bar + z_bar * (t.scale * s)
            gain_bar, offset_bar = gain_bar + channel_sum(z_bar * t.centered), channel_sum(z_bar)
        bars = {
            "y_backprop": t.store(t.through_activation(dz_bar)),
            "x": t.store(centered_bar),
            "scale": gain_bar * s,
            "mean": -channel_sum(centered_bar),
            "variance": -0.5 * s * s * s * (s_bar + gain_bar * t.scale),
            "offset": offset_bar,
        }
        needed = zip(GradArguments._fields, ctx.needs_input_grad, strict=False)
        return tuple(bars[name] if is_needed else None for name, is_needed in needed)

    @staticmethod
    def _tangents(
        inputs: tuple[Any, ...], output: tuple[Tensor, ...], tangents: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        t, dot = _GradTerms(GradArguments(*inputs)), GradArguments(*tangents)
        _, scale_backprop, offset_backprop = output
        s = t.inverse_std
        centered_dot = t.load(dot.x) - t.vector(dot.mean)
        s_dot = -0.5 * s * s * s * t.vector(dot.variance)
        gain_dot = t.vector(dot.scale) * s + t.scale * s_dot
        dz_dot = t.through_activation(t.load(dot.y_backprop))
        if (curvature := t.curvature()) is not None:
            z_dot = centered_dot * (t.scale * s) + t.centered * gain_dot + t.vector(dot.offset)
            dz_dot = dz_dot + t.dy * curvature * z_dot
        residual_dot = dz_dot
        total_dot = channel_sum(dz_dot)
        moment_dot = channel_sum(dz_dot * t.centered + t.dz * centered_dot)
        if t.is_training:
            slope_dot = s * (2 * s_dot * t.moment + s * moment_dot) / t.count
            correction_dot = centered_dot * t.slope + t.centered * slope_dot
            residual_dot = dz_dot - total_dot / t.count - correction_dot
        return (
            t.store(gain_dot * t.residual + t.scale * s * residual_dot),
            (moment_dot * s + t.moment * s_dot).to(scale_backprop.dtype),
            total_dot.to(offset_backprop.dtype),
        )


def fake_gradients(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    channel_dim: int,
    is_training: bool,
    offset: Tensor | None,
    activation: int,
    y: Tensor | None = None,
    parameter_grads: bool = True,
    negative_slope: float = 0.0,
    side_input: Tensor | None = None,
    side_grad: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    checks = Checks("fused_batch_norm_grad", "x", x, channel_dim)
    checks.like_main(y_backprop=dy, y=y, side_input=side_input)
    checks.channel_vectors(scale=scale, offset=offset)
    checks.channel_vectors(torch.float64, reserve_space_1=mean, reserve_space_2=variance)
    checks.batch_norm_options(epsilon, activation, negative_slope)
    length = checks.channels if is_training or parameter_grads else 0
    dscale = x.new_empty(length, dtype=statistics_dtype(x) if scale is None else scale.dtype)
    doffset = x.new_empty(length, dtype=(dscale if offset is None else offset).dtype)
    has_dz = side_grad and (y is not None or side_input is not None)
    return torch.empty_like(x), dscale, doffset, torch.empty_like(x) if has_dz else x.new_empty(0)


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    *shared, negative_slope = arguments
    return fake_gradients(*shared, negative_slope=negative_slope)[:3]  # type: ignore[misc]


register(FusedBatchNormGradFunction)
register_fake(ops.fused_batch_norm_grad.default, _fake)
register_vmap(ops.fused_batch_norm_grad.default, map_as_channels)
register_without_derivative(ops._fused_batch_norm_grad.default)
register_fake(ops._fused_batch_norm_grad.default, fake_gradients)
