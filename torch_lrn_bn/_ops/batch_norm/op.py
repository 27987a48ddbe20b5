"""fused_batch_norm: the functional op that the function calls, and that graphs hold."""

from typing import Any

from torch import Tensor

from ..._compat import is_transformed
from ..arguments import statistics_dtype
from ..dispatch import call_below_autograd, ops, register_vmap
from ..function import Gradients, OpFunction, kernel_of, needs_derivative, register
from ..norm import functional
from ..norm.kind import NormCall
from ..norm.tail import own_tail
from .arguments import Arguments
from .mapping import map_as_channels
from .norm import BatchNorm

_op = ops.fused_batch_norm.default


def _call(a: Arguments) -> NormCall:
    tail = own_tail(a.side_input, a.negative_slopes, a.activation, a.negative_slope)
    return NormCall(
        a.x, a.scale, a.offset, BatchNorm(a.epsilon, a.channel_dim, a.is_training), tail
    )


class FusedBatchNormFunction(OpFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_batch_norm`.

    Backward calls `fused_batch_norm_grad`. It keeps `x` and per-channel vectors. With both a side
    input and an activation it also keeps `y` for ReLU and ReLU6, and the side input for the others.
    """

    _op = _op

    # A subclass's backward returns a gradient for each of these, so the op's later arguments are
    # there only if they are given.
    @staticmethod
    def forward(
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        mean: Tensor | None = None,
        variance: Tensor | None = None,
        epsilon: float = 1e-4,
        channel_dim: int = -1,
        is_training: bool = True,
        exponential_avg_factor: float = 1.0,
        side_input: Tensor | None = None,
        activation: int = 0,
        *later: float | Tensor | None,
    ) -> tuple[Tensor, ...]:
        tensors = (x, scale, offset, mean, variance)
        options = (epsilon, channel_dim, is_training, exponential_avg_factor)
        return call_below_autograd(_op, *tensors, *options, side_input, activation, *later)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        a = Arguments(*inputs)
        y, batch_mean, batch_variance, mean, variance = output
        ctx.mark_non_differentiable(batch_mean, batch_variance, mean, variance)
        ctx.set_materialize_grads(False)
        ctx.argument_count = len(inputs)
        of_statistics = not a.is_training and (a.mean.requires_grad or a.variance.requires_grad)
        # The copies survive a later update of running statistics, but carry no derivatives.
        if of_statistics or (not a.is_training and is_transformed()):
            mean, variance = a.mean, a.variance
        functional.save(ctx, _call(a), (y, mean, variance), of_statistics)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Gradients:
        return functional.gradients(ctx, dy, Arguments._fields[: ctx.argument_count])

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Any, tangents: tuple[Any, ...]) -> Gradients:
        a, dots = Arguments(*inputs), Arguments(*tangents)._asdict()
        statistics = output[3:] if a.is_training else (a.mean, a.variance)
        return functional.tangent(_call(a), (output[0], *statistics), dots), None, None, None, None


_recording_kernel = kernel_of(FusedBatchNormFunction)


def _autograd_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    """Backward gets the batch's statistics unrounded, whatever the caller gets."""
    a = Arguments(*arguments)
    if not a.is_training or a.float64_reserves or not needs_derivative(a):
        return _recording_kernel(*a)
    *results, mean, variance = _recording_kernel(*a._replace(float64_reserves=True))
    return *results, mean.to(statistics_dtype(a.x)), variance.to(statistics_dtype(a.x))


call_fused_batch_norm = register(FusedBatchNormFunction, _autograd_kernel)
register_vmap(_op, map_as_channels)
