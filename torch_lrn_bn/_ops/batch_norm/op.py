"""fused_batch_norm: the functional op that the function calls, and that graphs hold."""

from typing import Any

import torch
from torch import Tensor

from ..._activations import MASKS
from ..._arguments import statistics_dtype
from ..._compat import is_transformed
from ..checks import Checks
from ..dispatch import call_below_autograd, ops, register_fake, register_vmap
from ..function import Gradients, OpFunction, kernel_of, needs_derivative, register
from . import backward
from .arguments import Arguments, Settings
from .mapping import map_as_channels
from .terms import Terms, attach_statistics, channel_sum

_op = ops.fused_batch_norm.default


def masks_by_y(activation: int, side_input: Tensor | None) -> bool:
    """The next layer usually keeps y anyway, while the side input could be freed."""
    return side_input is not None and activation in MASKS


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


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
        *later: float,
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
        wanted = (*map(_requires_grad, (a.x, a.scale, a.offset, a.side_input)),)
        wanted += (of_statistics, of_statistics)
        call = (a.x, a.scale, a.offset, mean, variance, a.side_input, y)
        by_y = masks_by_y(a.activation, a.side_input)
        # Not `a.settings`: torch 2.10's Dynamo cannot follow a named tuple's property.
        settings = Settings(a.epsilon, a.channel_dim, a.activation, a.negative_slope)
        backward.save(ctx, call, settings, a.is_training, wanted, by_y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Gradients:
        names = Arguments._fields[: ctx.argument_count]
        if dy is None:
            return (None,) * len(names)
        order = ("x", "scale", "offset", "side_input", "mean", "variance")
        by_name = dict(zip(order, backward.gradients(ctx, dy), strict=True))
        return tuple(by_name.get(name) for name in names)

    @staticmethod
    def _tangents(inputs: tuple[Any, ...], output: Any, tangents: tuple[Any, ...]) -> Gradients:
        a, dot = Arguments(*inputs), Arguments(*tangents)
        y, _, _, mean, variance = output
        if a.is_training:
            mean, variance = attach_statistics(a.x, mean, variance, a.channel_dim)
        else:
            mean, variance = a.mean, a.variance
        t = Terms(a.x, a.scale, mean, variance, a.settings)
        t.find_z(a.offset, a.side_input, y if masks_by_y(a.activation, a.side_input) else None)
        x_dot = t.load(dot.x)
        if a.is_training:
            mean_dot = channel_sum(x_dot) / t.count
            variance_dot = 2 * channel_sum(t.centered * (x_dot - mean_dot)) / t.count
        else:
            mean_dot, variance_dot = t.vector(dot.mean), t.vector(dot.variance)
        s = t.inverse_std
        gain_dot = (t.vector(dot.scale) - 0.5 * t.scale * s * s * variance_dot) * s
        z_dot = (x_dot - mean_dot) * (t.scale * s) + t.centered * gain_dot + t.vector(dot.offset)
        y_dot = t.through_activation(z_dot + t.load(dot.side_input))
        return t.store(y_dot), None, None, None, None


_recording_kernel = kernel_of(FusedBatchNormFunction)


def _autograd_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    """Backward gets the batch's statistics unrounded, whatever the caller gets."""
    a = Arguments(*arguments)
    if not a.is_training or a.float64_reserves or not needs_derivative(a):
        return _recording_kernel(*a)
    *results, mean, variance = _recording_kernel(*a._replace(float64_reserves=True))
    return *results, mean.to(statistics_dtype(a.x)), variance.to(statistics_dtype(a.x))


def fake_results(*arguments: Any) -> tuple[Tensor, ...]:
    a = Arguments(*arguments)
    checks = Checks("fused_batch_norm", "x", a.x, a.channel_dim)
    checks.channel_vectors(scale=a.scale, offset=a.offset)
    checks.batch_norm_options(a.epsilon, a.activation, a.negative_slope)
    checks.like_main(side_input=a.side_input)
    checks.finite(exponential_avg_factor=a.exponential_avg_factor)
    if not a.is_training or a.exponential_avg_factor != 1:
        checks.require(
            a.mean is not None and a.variance is not None,
            f"{'mean' if a.mean is None else 'variance'} is None, but mean and variance are "
            "required with is_training=False, and when exponential_avg_factor is not 1",
        )
        checks.channel_vectors(mean=a.mean, variance=a.variance)
    dtype = statistics_dtype(a.x)
    dtypes = (dtype, dtype) + (torch.float64 if a.float64_reserves else dtype,) * 2
    return torch.empty_like(a.x), *(a.x.new_empty(checks.channels, dtype=d) for d in dtypes)


call_fused_batch_norm = register(FusedBatchNormFunction, _autograd_kernel)
register_fake(_op, fake_results)
register_vmap(_op, map_as_channels)
