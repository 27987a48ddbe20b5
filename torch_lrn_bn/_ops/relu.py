"""relu and relu_grad."""

from typing import Any

import torch
from torch import Tensor

from .checks import Checks
from .dispatch import call_below_autograd, ops, register_fake, register_vmap
from .function import OpFunction, call_grad_op, register
from .standard import register_standard_form

_relu = ops.relu.default
_relu_grad = ops.relu_grad.default


class ReluFunction(OpFunction):
    """`apply(features)` is `relu`. Backward calls `relu_grad`, and keeps only the output."""

    _op = _relu

    @staticmethod
    def forward(features: Tensor) -> Tensor:
        return call_below_autograd(_relu, features)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
        return (call_grad_op(_relu_grad, dy, *ctx.saved_tensors),)

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Tensor, tangents: tuple[Any, ...]) -> Tensor:
        return _relu_grad(tangents[0].to(output.dtype), output)


class ReluGradFunction(OpFunction):
    """relu_grad is linear in the gradients, and piecewise constant in the features."""

    _op = _relu_grad

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, features = inputs
        ctx.save_for_backward(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features,) = ctx.saved_tensors
        return (
            _relu_grad(grad, features) if ctx.needs_input_grad[0] else None,
            torch.zeros_like(features) if ctx.needs_input_grad[1] else None,
        )

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Tensor, tangents: tuple[Any, ...]) -> Tensor:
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
register_fake(_relu, _fake_relu)
register_fake(_relu_grad, _fake_relu_grad)
register_standard_form(_relu, torch.relu)
register_standard_form(_relu_grad, _standard_relu_grad)
for _op in (_relu, _relu_grad):
    register_vmap(_op, lambda op, args: op(**args))
