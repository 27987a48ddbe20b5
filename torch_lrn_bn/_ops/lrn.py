"""lrn and lrn_grad. The formulas and their names are in lrn_formulas.py."""

import torch
from torch import Tensor

from .._compat import OpOverload
from .._memory.block import is_saving
from .._memory.offers import offer_recipe
from .checks import Checks
from .dispatch import Named, call_below_autograd, ops
from .function import Context, Gradients, Inputs, OpFunction, call_grad_op, register
from .lrn_formulas import Options, Terms, lrn_for_onnx, standard_lrn, standard_lrn_grad
from .rules import example_channel_dim, register_rules

_lrn = ops.lrn.default
_lrn_grad = ops.lrn_grad.default


class LRNFunction(OpFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.lrn`.

    Backward calls `lrn_grad`, and keeps only the input.
    """

    _op = _lrn

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensor) -> None:
        x, *options = inputs
        ctx.save_for_backward(x)
        ctx.rest = tuple(options)
        if is_saving():
            offer_recipe(
                ctx,
                output,
                lambda x: call_below_autograd(_lrn, x, *options),
                x,
            )

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        dx = call_grad_op(_lrn_grad, dy, *ctx.saved_tensors, None, *ctx.rest)
        return (dx,) + (None,) * len(ctx.rest)

    @staticmethod
    def _tangents(inputs: Inputs, output: Tensor, tangents: Inputs) -> Tensor:
        (x, *options), (x_dot, *_) = inputs, tangents
        terms = Terms(x, None, Options(*options))
        return terms.store(terms.y_dot(terms.load(x_dot)))


class LRNGradFunction(OpFunction):
    """A given output_image is an independent argument; a missing one depends on input_image."""

    _op = _lrn_grad

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensor) -> None:
        g, x, y, *options = inputs
        ctx.save_for_backward(g, x, y)
        ctx.rest = tuple(options)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        g, x, y = ctx.saved_tensors
        t = Terms(x, y, Options(*ctx.rest))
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
        return grads + (None,) * len(ctx.rest)

    @staticmethod
    def _tangents(inputs: Inputs, output: Tensor, tangents: Inputs) -> Tensor:
        (g, x, y, *options), (g_dot, x_dot, y_dot, *_) = inputs, tangents
        t = Terms(x, y, Options(*options))
        g, g_dot, x_dot = t.load(g), t.load(g_dot), t.load(x_dot)
        y_dot = t.y_dot(x_dot) if y is None else t.load(y_dot)
        log_norm_dot = t.log_norm_dot(x_dot)
        spread = t.mirrored_window(g * t.y / t.norm)
        spread_dot = t.mirrored_window((g_dot * t.y + g * (y_dot - t.y * log_norm_dot)) / t.norm)
        direct_dot = (g_dot - t.beta * g * log_norm_dot) * t.power
        return t.store(direct_dot + t.coupling * (x_dot * spread + t.x * spread_dot))


def options_of_torchs(size: int, alpha: float, beta: float, k: float) -> Inputs:
    """What `torch.nn.functional.local_response_norm` means by its arguments."""
    return size // 2, k, alpha / size, beta, 1, (size - 1) // 2


def _fake_lrn(x: Tensor, *options: int) -> Tensor:
    Checks("lrn", "input", x, Options(*options).channel_dim)
    return torch.empty_like(x)


def _fake_lrn_grad(dy: Tensor, x: Tensor, y: Tensor | None, *options: int) -> Tensor:
    checks = Checks("lrn_grad", "input_image", x, Options(*options).channel_dim)
    checks.like_main(input_grads=dy, output_image=y)
    return torch.empty_like(x)


def _map_as_batch(op: OpOverload, args: Named) -> Tensor:
    name = "input" if "input" in args else "input_image"
    return op(**args | {"channel_dim": example_channel_dim(op, name, args) + 1})


call_lrn = register(LRNFunction)
register(LRNGradFunction)
register_rules(_lrn, _fake_lrn, _map_as_batch, standard_lrn, lrn_for_onnx)
register_rules(_lrn_grad, _fake_lrn_grad, _map_as_batch, standard_lrn_grad)
