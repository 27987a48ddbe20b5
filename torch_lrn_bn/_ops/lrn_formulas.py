"""LRN in torch's own ops: the terms of its derivatives, its standard forms and its ONNX node.

With W the sum over a channel's window and W' the sum over the windows that hold a channel:

    N = bias + alpha * W(x^2)      y = x * N^-beta
    lrn_grad = g * N^-beta - 2 * alpha * beta * x * W'(g * y / N)

A name that ends in `_dot` is a tangent, and one in `_bar` a gradient.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import is_jit_tracing
from .norm.axes import Axes
from .standard import channels_first, like_input, number

# The channels are padded by the radius, so wider windows are first cut to the channels.
_WIDEST_UNCLIPPED_RADIUS = 64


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


class Terms(Axes):
    """The terms of the formulas at one input, with channels on the last axis."""

    def __init__(self, x: Tensor, y: Tensor | None, options: Options) -> None:
        super().__init__(x, options.channel_dim)
        self.alpha, self.beta = options.alpha, options.beta
        last = max(self.channels - 1, 0)
        self.before, self.after = min(options.depth_radius, last), min(options.after, last)
        self.x = self.load(x)
        self.norm = options.bias + self.alpha * self.window(self.x * self.x)
        self.power = self.norm.pow(-self.beta)
        self.y = self.x * self.power if y is None else self.load(y)
        self.coupling = -2 * self.alpha * self.beta

    def window(self, values: Tensor) -> Tensor:
        return window_sum(values, self.before, self.after, values.dim() - 1)

    def mirrored_window(self, values: Tensor) -> Tensor:
        return window_sum(values, self.after, self.before, values.dim() - 1)

    def log_norm_dot(self, x_dot: Tensor) -> Tensor:
        return 2 * self.alpha * self.window(self.x * x_dot) / self.norm

    def y_dot(self, x_dot: Tensor) -> Tensor:
        return x_dot * self.power - self.beta * self.y * self.log_norm_dot(x_dot)


def _window(x: Tensor, options: Options) -> tuple[int, int]:
    before, after = options.depth_radius, options.after
    if max(before, after) <= _WIDEST_UNCLIPPED_RADIUS:
        return before, after
    last = int(x.shape[1]) - 1
    return min(before, last), min(after, last)


def _lrn_norm(x: Tensor, before: int, after: int, bias: float, alpha: float) -> Tensor:
    return window_sum(x * x, before, after, 1) * number(alpha, x) + number(bias, x)


def standard_lrn(input: Tensor, *arguments: Any) -> Tensor:
    options = Options(*arguments)
    x = channels_first(input, options.channel_dim)
    norm = _lrn_norm(x, *_window(x, options), options.bias, options.alpha)
    return like_input(x * norm ** number(-options.beta, x), input, options.channel_dim)


def standard_lrn_grad(
    input_grads: Tensor, input_image: Tensor, output_image: Tensor | None, *arguments: Any
) -> Tensor:
    options = Options(*arguments)
    dim = options.channel_dim
    dy, x = channels_first(input_grads, dim), channels_first(input_image, dim)
    before, after = _window(x, options)
    norm = _lrn_norm(x, before, after, options.bias, options.alpha)
    factor = norm ** number(-options.beta, x)
    y = x * factor if output_image is None else channels_first(output_image, dim)
    coupling = number(2 * options.alpha * options.beta, x)
    spread = window_sum(dy * y / norm, after, before, 1) * coupling
    return like_input(dy * factor - x * spread, input_image, dim)


class _TracedLRNNode(torch.autograd.Function):
    """For the TorchScript exporter, which runs the model as well."""

    @staticmethod
    def forward(
        ctx: object, x: Tensor, size: int, alpha: float, beta: float, bias: float
    ) -> Tensor:
        return x * _lrn_norm(x, size // 2, size // 2, bias, alpha / size) ** -beta

    @staticmethod
    def symbolic(
        graph: Any, x: object, size: int, alpha: float, beta: float, bias: float
    ) -> object:
        return graph.op("LRN", x, size_i=size, alpha_f=alpha, beta_f=beta, bias_f=bias)


def _lrn_node(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if x.dim() != 4:
        image = x.unsqueeze(-1).unsqueeze(-1).flatten(3)
        return _lrn_node(image, size, alpha, beta, bias).reshape_as(x)
    if is_jit_tracing():
        return _TracedLRNNode.apply(x, size, alpha, beta, bias)
    attributes: dict[str, Any] = {"size": size, "alpha": alpha, "beta": beta, "bias": bias}
    return torch.onnx.ops.symbolic("LRN", (x,), attributes, dtype=x.dtype, shape=x.shape)


def lrn_for_onnx(input: Tensor, *arguments: Any) -> Tensor:
    options = Options(*arguments)
    size = 2 * options.depth_radius + 1
    alpha, beta, bias = float(options.alpha * size), float(options.beta), float(options.bias)
    # All that ONNX Runtime's LRN accepts on every provider. The bounds are cuDNN's.
    within_bounds = size <= 16 and bias >= 1e-5 and beta >= 0.01 and alpha > 0
    if not within_bounds or options.after != options.depth_radius or input.dtype == torch.float64:
        return standard_lrn(input, *options)
    y = _lrn_node(channels_first(input, options.channel_dim), size, alpha, beta, bias)
    return like_input(y, input, options.channel_dim)
