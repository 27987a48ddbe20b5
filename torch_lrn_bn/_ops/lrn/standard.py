"""lrn and lrn_grad in torch's own ops, and as an ONNX node."""

from typing import Any

import torch
from torch import Tensor

from ..._compat import is_jit_tracing
from ..dispatch import ops
from ..standard import channels_first, like_input, number, register_standard_form
from .terms import Options, window_sum

# The channels are padded by the radius, so wider windows are first cut to the channels.
_WIDEST_UNCLIPPED_RADIUS = 64


def _window(x: Tensor, options: Options) -> tuple[int, int]:
    before, after = options.depth_radius, options.after
    if max(before, after) <= _WIDEST_UNCLIPPED_RADIUS:
        return before, after
    last = int(x.shape[1]) - 1
    return min(before, last), min(after, last)


def _lrn_norm(x: Tensor, before: int, after: int, bias: float, alpha: float) -> Tensor:
    return window_sum(x * x, before, after, 1) * number(alpha, x) + number(bias, x)


def _lrn(input: Tensor, *arguments: Any) -> Tensor:
    options = Options(*arguments)
    x = channels_first(input, options.channel_dim)
    norm = _lrn_norm(x, *_window(x, options), options.bias, options.alpha)
    return like_input(x * norm ** number(-options.beta, x), input, options.channel_dim)


def _lrn_grad(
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
    def forward(ctx: Any, x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
        return x * _lrn_norm(x, size // 2, size // 2, bias, alpha / size) ** -beta

    @staticmethod
    def symbolic(graph: Any, x: Any, size: int, alpha: float, beta: float, bias: float) -> Any:
        return graph.op("LRN", x, size_i=size, alpha_f=alpha, beta_f=beta, bias_f=bias)


def _lrn_node(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if x.dim() != 4:
        image = x.unsqueeze(-1).unsqueeze(-1).flatten(3)
        return _lrn_node(image, size, alpha, beta, bias).reshape_as(x)
    if is_jit_tracing():
        return _TracedLRNNode.apply(x, size, alpha, beta, bias)
    attributes: dict[str, Any] = {"size": size, "alpha": alpha, "beta": beta, "bias": bias}
    return torch.onnx.ops.symbolic("LRN", (x,), attributes, dtype=x.dtype, shape=x.shape)


def _lrn_for_onnx(input: Tensor, *arguments: Any) -> Tensor:
    options = Options(*arguments)
    size = 2 * options.depth_radius + 1
    alpha, beta, bias = float(options.alpha * size), float(options.beta), float(options.bias)
    # All that ONNX Runtime's LRN accepts on every provider. The bounds are cuDNN's.
    within_bounds = size <= 16 and bias >= 1e-5 and beta >= 0.01 and alpha > 0
    if not within_bounds or options.after != options.depth_radius or input.dtype == torch.float64:
        return _lrn(input, *options)
    y = _lrn_node(channels_first(input, options.channel_dim), size, alpha, beta, bias)
    return like_input(y, input, options.channel_dim)


register_standard_form(ops.lrn.default, _lrn, _lrn_for_onnx)
register_standard_form(ops.lrn_grad.default, _lrn_grad)
