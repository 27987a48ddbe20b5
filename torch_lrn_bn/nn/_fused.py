"""The options of the layers that have an add and an activation of their own."""

import math

from torch import Tensor, nn

from .._ops.activations import activation_code
from .._ops.arguments import channel_dim_of, check_slope_is_used, slope_arguments
from .._ops.norm.tail import Tail, own_tail
from ._norm import NormLayer


def check_options(
    eps: float, data_format: str, activation: str | None, negative_slope: float | Tensor
) -> None:
    channel_dim_of(data_format)
    code = activation_code(activation)
    if not (math.isfinite(eps) and eps >= 0):
        raise ValueError(f"eps must be finite and at least 0, but got {eps!r}")
    if not isinstance(negative_slope, nn.Parameter):
        if isinstance(negative_slope, Tensor) and negative_slope.numel() != 1:
            raise TypeError("a negative_slope for each channel must be a torch.nn.Parameter")
        if not math.isfinite(negative_slope):
            raise ValueError(f"negative_slope must be finite, but got {negative_slope!r}")
    check_slope_is_used(negative_slope, code)


class FusedLayer(NormLayer):
    data_format: str = "NCHW"
    activation: str | None = None

    # It has no default on the class, which would hide a parameter of that name.
    negative_slope: float | Tensor

    def _set_options(
        self, data_format: str, activation: str | None, negative_slope: float | Tensor
    ) -> None:
        self.data_format, self.activation = data_format, activation
        self.negative_slope = negative_slope

    def _tail(self, x: Tensor, side_input: Tensor | None) -> Tail:
        code, slope, slopes = activation_code(self.activation), self.negative_slope, None
        if type(slope) is not float:
            slope, slopes = slope_arguments(slope, x)
        return own_tail(side_input, slopes, code, slope)

    def _options_repr(self) -> str:
        options = f"data_format={self.data_format!r}, activation={self.activation!r}"
        if self.activation != "leaky_relu":
            return options
        slope = self.negative_slope
        text = f"{slope.numel()} learned" if isinstance(slope, nn.Parameter) else slope
        return f"{options}, negative_slope={text}"
