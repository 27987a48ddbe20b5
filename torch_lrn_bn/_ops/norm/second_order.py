"""The derivatives of a norm's grad op, as the plain function of its arguments.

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
from typing import Any

import torch
from torch import Tensor

from .kind import SAVED, Norm, Saved
from .terms import Terms


class GradTerms(Terms):
    def __init__(
        self, norm: Norm, dy: Tensor, saved: Saved, activation: int, negative_slope: float
    ) -> None:
        super().__init__(norm, saved, activation, negative_slope)
        self.saved, self.dy = saved, self.load(dy)
        self.dz = self.through_activation(self.dy)
        self.a, self.b = self.over_positions(self.dz), self.over_positions(self.dz * self.centered)
        self.total, self.moment = self._share(self.scale * self.a), self._share(self.scale * self.b)
        self.tilt = self.inverse_std.square() * self.moment

    def _share(self, sums: Tensor) -> Tensor:
        """w * sum(...). Given statistics keep a NaN of one value from the others."""
        sums = self.over_group(sums)
        return sums / self.count if self.norm.of_input else torch.zeros_like(sums)

    def input_gradients(self, bars: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """Of dy and of what was saved, given those of dx, dscale, doffset, dside and dslopes.

        It lets go of each term after its last use, as this decides a gradient penalty's peak.
        """
        _, scale, offset, side_input, slopes, mean, variance, *_ = self.saved
        dx_bar, dscale_bar, doffset_bar = self.load(bars[0]), *map(self.vector, bars[1:3])
        dside_bar, dslopes_bar = bars[3:]
        d, dz, s = self.centered, self.dz, self.inverse_std
        p, q = self.over_positions(dx_bar), self.over_positions(dx_bar * d)
        r = self.over_positions(dx_bar * dz)
        total_bar, moment_bar = -s * self._share(p), -s * s * s * self._share(q)
        s_bar = self.over_group(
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
            dz_bar = dz_bar + self.load(dside_bar)
        dy_bar, z_bar, slopes_bar = self.through_activation(dz_bar), None, None
        if (curvature := self.curvature()) is not None:
            z_bar = dz_bar * self.dy * curvature
        if slopes is not None:
            leaking = self.where_it_leaks(self.dy)
            slopes_bar = self.as_vector(self.over_positions(dz_bar * leaking), slopes)
            z_bar = leaking * self.vector(dslopes_bar)
            dy_bar = dy_bar + self.where_it_leaks(self.z) * self.vector(dslopes_bar)
        del dz_bar, self.z
        d_bar, offset_bar = torch.addcmul(dz * b_bar, dx_bar, -s * self.tilt), torch.zeros_like(p)
        if z_bar is not None:
            gain_bar, offset_bar = self.over_positions(z_bar * d), self.over_positions(z_bar)
            d_bar, scale_bar = torch.addcmul(d_bar, z_bar, self.gain), scale_bar + gain_bar * s
            s_bar = s_bar + self.over_group(gain_bar * self.scale)
        return (
            self.store(dy_bar),
            self.store(d_bar),
            self.as_vector(scale_bar, scale),
            self.as_vector(offset_bar, offset),
            None
            if side_input is None
            else self.store(torch.zeros_like(dz) if z_bar is None else z_bar),
            slopes_bar,
            -self.over_group(self.over_positions(d_bar)).reshape(mean.shape),
            (-0.5 * s * s * s * s_bar).reshape(variance.shape),
            None,
            None,
        )

    def output_tangents(self, dy_dot: Tensor | None, dots: Saved) -> tuple[Tensor | None, ...]:
        """Of dx, dscale, doffset, dside and dslopes, given those of dy and of what was saved."""
        _, scale, offset, _, slopes, *_ = self.saved
        x_dot, scale_dot, offset_dot, side_dot, slopes_dot, mean_dot, variance_dot, *_ = dots
        d, dz, s = self.centered, self.dz, self.inverse_std
        dy_dot, scale_dot = self.load(dy_dot), self.vector(scale_dot)
        d_dot = self.load(x_dot) - self.statistic_or_zero(mean_dot)
        s_dot = -0.5 * s * s * s * self.statistic_or_zero(variance_dot)
        gain_dot = scale_dot * s + self.scale * s_dot
        z_dot = d_dot * self.gain + d * gain_dot + self.vector(offset_dot) + self.load(side_dot)
        dz_dot, dslopes_dot = self.through_activation(dy_dot), None
        if (curvature := self.curvature()) is not None:
            dz_dot = dz_dot + self.dy * curvature * z_dot
        if slopes is not None:
            dz_dot = dz_dot + self.where_it_leaks(self.dy) * self.vector(slopes_dot)
            leaks_dot = self.where_it_leaks(dy_dot * self.z + self.dy * z_dot)
            dslopes_dot = self.as_vector(self.over_positions(leaks_dot), slopes)
        a_dot, b_dot = self.over_positions(dz_dot), self.over_positions(dz_dot * d + dz * d_dot)
        total_dot = self._share(scale_dot * self.a + self.scale * a_dot)
        moment_dot = self._share(scale_dot * self.b + self.scale * b_dot)
        tilt_dot = s * (2 * s_dot * self.moment + s * moment_dot)
        dx_dot = gain_dot * dz + self.gain * dz_dot - s_dot * (self.total + d * self.tilt)
        dx_dot = dx_dot - s * (total_dot + d_dot * self.tilt + d * tilt_dot)
        return (
            self.store(dx_dot),
            self.as_vector(b_dot * s + self.b * s_dot, scale),
            self.as_vector(a_dot, offset),
            self.store(dz_dot),
            dslopes_dot,
        )


def save_inputs(ctx: Any, inputs: Sequence[object]) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.numbers = [None if isinstance(value, Tensor) else value for value in inputs]


def saved_inputs(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
    return [number if tensor is None else tensor for tensor, number in pairs]


def by_name(
    ctx: Any, arguments: Sequence[str], bars: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """`input_gradients`, in the order of an op's arguments."""
    named = dict(zip(("y_backprop", *SAVED), bars, strict=True))
    needed = zip(arguments, ctx.needs_input_grad, strict=False)
    return tuple(named[name] if is_needed else None for name, is_needed in needed)


def like_outputs(dots: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A result that was not computed is empty."""
    return tuple(
        torch.zeros_like(output)
        if dot is None or dot.shape != output.shape
        else dot.to(output.dtype)
        for dot, output in zip(dots, outputs, strict=False)
    )
