"""relu and relu_grad."""

import torch
from torch import Tensor

from .checks import Checks
from .dispatch import ops
from .function import Context, Gradients, Inputs, OpFunction, call_grad_op, register
from .rules import register_rules

_relu = ops.relu.default
_relu_grad = ops.relu_grad.default


class ReluFunction(OpFunction):
    """`apply(features)` is `relu`. Backward calls `relu_grad`, and keeps only the output."""

    _op = _relu

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor]:
        return (call_grad_op(_relu_grad, dy, *ctx.saved_tensors),)

    @staticmethod
    def _tangents(inputs: Inputs, output: Tensor, tangents: Inputs) -> Tensor:
        return _relu_grad(tangents[0].to(output.dtype), output)


class ReluGradFunction(OpFunction):
    """relu_grad is linear in the gradients, and piecewise constant in the features."""

    _op = _relu_grad

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensor) -> None:
        _, features = inputs
        ctx.save_for_backward(features)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        (features,) = ctx.saved_tensors
        return (
            _relu_grad(grad, features) if ctx.needs_input_grad[0] else None,
            torch.zeros_like(features) if ctx.needs_input_grad[1] else None,
        )

    @staticmethod
    def _tangents(inputs: Inputs, output: Tensor, tangents: Inputs) -> Tensor:
        (_, features), (gradients_dot, _) = inputs, tangents
        return _relu_grad(gradients_dot.to(output.dtype), features)


def _fake_relu(features: Tensor) -> Tensor:
    Checks("relu", "features", features)
    return torch.empty_like(features)


def _fake_relu_grad(gradients: Tensor, features: Tensor) -> Tensor:
    Checks("relu_grad", "features", features).like_main(gradients=gradients)
    return torch.empty_like(features)


def _standard_relu_grad(gradients: Tensor, features: Tensor) -> Tensor:
    return gradients * (features > 0).to(gradients.dtype)


call_relu = register(ReluFunction)
register(ReluGradFunction)
register_rules(_relu, _fake_relu, lambda op, args: op(**args), torch.relu)
register_rules(_relu_grad, _fake_relu_grad, lambda op, args: op(**args), _standard_relu_grad)
