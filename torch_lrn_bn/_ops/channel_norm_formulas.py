"""Layer norm, RMS norm and GRN in torch's own ops: their standard forms and higher derivatives.

A name that ends in `_dot` is a tangent. A grad op is the gradient of `sum(dy * y)`, so its Jacobian
by x, scale and offset is symmetric. Its own backward pass is therefore made of tangents too.
csrc/core/pixel.h and csrc/core/response.h explain the letters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .activations import ACTIVATIONS
from .arguments import statistics_dtype
from .channel_norms import ClampedRmsNorm, LayerNorm, ResponseNorm
from .norm.kind import NormCall
from .standard import cast, number

Dots = Sequence[Tensor | None]  # of x, scale and offset; None is zero
Three = tuple[Tensor, Tensor, Tensor]


class Formulas:
    """Results have the compute type."""

    def __init__(self, call: NormCall) -> None:
        self.norm, self.dtype = call.norm, statistics_dtype(call.x)
        self.x, self.dim = cast(call.x, self.dtype), call.norm.channel_dim % call.x.dim()
        self.others = [axis for axis in range(call.x.dim()) if axis != self.dim]
        self.epsilon = number(call.norm.epsilon, self.x)
        self.scale, self.offset = self.vector(call.scale, 1), self.vector(call.offset, 0)

    def vector(self, values: Tensor | None, if_missing: int = 0) -> Any:
        if values is None:
            return if_missing
        return cast(values, self.dtype).reshape(*values.shape, *[1] * (self.x.dim() - 1 - self.dim))

    def full(self, values: Tensor | None) -> Tensor:
        return torch.zeros_like(self.x) if values is None else cast(values, self.dtype)

    def dots(self, dots: Dots) -> Three:
        return self.full(dots[0]), self.vector(dots[1]), self.vector(dots[2])

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.dim, keepdim=True)

    def output(self) -> Tensor:
        raise NotImplementedError

    def output_tangent(self, dots: Dots) -> Tensor:
        raise NotImplementedError

    def gradients(self, dy: Tensor) -> Three:
        raise NotImplementedError

    def gradient_tangents(self, dy: Tensor, dy_dot: Tensor | None, dots: Dots) -> Three:
        raise NotImplementedError


class _Pixels(Formulas):
    def __init__(self, call: NormCall) -> None:
        super().__init__(call)
        self.activation, self.slope = ACTIVATIONS[call.tail.activation], call.tail.negative_slope
        # The second time takes off what a large mean's rounding has left.
        centered = self._centered(self._centered(self.x))
        spread, self.is_clamped = self.mean(centered * centered), None
        if isinstance(self.norm, ClampedRmsNorm):
            self.is_clamped = spread < self.epsilon
            self.s = torch.where(self.is_clamped, self.epsilon, spread).rsqrt()
        else:
            self.s = (spread + self.epsilon).rsqrt()
        self.n = centered * self.s
        self.z = self.n if call.scale is None else self.n * self.scale
        self.z = self.z if call.offset is None else self.z + self.offset

    def _centered(self, values: Tensor) -> Tensor:
        return values - self.mean(values) if isinstance(self.norm, LayerNorm) else values

    def _tilt(self, values: Tensor) -> Tensor:
        mean = self.mean(values)
        return mean if self.is_clamped is None else torch.where(self.is_clamped, 0.0, mean)

    def _through_norm(self, values: Tensor) -> Tensor:
        """Times the Jacobian of n, which is symmetric."""
        return self.s * (self._centered(values) - self.n * self._tilt(self.n * values))

    def _through_activation(self, values: Tensor) -> Tensor:
        return self.activation.gradient(values, self.z, self.slope)

    def output(self) -> Tensor:
        return self.activation.value(self.z, self.slope)

    def output_tangent(self, dots: Dots) -> Tensor:
        x_dot, scale_dot, offset_dot = self.dots(dots)
        z_dot = self._through_norm(x_dot) * self.scale + self.n * scale_dot + offset_dot
        return self._through_activation(z_dot)

    def gradients(self, dy: Tensor) -> Three:
        dz = self._through_activation(self.full(dy))
        dscale, doffset = (dz * self.n).sum(self.others), dz.sum(self.others)
        return self._through_norm(dz * self.scale), dscale, doffset

    def gradient_tangents(self, dy: Tensor, dy_dot: Tensor | None, dots: Dots) -> Three:
        (x_dot, scale_dot, offset_dot), n, dy = self.dots(dots), self.n, self.full(dy)
        n_dot = self._through_norm(x_dot)
        dz, dz_dot = self._through_activation(dy), self._through_activation(self.full(dy_dot))
        if self.activation.curvature is not None:
            z_dot = n_dot * self.scale + n * scale_dot + offset_dot
            dz_dot = dz_dot + dy * self.activation.curvature(self.z, self.slope) * z_dot
        g = dz * self.scale
        turning = n_dot * self._tilt(n * g) + n * self._tilt(n_dot * g)
        turning = turning + self._tilt(n * x_dot) * self._through_norm(g)
        dx_dot = self._through_norm(dz_dot * self.scale + dz * scale_dot) - self.s * turning
        return dx_dot, (dz_dot * n + dz * n_dot).sum(self.others), dz_dot.sum(self.others)


class _Responses(Formulas):
    def __init__(self, call: NormCall) -> None:
        super().__init__(call)
        squares = self._total(self.x * self.x)
        safe = torch.where(squares == 0, 1.0, squares)
        self.inverse_length = torch.where(squares == 0, 0.0, safe.rsqrt())
        length = squares * self.inverse_length
        self.m = self.mean(length) + self.epsilon
        self.r = length / self.m
        self.gain = 1 + self.scale * self.r

    def _total(self, values: Tensor) -> Tensor:
        """Over each sample's channel."""
        return values.sum(self.others[1:], keepdim=True) if self.others[1:] else values

    def _tangents(self, x_dot: Tensor, scale_dot: Tensor) -> Three:
        """Of the lengths, of r and of the gain."""
        length_dot = self._total(self.x * x_dot) * self.inverse_length
        r_dot = (length_dot - self.r * self.mean(length_dot)) / self.m
        return length_dot, r_dot, scale_dot * self.r + self.scale * r_dot

    def _h(self, p: Tensor) -> Tensor:
        return (self.scale * p - self.mean(self.scale * p * self.r)) / self.m

    def output(self) -> Tensor:
        return self.x * self.gain + self.offset

    def output_tangent(self, dots: Dots) -> Tensor:
        x_dot, scale_dot, offset_dot = self.dots(dots)
        return x_dot * self.gain + self.x * self._tangents(x_dot, scale_dot)[2] + offset_dot

    def gradients(self, dy: Tensor) -> Three:
        dy = self.full(dy)
        p = self._total(dy * self.x)
        dx = dy * self.gain + self.x * (self._h(p) * self.inverse_length)
        return dx, (p * self.r).sum(self.others), dy.sum(self.others)

    def gradient_tangents(self, dy: Tensor, dy_dot: Tensor | None, dots: Dots) -> Three:
        (x_dot, scale_dot, _), dy, dy_dot = self.dots(dots), self.full(dy), self.full(dy_dot)
        length_dot, r_dot, gain_dot = self._tangents(x_dot, scale_dot)
        p, p_dot = self._total(dy * self.x), self._total(dy_dot * self.x + dy * x_dot)
        h, weighted_dot = self._h(p), scale_dot * p + self.scale * p_dot
        mean_dot = self.mean(weighted_dot * self.r + self.scale * p * r_dot)
        h_dot = (weighted_dot - mean_dot - h * self.mean(length_dot)) / self.m
        slope = h * self.inverse_length
        slope_dot = (h_dot - slope * length_dot) * self.inverse_length
        dx_dot = dy_dot * self.gain + dy * gain_dot + x_dot * slope + self.x * slope_dot
        return dx_dot, (p_dot * self.r + p * r_dot).sum(self.others), dy_dot.sum(self.others)


def formulas_of(call: NormCall) -> Formulas:
    return (_Responses if isinstance(call.norm, ResponseNorm) else _Pixels)(call)
