"""fused_group_norm: the functional op that the function calls, and that graphs hold."""

from typing import Any

from torch import Tensor

from ..activations import DEFAULT_SLOPE
from ..dispatch import call_below_autograd, ops, register_vmap
from ..function import Gradients, OpFunction, register
from ..norm import functional
from ..norm.kind import NormCall
from ..norm.tail import own_tail
from .arguments import Arguments
from .mapping import map_as_samples
from .norm import GroupNorm

_op = ops.fused_group_norm.default


def _call(a: Arguments) -> NormCall:
    norm = GroupNorm(a.epsilon, a.channel_dim, groups=a.num_groups)
    tail = own_tail(a.side_input, a.negative_slopes, a.activation, a.negative_slope)
    return NormCall(a.x, a.scale, a.offset, norm, tail)


class FusedGroupNormFunction(OpFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_group_norm`.

    Backward calls `fused_group_norm_grad`. It keeps `x` and small vectors. With both a side input
    and an activation it also keeps `y` for ReLU and ReLU6, and the side input for the others.
    """

    _op = _op

    @staticmethod
    def forward(
        x: Tensor,
        num_groups: int,
        scale: Tensor | None,
        offset: Tensor | None,
        epsilon: float = 1e-5,
        channel_dim: int = -1,
        side_input: Tensor | None = None,
        activation: int = 0,
        negative_slope: float = DEFAULT_SLOPE,
        negative_slopes: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        tail = (side_input, activation, negative_slope, negative_slopes)
        return call_below_autograd(_op, x, num_groups, scale, offset, epsilon, channel_dim, *tail)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        functional.save(ctx, _call(Arguments(*inputs)), output)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Gradients:
        return functional.gradients(ctx, dy, Arguments._fields)

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Any, tangents: tuple[Any, ...]) -> Gradients:
        dots = Arguments(*tangents)._asdict()
        return functional.tangent(_call(Arguments(*inputs)), output, dots), None, None


call_fused_group_norm = register(FusedGroupNormFunction)
register_vmap(_op, map_as_samples)
