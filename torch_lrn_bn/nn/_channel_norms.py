"""FusedLayerNorm, FusedRMSNorm and GlobalResponseNorm."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops.activations import DEFAULT_SLOPE
from .._ops.arguments import channel_dim_of, check_slope_is_a_number
from .._ops.channel_norms import ChannelNorm, LayerNorm, ResponseNorm, RmsNorm
from .._ops.norm.kind import NormCall
from ._fused import FusedLayer, check_options
from ._fx import record_as_leaf, refuse_scripting
from ._norm import check_channels

_Device = torch.device | str | int | None


class ChannelNormLayer(FusedLayer):
    _kind: ClassVar[type[ChannelNorm]]
    num_channels: int
    eps: float

    __prepare_scriptable__ = refuse_scripting

    def _take_options(
        self, num_channels: int, data_format: str, activation: str | None, negative_slope: float
    ) -> None:
        check_slope_is_a_number(negative_slope)
        check_options(self.eps, data_format, activation, negative_slope)
        self.num_channels = num_channels
        self._set_options(data_format, activation, negative_slope)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy) and (node := record_as_leaf(self, x)) is not None:
            return node
        dim, (weight, bias) = channel_dim_of(self.data_format), self._weight_and_bias()
        if weight is None and isinstance(x, Tensor) and x.dim() >= 2:
            check_channels(x, dim, self.num_channels, "num_channels")
        return self._run(NormCall(x, weight, bias, self._kind(self.eps, dim), self._tail(x, None)))

    def extra_repr(self) -> str:
        parameters = f"affine={self.weight is not None}, bias={self.bias is not None}"
        return f"{self.num_channels}, eps={self.eps}, {parameters}, {self._options_repr()}"


class FusedLayerNorm(ChannelNormLayer, torch.nn.LayerNorm):
    """Layer norm over the channels of each pixel, and an optional activation, from rank 2 up.

    The `state_dict` is that of `torch.nn.LayerNorm(num_channels)`.

    Args:
        num_channels: C.
        eps: Added to the variance. It may be 0.
        affine: Whether there is a `weight`.
        bias: Whether there is a `bias` too.
        data_format, activation: As in `FusedBatchNorm`.
        negative_slope: For "leaky_relu": any finite number.

    Shape:
        The input and the output are `(N, C, *)`, or `(N, *, C)` for "NHWC".
    """

    _kind = LayerNorm

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> None:
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self._take_options(num_channels, data_format, activation, negative_slope)


class FusedRMSNorm(ChannelNormLayer, torch.nn.RMSNorm):
    """RMS norm over the channels of each pixel, with the arguments of `FusedLayerNorm`.

    Without a bias, the `state_dict` is that of `torch.nn.RMSNorm(num_channels)`.
    """

    _kind = RmsNorm
    eps: float

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-6,
        affine: bool = True,
        bias: bool = False,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> None:
        super().__init__(num_channels, eps, affine, device, dtype)
        self._take_options(num_channels, data_format, activation, negative_slope)
        self.register_parameter(
            "bias", _zeros(num_channels, device, dtype) if affine and bias else None
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if (bias := getattr(self, "bias", None)) is not None:
            torch.nn.init.zeros_(bias)


class GlobalResponseNorm(ChannelNormLayer):
    """ConvNeXt-V2's GRN; see `global_response_norm`.

    Its `weight` and `bias` have C values, and start at 0, so that it starts as the identity.

    Args:
        num_channels: C.
        eps: Added to the mean of the channels' norms. It may be 0.
        data_format: "NCHW" for `(N, C, *)`, or "NHWC" for `(N, *, C)`.
    """

    _kind = ResponseNorm

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-6,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self.eps = eps
        self._take_options(num_channels, data_format, None, DEFAULT_SLOPE)
        self.weight, self.bias = (_zeros(num_channels, device, dtype) for _ in range(2))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, data_format={self.data_format!r}"


def _zeros(size: int, device: _Device, dtype: torch.dtype | None) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(size, device=device, dtype=dtype))
