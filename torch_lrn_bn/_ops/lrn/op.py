"""lrn and lrn_grad. The formulas and their names are in terms.py."""

from typing import Any

import torch
from torch import Tensor

from ... import _memory
from ..._compat import OpOverload
from ..checks import Checks
from ..dispatch import call_below_autograd, example_channel_dim, ops, register_fake, register_vmap
from ..function import OpFunction, call_grad_op, register
from .terms import Options, Terms

_lrn = ops.lrn.default
_lrn_grad = ops.lrn_grad.default


class LRNFunction(OpFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.lrn`.

    Backward calls `lrn_grad`, and keeps only the input.
    """

    _op = _lrn

    @staticmethod
    def forward(
        input: Tensor,
        depth_radius: int = 5,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        channel_dim: int = -1,
        radius_after: int | None = None,
    ) -> Tensor:
        return call_below_autograd(
            _lrn, input, depth_radius, bias, alpha, beta, channel_dim, radius_after
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, *options = inputs
        ctx.save_for_backward(x)
        ctx.options = tuple(options)
        if _memory.is_saving():
            _memory.offer_recipe(
                ctx, output, lambda x: call_below_autograd(_lrn, x, *options), x, None
            )

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = call_grad_op(_lrn_grad, dy, *ctx.saved_tensors, None, *ctx.options)
        return (dx,) + (None,) * len(ctx.options)

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Tensor, tangents: tuple[Any, ...]) -> Tensor:
        (x, *options), (x_dot, *_) = inputs, tangents
        terms = Terms(x, None, Options(*options))
        return terms.store(terms.y_dot(terms.load(x_dot)))


class LRNGradFunction(OpFunction):
    """A given output_image is an independent argument; a missing one depends on input_image."""

    _op = _lrn_grad

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        g, x, y, *options = inputs
        ctx.save_for_backward(g, x, y)
        ctx.options = Options(*options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        g, x, y = ctx.saved_tensors
        t = Terms(x, y, ctx.options)
        g, grad = t.load(g), t.load(grad)
        product_bar = t.coupling * t.window(grad * t.x) / t.norm  # of g * y
        g_bar = grad * t.power + product_bar * t.y
        y_bar = product_bar * g
        log_norm_bar = -t.beta * grad * g * t.power - y_bar * t.y
        x_bar = t.coupling * grad * t.mirrored_window(g * t.y / t.norm)
        if y is None:
            x_bar = x_bar + y_bar * t.power
            log_norm_bar = log_norm_bar - t.beta * y_bar * t.y
        x_bar = x_bar + 2 * t.alpha * t.x * t.mirrored_window(log_norm_bar / t.norm)
        grads = (t.store(g_bar), t.store(x_bar), None if y is None else t.store(y_bar))
        return grads + (None,) * len(ctx.options)

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Tensor, tangents: tuple[Any, ...]) -> Tensor:
        (g, x, y, *options), (g_dot, x_dot, y_dot, *_) = inputs, tangents
        t = Terms(x, y, Options(*options))
        g, g_dot, x_dot = t.load(g), t.load(g_dot), t.load(x_dot)
        y_dot = t.y_dot(x_dot) if y is None else t.load(y_dot)
        log_norm_dot = t.log_norm_dot(x_dot)
        spread = t.mirrored_window(g * t.y / t.norm)
        spread_dot = t.mirrored_window((g_dot * t.y + g * (y_dot - t.y * log_norm_dot)) / t.norm)
        direct_dot = (g_dot - t.beta * g * log_norm_dot) * t.power
        return t.store(direct_dot + t.coupling * (x_dot * spread + t.x * spread_dot))


def _checked(op: str, name: str, x: Tensor, options: Options) -> Checks:
    checks = Checks(op, name, x, options.channel_dim)
    for side, radius in ("depth_radius", options.depth_radius), ("radius_after", options.after):
        checks.require(radius >= 0, f"{side} must be non-negative, but got {radius}")
    return checks


def _fake_lrn(x: Tensor, *options: Any) -> Tensor:
    _checked("lrn", "input", x, Options(*options))
    return torch.empty_like(x)


def _fake_lrn_grad(dy: Tensor, x: Tensor, y: Tensor | None, *options: Any) -> Tensor:
    checks = _checked("lrn_grad", "input_image", x, Options(*options))
    checks.like_main(input_grads=dy, output_image=y)
    return torch.empty_like(x)


def _map_as_batch(op: OpOverload, args: dict[str, Any]) -> Tensor:
    name = "input" if "input" in args else "input_image"
    return op(**args | {"channel_dim": example_channel_dim(op, name, args) + 1})


call_lrn = register(LRNFunction)
register(LRNGradFunction)
register_fake(_lrn, _fake_lrn)
register_fake(_lrn_grad, _fake_lrn_grad)
register_vmap(_lrn, _map_as_batch)
register_vmap(_lrn_grad, _map_as_batch)
