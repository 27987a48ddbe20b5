"""A norm's derivatives that have no kernel, in torch's ops: forward mode and higher orders.

With d = x - mean, s = rsqrt(variance + epsilon), f the activation, and n values to each mean:

    z = d * scale * s + offset + side_input       dz = dy * f'(z)
    a = sum(dz), b = sum(dz * d)                  over a channel's positions
    total = w * sum(scale * a)                    over the channels that share a mean;
    tilt = w * s^2 * sum(scale * b)               w = 1 / n for the input's own statistics, else 0
    dx = s * (scale * dz - total - d * tilt)
    dscale = b * s, doffset = a, dside = dz, dslopes = sum(dy * min(z, 0))

A name that ends in `_dot` is a tangent, and one in `_bar` a gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, NO_ACTIVATION
from ..function import Gradients
from .kind import Norm, NormCall, Saved
from .tail import Tail


class Terms:
    """One call's values. `z` is that before the activation; for a mask, y may stand for it."""

    def __init__(self, norm: Norm, saved: Saved, activation: int, negative_slope: float) -> None:
        x, scale, offset, side_input, slopes, mean, variance, y, forward_scale, _ = saved
        x = x.to(norm.output_dtype(x))
        axes = self.axes = norm.axes(x)
        self.norm, self.activation = norm, ACTIVATIONS[activation]
        self.slopes = None if slopes is None else axes.vector(slopes)
        self.negative_slope = negative_slope
        mean, variance = (
            vector if vector.dtype == torch.float64 else vector.to(axes.dtype)
            for vector in (mean, variance)
        )
        self.scale = axes.vector(None) + 1 if scale is None else axes.vector(scale)
        self.z = self.centered = axes.center(x, mean)
        # An empty batch has NaN statistics, which must not reach its gradients of 0.
        padded = (variance if x.numel() != 0 else variance.nan_to_num(1.0)) + norm.epsilon
        self.inverse_std = axes.statistic(padded.rsqrt().to(axes.dtype))
        self.gain = self.scale * self.inverse_std
        if y is not None:
            self.z = axes.load(y)
        elif activation != NO_ACTIVATION:
            scale = scale if forward_scale is None else forward_scale
            self.z = self._kernels_z(x, scale, offset, side_input, mean, variance)
            if self.activation.curvature is not None or slopes is not None:
                z = self.centered * self.gain + axes.vector(offset) + axes.load(side_input)
                self.z = self.z + (z - z.detach())

    def _kernels_z(self, *tensors: Tensor | None) -> Tensor:
        """At a kink it must be the kernels' value, to the bit."""
        x, scale, offset, side, mean, variance = (t if t is None else t.detach() for t in tensors)
        assert x is not None and mean is not None and variance is not None
        scale, offset, side = (
            t if t is None else t.to(self.axes.dtype) for t in (scale, offset, side)
        )
        call = NormCall(x.to(self.axes.dtype), scale, offset, self.norm, Tail(side))
        return self.axes.load(self.norm.output(call, mean, variance))

    def statistic_or_zero(self, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return torch.zeros_like(self.inverse_std)
        return self.axes.statistic(tensor.to(self.axes.dtype))

    def through_activation(self, values: Tensor) -> Tensor:
        if self.slopes is not None:
            return torch.where(self.z > 0, values, values * self.slopes)
        if self.activation.code == LEAKY_RELU:  # with no tensor of slopes beside the result
            return torch.ops.aten.leaky_relu_backward(values, self.z, self.negative_slope, False)
        return self.activation.gradient(values, self.z, self.negative_slope)

    def where_it_leaks(self, values: Tensor) -> Tensor:
        return torch.where(self.z > 0, 0.0, values)

    def curvature(self) -> Tensor | None:
        formula = self.activation.curvature
        return None if formula is None else formula(self.z, self.negative_slope)

    def output_tangent(self, dots: Saved) -> Tensor:
        """`dots` are the tangents of what was saved, with None for none."""
        x_dot, scale_dot, offset_dot, side_dot, slopes_dot, mean_dot, variance_dot, *_ = dots
        axes = self.axes
        x_dot, s = axes.load(x_dot), self.inverse_std
        if self.norm.of_input:
            mean_dot = axes.average(x_dot)
            variance_dot = 2 * axes.average(self.centered * (x_dot - mean_dot))
        else:
            mean_dot, variance_dot = map(self.statistic_or_zero, (mean_dot, variance_dot))
        gain_dot = (axes.vector(scale_dot) - 0.5 * self.scale * s * s * variance_dot) * s
        z_dot = (x_dot - mean_dot) * self.gain + self.centered * gain_dot + axes.vector(offset_dot)
        y_dot = self.through_activation(z_dot + axes.load(side_dot))
        if slopes_dot is not None:
            y_dot = y_dot + self.where_it_leaks(self.z) * axes.vector(slopes_dot)
        return axes.store(y_dot)


class GradTerms(Terms):
    def __init__(
        self, norm: Norm, dy: Tensor, saved: Saved, activation: int, negative_slope: float
    ) -> None:
        super().__init__(norm, saved, activation, negative_slope)
        self.saved, self.dy = saved, self.axes.load(dy)
        self.dz = self.through_activation(self.dy)
        self.a, self.b = (
            self.axes.over_positions(self.dz),
            self.axes.over_positions(self.dz * self.centered),
        )
        self.total, self.moment = self._share(self.scale * self.a), self._share(self.scale * self.b)
        self.tilt = self.inverse_std.square() * self.moment

    def _share(self, sums: Tensor) -> Tensor:
        """w * sum(...). Given statistics keep a NaN of one value from the others."""
        sums = self.axes.over_group(sums)
        return sums / self.axes.count if self.norm.of_input else torch.zeros_like(sums)

    def input_gradients(self, bars: Sequence[Tensor | None]) -> Gradients:
        """Of dy and of what was saved, given those of dx, dscale, doffset, dside and dslopes.

        It lets go of each term after its last use, as this decides a gradient penalty's peak.
        """
        _, scale, offset, side_input, slopes, mean, variance, *_ = self.saved
        axes, d, dz, s = self.axes, self.centered, self.dz, self.inverse_std
        dx_bar, dscale_bar, doffset_bar = axes.load(bars[0]), *map(axes.vector, bars[1:3])
        dside_bar, dslopes_bar = bars[3:]
        p, q = axes.over_positions(dx_bar), axes.over_positions(dx_bar * d)
        r = axes.over_positions(dx_bar * dz)
        total_bar, moment_bar = -s * self._share(p), -s * s * s * self._share(q)
        s_bar = axes.over_group(
            self.scale * r - self.total * p - 3 * self.tilt * q + dscale_bar * self.b
        )
        scale_bar = s * r + total_bar * self.a + moment_bar * self.b
        a_bar, b_bar = (
            self.scale * total_bar + doffset_bar,
            self.scale * moment_bar + dscale_bar * s,
        )
        dz_bar = torch.addcmul(a_bar, d, b_bar)
        if self.activation.curvature is None and slopes is None:
            del d, self.centered
        dz_bar = torch.addcmul(dz_bar, dx_bar, self.gain)
        if dside_bar is not None:
            dz_bar = dz_bar + axes.load(dside_bar)
        dy_bar, z_bar, slopes_bar = self.through_activation(dz_bar), None, None
        if (curvature := self.curvature()) is not None:
            z_bar = dz_bar * self.dy * curvature
        if slopes is not None:
            leaking = self.where_it_leaks(self.dy)
            slopes_bar = axes.as_vector(axes.over_positions(dz_bar * leaking), slopes)
            z_bar = leaking * axes.vector(dslopes_bar)
            dy_bar = dy_bar + self.where_it_leaks(self.z) * axes.vector(dslopes_bar)
        del dz_bar, self.z
        d_bar, offset_bar = torch.addcmul(dz * b_bar, dx_bar, -s * self.tilt), torch.zeros_like(p)
        if z_bar is not None:
            gain_bar, offset_bar = axes.over_positions(z_bar * d), axes.over_positions(z_bar)
            d_bar, scale_bar = torch.addcmul(d_bar, z_bar, self.gain), scale_bar + gain_bar * s
            s_bar = s_bar + axes.over_group(gain_bar * self.scale)
        return (
            axes.store(dy_bar),
            axes.store(d_bar),
            axes.as_vector(scale_bar, scale),
            axes.as_vector(offset_bar, offset),
            None
            if side_input is None
            else axes.store(torch.zeros_like(dz) if z_bar is None else z_bar),
            slopes_bar,
            -axes.over_group(axes.over_positions(d_bar)).reshape(mean.shape),
            (-0.5 * s * s * s * s_bar).reshape(variance.shape),
        )

    def output_tangents(self, dy_dot: Tensor | None, dots: Saved) -> Gradients:
        """Of dx, dscale, doffset, dside and dslopes, given those of dy and of what was saved."""
        _, scale, offset, _, slopes, *_ = self.saved
        x_dot, scale_dot, offset_dot, side_dot, slopes_dot, mean_dot, variance_dot, *_ = dots
        axes, d, dz, s = self.axes, self.centered, self.dz, self.inverse_std
        dy_dot, scale_dot = axes.load(dy_dot), axes.vector(scale_dot)
        d_dot = axes.load(x_dot) - self.statistic_or_zero(mean_dot)
        s_dot = -0.5 * s * s * s * self.statistic_or_zero(variance_dot)
        gain_dot = scale_dot * s + self.scale * s_dot
        z_dot = d_dot * self.gain + d * gain_dot + axes.vector(offset_dot) + axes.load(side_dot)
        dz_dot, dslopes_dot = self.through_activation(dy_dot), None
        if (curvature := self.curvature()) is not None:
            dz_dot = dz_dot + self.dy * curvature * z_dot
        if slopes is not None:
            dz_dot = dz_dot + self.where_it_leaks(self.dy) * axes.vector(slopes_dot)
            leaks_dot = self.where_it_leaks(dy_dot * self.z + self.dy * z_dot)
            dslopes_dot = axes.as_vector(axes.over_positions(leaks_dot), slopes)
        a_dot, b_dot = axes.over_positions(dz_dot), axes.over_positions(dz_dot * d + dz * d_dot)
        total_dot = self._share(scale_dot * self.a + self.scale * a_dot)
        moment_dot = self._share(scale_dot * self.b + self.scale * b_dot)
        tilt_dot = s * (2 * s_dot * self.moment + s * moment_dot)
        dx_dot = gain_dot * dz + self.gain * dz_dot - s_dot * (self.total + d * self.tilt)
        dx_dot = dx_dot - s * (total_dot + d_dot * self.tilt + d * tilt_dot)
        return (
            axes.store(dx_dot),
            axes.as_vector(b_dot * s + self.b * s_dot, scale),
            axes.as_vector(a_dot, offset),
            axes.store(dz_dot),
            dslopes_dot,
        )
