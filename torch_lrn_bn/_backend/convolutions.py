"""Which convolutions torch gets right in channels last.

oneDNN's kernels for that layout return wrong weight gradients, crash or hang where the padding is a
large part of the tensor. The bounds here come from a sweep against float64, which is a test.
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


def axis_is_safe(
    larger: int,
    smaller: int,
    kernel: int,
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
    return span == 1 or (guard_or_false(smaller >= 2) and guard_or_false(larger >= least))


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
    settings = (weight.shape[2:], _for_each_axis(a.get("dilation", 1), axes), paddings)
    return all(
        isinstance(dilation, int)
        and isinstance(padding, int)
        and axis_is_safe(larger, smaller, int(kernel), dilation, padding, axes, y.dtype)
        for larger, smaller, kernel, dilation, padding in zip(*sizes, *settings, strict=True)
    )
