"""The terms of LRN's formulas, in differentiable torch operations.

With W the sum over a channel's window and W' the sum over the windows that hold a channel:

    N = bias + alpha * W(x^2)      y = x * N^-beta
    lrn_grad = g * N^-beta - 2 * alpha * beta * x * W'(g * y / N)

A name that ends in `_dot` is a tangent, and one in `_bar` a gradient.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..algebra import channels_last, restore


class Options(NamedTuple):
    """The arguments of both ops that follow their tensors."""

    depth_radius: int
    bias: float
    alpha: float
    beta: float
    channel_dim: int
    radius_after: int | None

    @property
    def after(self) -> int:
        return self.depth_radius if self.radius_after is None else self.radius_after


def options_of_torchs(size: int, alpha: float, beta: float, k: float) -> tuple[Any, ...]:
    """What `torch.nn.functional.local_response_norm` means by its arguments."""
    return size // 2, k, alpha / size, beta, 1, (size - 1) // 2


def window_sum(x: Tensor, before: int, after: int, axis: int) -> Tensor:
    """Adds one run of channels for each bit of the window's size: few ops, and no subtraction."""

    def part(runs: Tensor, start: int, end: int) -> Tensor:
        if start == end == 0:
            return runs
        return runs[(slice(None),) * axis + (slice(start, end or None),)]

    size = before + after + 1
    runs = F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (before, after))
    parts, start, width = [], 0, 1
    while start < size:
        if size & width:
            parts.append(part(runs, start, start + width - size))
            start += width
        if start < size:
            runs, width = part(runs, 0, -width) + part(runs, width, 0), 2 * width
    return sum(parts[1:], parts[0])


class Terms:
    """The terms of the formulas at one input, with channels on the last axis."""

    def __init__(self, x: Tensor, y: Tensor | None, options: Options) -> None:
        self.alpha, self.beta, self.channel_dim = options.alpha, options.beta, options.channel_dim
        last = max(x.shape[self.channel_dim] - 1, 0)
        self.before, self.after = min(options.depth_radius, last), min(options.after, last)
        self.input = x
        self.x = self.load(x)
        self.norm = options.bias + self.alpha * self.window(self.x * self.x)
        self.power = self.norm.pow(-self.beta)
        self.y = self.x * self.power if y is None else self.load(y)
        self.coupling = -2 * self.alpha * self.beta

    def load(self, tensor: Tensor | None) -> Tensor:
        return channels_last(tensor, self.input, self.channel_dim)

    def store(self, tensor: Tensor) -> Tensor:
        return restore(tensor, self.input, self.channel_dim)

    def window(self, values: Tensor) -> Tensor:
        return window_sum(values, self.before, self.after, values.dim() - 1)

    def mirrored_window(self, values: Tensor) -> Tensor:
        return window_sum(values, self.after, self.before, values.dim() - 1)

    def log_norm_dot(self, x_dot: Tensor) -> Tensor:
        return 2 * self.alpha * self.window(self.x * x_dot) / self.norm

    def y_dot(self, x_dot: Tensor) -> Tensor:
        return x_dot * self.power - self.beta * self.y * self.log_norm_dot(x_dot)
