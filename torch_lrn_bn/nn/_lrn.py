"""The local response normalization layers."""

import operator

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops.arguments import channel_dim_of
from .._ops.lrn import call_lrn, options_of_torchs
from ._fx import record_as_leaf, refuse_scripting
from ._layouts import plainly_contiguous
from ._namesake import Namesake
from ._norm import has_no_kernels

_TORCHS = Namesake(torch.nn.LocalResponseNorm, "local_response_norm")


def _check_integer(name: str, value: int, least: int) -> None:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but got {value!r}")


class LRN(torch.nn.Module):
    """TensorFlow's local response normalization: `x / (bias + alpha * sum(x^2)) ** beta`.

    Args:
        depth_radius: The sum runs over the channels within this distance of each one.
        bias, alpha, beta: As in the formula. `alpha` is not divided by the window's size.
        data_format: "NCHW" for channels on axis 1, or "NHWC" for the last axis.
        radius_after: The window's reach towards higher channels, if it is not `depth_radius`.

    Shape:
        The input and the output are `(N, C, *)`, or `(N, *, C)` for "NHWC".
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        depth_radius: int = 5,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        data_format: str = "NCHW",
        *,
        radius_after: int | None = None,
    ) -> None:
        super().__init__()
        _check_integer("depth_radius", depth_radius, 0)
        if radius_after is not None:
            _check_integer("radius_after", radius_after, 0)
        channel_dim_of(data_format)
        self.depth_radius = depth_radius
        self.bias = bias
        self.alpha = alpha
        self.beta = beta
        self.data_format = data_format
        self.radius_after = radius_after

    @classmethod
    def from_onnx(
        cls, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
    ) -> "LRN":
        """The layer for an ONNX `LRN` node's attributes.

        `alpha` is divided by `size`, and an even window reaches further towards higher channels.
        """
        _check_integer("size", size, 1)
        radius_after = None if size % 2 else size // 2
        return cls((size - 1) // 2, bias, alpha / size, beta, radius_after=radius_after)

    @classmethod
    def from_caffe(
        cls, local_size: int = 5, alpha: float = 1.0, beta: float = 0.75, k: float = 1.0
    ) -> "LRN":
        """The layer for a Caffe `LRN` layer's parameters, with `norm_region: ACROSS_CHANNELS`.

        `alpha` is divided by `local_size`, which must be odd, as in Caffe.
        """
        _check_integer("local_size", local_size, 1)
        if local_size % 2 == 0:
            raise ValueError(f"local_size must be odd, as in Caffe, but got {local_size}")
        return cls.from_onnx(local_size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        dim = channel_dim_of(self.data_format)
        return call_lrn(
            input, self.depth_radius, self.bias, self.alpha, self.beta, dim, self.radius_after
        )

    def extra_repr(self) -> str:
        after = "" if self.radius_after is None else f", radius_after={self.radius_after}"
        return (
            f"depth_radius={self.depth_radius}, bias={self.bias}, alpha={self.alpha}, "
            f"beta={self.beta}, data_format={self.data_format!r}{after}"
        )


class LocalResponseNorm(torch.nn.LocalResponseNorm):
    """A drop-in for `torch.nn.LocalResponseNorm`, with its arguments. It takes `(N, C, L, *)`."""

    __prepare_scriptable__ = refuse_scripting

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        _check_integer("size", size, 1)
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        if _TORCHS.is_patched() or has_no_kernels(input):
            return super().forward(input)
        if isinstance(input, Proxy) and (node := record_as_leaf(self, input)) is not None:
            return node
        if isinstance(input, Tensor) and input.dim() < 3:
            raise ValueError(
                f"input must have 3 or more dimensions, (N, C, ...), but got {input.dim()}"
            )
        options = options_of_torchs(self.size, self.alpha, self.beta, self.k)
        return call_lrn(plainly_contiguous(input), *options)
