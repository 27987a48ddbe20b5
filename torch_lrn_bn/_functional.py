"""The functions. Most are TensorFlow's ops, and all keep its defaults: channels come last."""

from typing import NamedTuple

from torch import Tensor

from ._ops.activations import DEFAULT_SLOPE, activation_code
from ._ops.arguments import (
    channel_dim_of,
    check_slope_is_a_number,
    check_slope_is_used,
    promote_under_autocast,
    slope_arguments,
    widened_under_autocast,
)
from ._ops.batch_norm_ops import call_fused_batch_norm
from ._ops.channel_norm_ops import call_layer_norm, call_response_norm, call_rms_norm
from ._ops.dispatch import ops
from ._ops.group_norm_ops import call_fused_group_norm
from ._ops.lrn import call_lrn
from ._ops.relu import call_relu
from ._ops.standard import call_op


class FusedBatchNormResult(NamedTuple):
    """What `fused_batch_norm` returns. Only `y` is differentiable."""

    y: Tensor
    batch_mean: Tensor
    batch_variance: Tensor
    reserve_space_1: Tensor
    reserve_space_2: Tensor


class FusedBatchNormGradResult(NamedTuple):
    """What `fused_batch_norm_grad` returns."""

    x_backprop: Tensor
    scale_backprop: Tensor
    offset_backprop: Tensor


def lrn(
    input: Tensor,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    data_format: str = "NHWC",
) -> Tensor:
    """Local response normalization: `x / (bias + alpha * sum(x^2)) ** beta`.

    Args:
        input: `(N, *, C)`, or `(N, C, *)` for "NCHW"; any float dtype and strides.
        depth_radius: The sum runs over the channels within this distance of each one.
        bias, alpha, beta: As in the formula. Unlike in `torch.nn.LocalResponseNorm`, `alpha` is
            not divided by the window's size.
        data_format: "NHWC" for channels on the last axis, or "NCHW" for axis 1.

    Returns:
        A tensor with the input's shape, dtype and layout.
    """
    return call_lrn(input, depth_radius, bias, alpha, beta, channel_dim_of(data_format), None)


def lrn_grad(
    input_grads: Tensor,
    input_image: Tensor,
    output_image: Tensor | None,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    data_format: str = "NHWC",
) -> Tensor:
    """The gradient of `lrn`'s input.

    Args:
        input_grads: The gradient of `lrn`'s output.
        input_image: `lrn`'s input, of the same shape and dtype.
        output_image: `lrn`'s output, used as given. With None it is recomputed, which is faster.
        depth_radius, bias, alpha, beta, data_format: As given to `lrn`.

    Returns:
        A tensor with the shape, dtype and layout of `input_image`.
    """
    options = (depth_radius, bias, alpha, beta, channel_dim_of(data_format))
    return call_op(ops.lrn_grad.default, input_grads, input_image, output_image, *options)


def fused_batch_norm(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    *,
    exponential_avg_factor: float = 1.0,
    side_input: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float | Tensor = DEFAULT_SLOPE,
) -> FusedBatchNormResult:
    """`activation((x - m) * rsqrt(v + epsilon) * scale + offset + side_input)`, for each channel.

    Args:
        x: `(N, *, C)`, or `(N, C, *)` for "NCHW"; any float dtype and strides.
        scale, offset: `(C,)`, in float32 or x's dtype. None is 1 and 0.
        mean, variance: `(C,)`. Read in inference, and if `exponential_avg_factor` is not 1.
        epsilon: Added to the variance. It may be 0.
        data_format: "NHWC" for channels on the last axis, or "NCHW" for axis 1.
        is_training: Whether `m` and `v` are the batch's mean and biased variance, rather than
            `mean` and `variance`.
        exponential_avg_factor: The weight of this batch in `batch_mean` and `batch_variance`.
        side_input: Of x's shape and dtype.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu" or "gelu_tanh".
        negative_slope: For "leaky_relu": any finite number, or for a PReLU a tensor of 1 or C
            values, which gets a gradient.

    Returns:
        `y`, like `x`, and four `(C,)` vectors. In training, `batch_mean` and `batch_variance` are
        `mean` and `variance` moved towards the batch's mean and unbiased variance, and the two
        reserves are `m` and `v`. In inference all four are copies. No input is modified.
    """
    options = (epsilon, channel_dim_of(data_format), is_training, exponential_avg_factor)
    code = activation_code(activation)
    check_slope_is_used(negative_slope, code)
    if side_input is not None:
        x, side_input = promote_under_autocast(x, side_input)
    slope, slopes = slope_arguments(negative_slope, x)
    tail = (code, slope, False, slopes)
    out = call_fused_batch_norm(x, scale, offset, mean, variance, *options, side_input, *tail)
    # Indexed, because an fx proxy cannot be iterated.
    return FusedBatchNormResult(out[0], out[1], out[2], out[3], out[4])


def fused_batch_norm_grad(
    y_backprop: Tensor,
    x: Tensor,
    scale: Tensor | None,
    reserve_space_1: Tensor,
    reserve_space_2: Tensor,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> FusedBatchNormGradResult:
    """The gradients of `fused_batch_norm`'s `x`, `scale` and `offset`, given that of `y`.

    Args:
        y_backprop: Like `x`. After a fused activation, take it back through that first.
        x, scale, epsilon, data_format, is_training: As given to `fused_batch_norm`.
        reserve_space_1, reserve_space_2: The `(C,)` mean and biased variance that it returned,
            which are trusted as given.

    Returns:
        `x_backprop`, like `x`, and the `(C,)` vectors `scale_backprop` and `offset_backprop`.
    """
    tensors = (y_backprop, x, scale, reserve_space_1, reserve_space_2)
    options = (epsilon, channel_dim_of(data_format), is_training)
    out = call_op(ops.fused_batch_norm_grad.default, *tensors, *options)
    return FusedBatchNormGradResult(out[0], out[1], out[2])


def fused_group_norm(
    x: Tensor,
    num_groups: int,
    scale: Tensor | None,
    offset: Tensor | None,
    epsilon: float = 1e-5,
    data_format: str = "NHWC",
    *,
    side_input: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float | Tensor = DEFAULT_SLOPE,
) -> Tensor:
    """`activation((x - m) * rsqrt(v + epsilon) * scale + offset + side_input)`.

    `m` and `v` are the mean and the biased variance of each sample's group of channels.

    Args:
        x: `(N, *, C)`, or `(N, C, *)` for "NCHW"; any float dtype and strides.
        num_groups: Any number that divides C. With C groups it is an instance norm.
        scale, offset: `(C,)`, or `(N, C)` for an adaptive norm, in float32 or x's dtype. None is
            1 and 0.
        epsilon, data_format, side_input, activation, negative_slope: As in `fused_batch_norm`.

    Returns:
        A tensor with the shape, dtype and layout of `x`.
    """
    dim, code = channel_dim_of(data_format), activation_code(activation)
    check_slope_is_used(negative_slope, code)
    if side_input is not None:
        x, side_input = promote_under_autocast(x, side_input)
    scale, offset = widened_under_autocast(scale, x), widened_under_autocast(offset, x)
    tail = (side_input, code, *slope_arguments(negative_slope, x))
    return call_fused_group_norm(x, num_groups, scale, offset, epsilon, dim, *tail, False)[0]


def fused_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    epsilon: float = 1e-5,
    data_format: str = "NHWC",
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation((x - m) * rsqrt(v + epsilon) * scale + offset)`.

    `m` and `v` are the mean and the biased variance of each pixel's channels.

    Args:
        x: `(N, *, C)`, or `(N, C, *)` for "NCHW"; any float dtype and strides.
        scale, offset, epsilon, data_format, activation: As in `fused_batch_norm`.
        negative_slope: For "leaky_relu": any finite number.

    Returns:
        A tensor with the shape, dtype and layout of `x`.
    """
    operands = _operands(x, scale, offset, epsilon, data_format)
    return call_layer_norm(*operands, *_activation(activation, negative_slope), False)


def fused_rms_norm(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    epsilon: float = 1e-6,
    data_format: str = "NHWC",
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(x * rsqrt(mean(x^2) + epsilon) * scale + offset)`, over each pixel's channels.

    Its arguments and its result are those of `fused_layer_norm`.
    """
    operands = _operands(x, scale, offset, epsilon, data_format)
    return call_rms_norm(*operands, *_activation(activation, negative_slope), False, False)


def global_response_norm(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    epsilon: float = 1e-6,
    data_format: str = "NHWC",
) -> Tensor:
    """ConvNeXt-V2's GRN: `x + scale * x * g / (mean(g) + epsilon) + offset`.

    `g` is the L2 norm of each sample's channel, and its mean is over the sample's channels. The
    arguments and the result are those of `fused_layer_norm`.
    """
    return call_response_norm(*_operands(x, scale, offset, epsilon, data_format), False)


def _operands(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, data_format: str
) -> tuple[object, ...]:
    vectors = widened_under_autocast(scale, x), widened_under_autocast(offset, x)
    return x, *vectors, epsilon, channel_dim_of(data_format)


def _activation(name: str | None, negative_slope: float) -> tuple[int, float]:
    check_slope_is_a_number(negative_slope)
    check_slope_is_used(negative_slope, code := activation_code(name))
    return code, negative_slope


def relu(features: Tensor) -> Tensor:
    """`max(features, 0)`, with `relu_grad` as its gradient.

    Args:
        features: Of any shape, and any float or integer dtype.

    Returns:
        A tensor like `features`.
    """
    return call_relu(features)


def relu_grad(gradients: Tensor, features: Tensor) -> Tensor:
    """`gradients * (features > 0)`. It is a product, so a masked inf or NaN gradient gives NaN.

    Args:
        gradients: The gradient of ReLU's output.
        features: ReLU's input or its output, of the same shape and dtype.

    Returns:
        A tensor like `features`.
    """
    return call_op(ops.relu_grad.default, gradients, features)
