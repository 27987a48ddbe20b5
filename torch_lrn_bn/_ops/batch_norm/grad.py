"""The derivatives of fused_batch_norm_grad."""

from typing import Any

from torch import Tensor

from ..dispatch import ops, register_vmap
from ..function import Gradients, OpFunction, register, register_without_derivative
from ..norm.kind import Saved
from ..norm.second_order import GradTerms, by_name, like_outputs, save_inputs, saved_inputs
from .arguments import GradArguments
from .mapping import map_as_channels
from .norm import BatchNorm


def _saved(a: GradArguments) -> Saved:
    return a.x, a.scale, a.offset, None, None, a.mean, a.variance, None, a.forward_scale


def _terms(a: GradArguments) -> GradTerms:
    norm = BatchNorm(a.epsilon, a.channel_dim, a.is_training)
    return GradTerms(norm, a.y_backprop, _saved(a), a.activation, a.negative_slope)


class FusedBatchNormGradFunction(OpFunction):
    _op = ops.fused_batch_norm_grad.default

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        save_inputs(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        bars = _terms(GradArguments(*saved_inputs(ctx))).input_gradients((*grads, None, None))
        return by_name(ctx, GradArguments._fields, bars)

    @staticmethod
    def _tangents(
        inputs: tuple[Any, ...], output: tuple[Tensor, ...], tangents: tuple[Any, ...]
    ) -> Gradients:
        dot = GradArguments(*tangents)
        dots = _terms(GradArguments(*inputs)).output_tangents(dot.y_backprop, _saved(dot))
        return like_outputs(dots, output)


register(FusedBatchNormGradFunction)
register_vmap(ops.fused_batch_norm_grad.default, map_as_channels)
register_without_derivative(ops._fused_batch_norm_grad.default)
