"""The derivatives of fused_group_norm_grad."""

from typing import Any

from torch import Tensor

from ..dispatch import ops, register_vmap
from ..function import Gradients, OpFunction, register
from ..norm.kind import SAVED, Saved
from ..norm.second_order import GradTerms, by_name, like_outputs, save_inputs, saved_inputs
from .arguments import GradArguments
from .mapping import map_gradients_as_samples
from .norm import GroupNorm


def _saved(a: GradArguments) -> Saved:
    return tuple(getattr(a, name) for name in SAVED)


def _terms(a: GradArguments) -> GradTerms:
    norm = GroupNorm(a.epsilon, a.channel_dim, groups=a.num_groups)
    return GradTerms(norm, a.y_backprop, _saved(a), a.activation, a.negative_slope)


class FusedGroupNormGradFunction(OpFunction):
    _op = ops.fused_group_norm_grad.default

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        save_inputs(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        a = GradArguments(*saved_inputs(ctx))
        bars = (*grads[:3], grads[3] if a.has_dz() else None, grads[4])
        return by_name(ctx, GradArguments._fields, _terms(a).input_gradients(bars))

    @staticmethod
    def _tangents(
        inputs: tuple[Any, ...], output: tuple[Tensor, ...], tangents: tuple[Any, ...]
    ) -> Gradients:
        dot = GradArguments(*tangents)
        dots = _terms(GradArguments(*inputs)).output_tangents(dot.y_backprop, _saved(dot))
        return like_outputs(dots, output)


register(FusedGroupNormGradFunction)
register_vmap(ops.fused_group_norm_grad.default, map_gradients_as_samples)
