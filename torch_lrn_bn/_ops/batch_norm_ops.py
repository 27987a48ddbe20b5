"""Batch norm's ops: their derivatives, fake kernels, vmap rule and standard forms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import OpOverload, is_exporting_to_onnx
from .activations import ACTIVATIONS, DEFAULT_SLOPE, NO_ACTIVATION
from .arguments import FLOATS, statistics_dtype
from .batch_norm import BatchNorm
from .checks import Checks
from .dispatch import Named, Tensors, ops, registry
from .function import kernel_of, needs_derivative, register, register_without_derivative
from .norm.functions import NormFunction, NormGradFunction, setup_for
from .rules import example_channel_dim, register_rules
from .standard import activated, cast, channels_first, like_input, number, spread

_op, _grad = ops.fused_batch_norm.default, ops.fused_batch_norm_grad.default
_layer, _output = ops._fused_batch_norm_layer.default, ops._fused_batch_norm_output.default
_grad_with_choices = ops._fused_batch_norm_grad.default


class Arguments(NamedTuple):
    x: Tensor
    scale: Tensor | None
    offset: Tensor | None
    mean: Any = None
    variance: Any = None
    epsilon: float = 1e-4
    channel_dim: int = -1
    is_training: bool = True
    exponential_avg_factor: float = 1.0
    side_input: Tensor | None = None
    activation: int = 0
    negative_slope: float = DEFAULT_SLOPE
    float64_reserves: bool = False
    negative_slopes: Tensor | None = None

    def norm(self) -> BatchNorm:
        return BatchNorm(self.epsilon, self.channel_dim, self.is_training)


class GradArguments(NamedTuple):
    y_backprop: Tensor
    x: Tensor
    scale: Tensor | None
    mean: Tensor
    variance: Tensor
    epsilon: float
    channel_dim: int
    is_training: bool
    offset: Tensor | None
    activation: int
    negative_slope: float
    forward_scale: Tensor | None
    # These are only the private op's.
    side_input: Tensor | None = None
    negative_slopes: Tensor | None = None
    y: Tensor | None = None
    side_grad: bool = True
    parameter_grads: bool = True
    sums_only: bool = False

    def norm(self) -> BatchNorm:
        return BatchNorm(self.epsilon, self.channel_dim, self.is_training)


class FusedBatchNormFunction(NormFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_batch_norm`.

    Backward calls `fused_batch_norm_grad`. It keeps `x` and per-channel vectors. With both a side
    input and an activation it also keeps `y` for ReLU and ReLU6, and the side input for the others.
    """

    _op, _arguments = _op, Arguments
    setup_context = staticmethod(setup_for(Arguments))


class FusedBatchNormGradFunction(NormGradFunction):
    _op, _arguments = _grad, GradArguments


_recording_kernel = kernel_of(FusedBatchNormFunction)


def _autograd_kernel(a: Arguments) -> Tensors:
    """Backward gets the batch's statistics unrounded, whatever the caller gets."""
    if not a.is_training or a.float64_reserves or not needs_derivative(a):
        return _recording_kernel(*a)
    *results, mean, variance = _recording_kernel(*a._replace(float64_reserves=True))
    return *results, mean.to(statistics_dtype(a.x)), variance.to(statistics_dtype(a.x))


def fake_results(a: Arguments) -> Tensors:
    checks = Checks("fused_batch_norm", "x", a.x, a.channel_dim)
    checks.parameters(scale=a.scale, offset=a.offset, negative_slope=a.negative_slopes)
    checks.like_main(side_input=a.side_input)
    if not a.is_training or a.exponential_avg_factor != 1:
        checks.require(
            a.mean is not None and a.variance is not None,
            f"{'mean' if a.mean is None else 'variance'} is None, but mean and variance are "
            "required with is_training=False, and when exponential_avg_factor is not 1",
        )
        checks.parameters(mean=a.mean, variance=a.variance)
    dtype = statistics_dtype(a.x)
    dtypes = (dtype, dtype) + (torch.float64 if a.float64_reserves else dtype,) * 2
    return torch.empty_like(a.x), *(a.x.new_empty(checks.channels, dtype=d) for d in dtypes)


def _fake_layer(*args: Any) -> tuple[Tensor | None, ...]:
    x, scale, offset, side_input, epsilon, dim, activation, slope, is_training, mean, variance = (
        args[:11]
    )
    if not is_training and mean is not None and mean.dtype == torch.float64:
        is_training = True  # which reads no statistics
    options = (epsilon, dim, is_training, 1.0, side_input, activation, slope, True, args[-1])
    y, _, _, *reserves = fake_results(Arguments(x, scale, offset, mean, variance, *options))
    return y, *reserves, None, None


def fake_statistics(x: Tensor, channel_dim: int) -> Tensors:
    return fake_results(Arguments(x, None, None, channel_dim=channel_dim, float64_reserves=True))[
        1:
    ]


def _fake_grad(a: GradArguments) -> Tensors:
    x, checks = a.x, Checks("fused_batch_norm_grad", "x", a.x, a.channel_dim)
    checks.like_main(y_backprop=a.y_backprop, y=a.y, side_input=a.side_input)
    checks.parameters(scale=a.scale, offset=a.offset, forward_scale=a.forward_scale)
    checks.have([checks.channels], FLOATS, reserve_space_1=a.mean, reserve_space_2=a.variance)
    slopes = a.negative_slopes
    takes_sums = a.is_training or a.parameter_grads or a.sums_only or slopes is not None
    length = checks.channels if takes_sums else 0
    dscale = x.new_empty(length, dtype=statistics_dtype(x) if a.scale is None else a.scale.dtype)
    has_dz = a.side_grad and (a.y is not None or a.side_input is not None)
    return (
        x.new_empty(2 * length, dtype=torch.float64) if a.sums_only else torch.empty_like(x),
        dscale,
        x.new_empty(length, dtype=(dscale if a.offset is None else a.offset).dtype),
        torch.empty_like(x) if has_dz else x.new_empty(0),
        x.new_empty(0) if slopes is None else slopes.new_empty(slopes.shape),
    )


def _map(op: OpOverload, args: Named) -> Tensor | Tensors:
    """Under vmap each example has statistics of its own, so the mapped axis joins the channels."""
    dim = example_channel_dim(op, "x", args)
    sizes = (args["x"].shape[0], args["x"].shape[dim + 1])
    for name, value in args.items():
        if name in ("x", "y_backprop", "side_input") and value is not None:
            args[name] = value.movedim(0, dim).flatten(dim, dim + 1)
        elif name == "negative_slopes" and value is not None and value.shape[1:] == (1,):
            args[name] = value.expand(sizes).flatten()
        elif isinstance(value, Tensor) and value.dim() > 1:
            args[name] = value.flatten(0, 1)
        elif isinstance(value, Tensor):
            args[name] = value.new_empty(())  # a scalar, for the op to refuse
    results = op(**args)
    full_size, *vectors = results if isinstance(results, tuple) else (results,)
    full_size = full_size.unflatten(dim, sizes).movedim(dim, 0)
    return (
        (full_size, *(vector.unflatten(0, sizes) for vector in vectors)) if vectors else full_size
    )


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _count(x: Tensor) -> Tensor:
    """Values a channel, as a node, so that it follows a dynamic shape."""
    return torch.ones_like(x[:, :1]).sum()


def _normalized(
    x: Tensor, a: Arguments | GradArguments, mean: Tensor, variance: Tensor, of_batch: bool = False
) -> Tensor:
    scale = torch.ones_like(mean) if a.scale is None else cast(a.scale, x.dtype)
    offset = torch.zeros_like(mean) if a.offset is None else cast(a.offset, x.dtype)
    if (of_batch or mean.requires_grad or variance.requires_grad) and not is_exporting_to_onnx():
        gain = scale * (variance + a.epsilon).rsqrt()  # torch's op would drop their gradients
        return (x - spread(mean, x)) * spread(gain, x) + spread(offset, x)
    statistics = (mean.detach(), variance.detach())
    return torch.batch_norm(x, scale, offset, *statistics, False, 0.0, float(a.epsilon), False)


def _standard_form(a: Arguments) -> Tensors:
    x = channels_first(a.x, a.channel_dim)
    if a.is_training:
        batch_mean = mean = x.mean(_other_axes(x))
        variance = (x - spread(mean, x)).square().mean(_other_axes(x))
        count = _count(x)
        batch_variance = variance * count / (count - 1).clamp(min=1)
        if a.exponential_avg_factor != 1:
            old, new = number(1 - a.exponential_avg_factor, x), number(a.exponential_avg_factor, x)
            batch_mean = old * cast(a.mean, x.dtype) + new * batch_mean
            batch_variance = old * cast(a.variance, x.dtype) + new * batch_variance
    else:
        batch_mean = mean = cast(a.mean, x.dtype)
        batch_variance = variance = cast(a.variance, x.dtype)
    z = _normalized(x, a, mean, variance, a.is_training)
    if a.side_input is not None:
        z = z + channels_first(a.side_input, a.channel_dim)
    y = activated(z, a.activation, a.negative_slope, a.negative_slopes)
    if a.float64_reserves:
        mean, variance = mean.double(), variance.double()
    statistics = (batch_mean, batch_variance, mean, variance)
    return like_input(y, a.x, a.channel_dim), *(vector.detach().clone() for vector in statistics)


def _standard_grad(a: GradArguments) -> Tensors:
    dy, x = channels_first(a.y_backprop, a.channel_dim), channels_first(a.x, a.channel_dim)
    mean, variance = cast(a.mean, x.dtype), cast(a.variance, x.dtype)
    if a.activation != NO_ACTIVATION:
        forward = a if a.forward_scale is None else a._replace(scale=a.forward_scale)
        z = _normalized(x, forward, mean, variance)
        dy = ACTIVATIONS[a.activation].gradient(dy, z, a.negative_slope)
    gain = spread((variance + number(a.epsilon, x)).rsqrt(), x)
    normalized = (x - spread(mean, x)) * gain
    scale_grad, offset_grad = (dy * normalized).sum(_other_axes(x)), dy.sum(_other_axes(x))
    if a.is_training:
        dy = dy - (spread(offset_grad, x) + normalized * spread(scale_grad, x)) / _count(x)
    dx = dy * (gain if a.scale is None else gain * spread(a.scale, x))
    scale_grad = scale_grad if a.scale is None else cast(scale_grad, a.scale.dtype)
    offset_grad = cast(offset_grad, scale_grad.dtype if a.offset is None else a.offset.dtype)
    return like_input(dx, a.x, a.channel_dim), scale_grad, offset_grad


call_fused_batch_norm = register(FusedBatchNormFunction, lambda *a: _autograd_kernel(Arguments(*a)))
register(FusedBatchNormGradFunction)
register_without_derivative(_grad_with_choices)
# `LayerFunction` gives it its derivative, and torch's default kernel at this key only takes time.
registry.impl(_layer, torch.library.fallthrough_kernel, "Autograd")
register_rules(_op, fake_results, _map, _standard_form, arguments=Arguments)
register_rules(_grad, lambda a: _fake_grad(a)[:3], _map, _standard_grad, arguments=GradArguments)
register_rules(_grad_with_choices, _fake_grad, arguments=GradArguments)
register_rules(_layer, _fake_layer)
register_rules(ops._batch_norm_statistics.default, lambda x, *rest: fake_statistics(x, rest[3])[2:])
register_rules(_output, lambda *args: _fake_layer(*args[:8], True, *args[8:])[0], _map)
