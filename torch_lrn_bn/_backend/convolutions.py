"""Which convolutions torch gets right in channels last.

oneDNN's kernels for that layout return wrong weight gradients, crash or hang where the padding is a
large part of the tensor, and for some strided kernels of one value. The bounds here come from a
sweep against float64, which is a test.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._graph.calls import name_of_call
from .values import tensor_of

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_PARAMETERS[:5], "output_padding", "groups", "dilation")
_WIDEST_SPAN = 9  # of a kernel that is dilated or has 16 bits
_CHANNELS_IN_A_VECTOR = 16  # with AVX-512


def axis_is_safe(
    larger: int,
    smaller: int,
    kernel: int,
    stride: int,
    dilation: int,
    padding: int,
    axes: int,
    dtype: torch.dtype,
) -> bool:
    """The sizes are the input's and the output's, or for a transposed convolution the reverse."""
    span, hazards = (kernel - 1) * dilation + 1, (dilation > 1) + (dtype.itemsize == 2)
    if 2 * padding >= span or hazards == 2 or (hazards and span > _WIDEST_SPAN):
        return False
    least = span * (axes - 1)
    if span == 1:
        return stride == 1 or guard_or_false(smaller >= 2)
    return guard_or_false(smaller >= 2) and guard_or_false(larger >= least)


def channels_are_safe(weight_shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A strided 1x1 kernel's weight gradient overruns its working memory on few channels."""
    _, channels, *kernel = weight_shape
    is_strided_point = max(map(int, kernel)) == 1 and max(strides) > 1
    return not is_strided_point or guard_or_false(channels >= _CHANNELS_IN_A_VECTOR)


def _for_each_axis(value: object, axes: int) -> Sequence[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return [*values] * (axes // len(values))


def is_right_in_channels_last(node: fx.Node) -> bool:
    is_transposed = "transpose" in name_of_call(node)
    a = dict(zip(_TRANSPOSED if is_transposed else _PARAMETERS, node.args, strict=False))
    a |= node.kwargs
    x, weight, y = tensor_of(a["input"]), tensor_of(a["weight"]), tensor_of(node)
    if x is None or weight is None or x.dim() != weight.dim() or x is weight:
        return False
    axes, padding = x.dim() - 2, a.get("padding", 0)
    paddings = _for_each_axis(0 if isinstance(padding, str) else padding, axes)  # never too wide
    sizes = (y.shape[2:], x.shape[2:]) if is_transposed else (x.shape[2:], y.shape[2:])
    strides, dilations = (_for_each_axis(a.get(name, 1), axes) for name in ("stride", "dilation"))
    if not all(isinstance(value, int) for value in (*strides, *dilations, *paddings)):
        return False
    settings = (map(int, weight.shape[2:]), strides, dilations, paddings)
    return channels_are_safe(weight.shape, strides) and all(
        axis_is_safe(larger, smaller, kernel, stride, dilation, padding, axes, y.dtype)
        for larger, smaller, kernel, stride, dilation, padding in zip(
            *sizes, *settings, strict=True
        )
    )
