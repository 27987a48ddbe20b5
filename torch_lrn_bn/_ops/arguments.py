"""What the ops take: integers in place of the public strings, and tensors of matching dtypes."""

from typing import cast

import torch
from torch import Tensor
from torch.fx import Proxy

from .activations import ACTIVATIONS, DEFAULT_SLOPE, LEAKY_RELU

NARROW = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *NARROW)
_CHANNEL_DIMS = {"NHWC": -1, "NDHWC": -1, "NWC": -1, "NCHW": 1, "NCDHW": 1, "NCW": 1}


def channel_dim_of(data_format: str) -> int:
    try:
        return _CHANNEL_DIMS[data_format.upper()]
    except (KeyError, AttributeError):
        raise ValueError(
            "data_format must be NHWC, NDHWC or NWC (channels on the last axis), or NCHW, NCDHW "
            f"or NCW (channels on axis 1), but got {data_format!r}"
        ) from None


def statistics_dtype(x: Tensor) -> torch.dtype:
    """The dtype that `x` is computed in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def check_slope_is_used(negative_slope: float | Tensor, activation: int) -> None:
    is_default = not isinstance(negative_slope, Tensor | Proxy) and negative_slope == DEFAULT_SLOPE
    if activation != LEAKY_RELU and not is_default:
        raise ValueError(
            'negative_slope needs activation="leaky_relu", but the activation is '
            f"{ACTIVATIONS[activation].name!r}"
        )


def check_slope_is_a_number(negative_slope: object) -> None:
    if isinstance(negative_slope, Tensor):
        raise TypeError("layer and RMS norm take no PReLU: negative_slope must be a number")


def slope_arguments(negative_slope: float | Tensor, x: Tensor) -> tuple[float, Tensor | None]:
    """The ops' negative_slope and negative_slopes. A tensor of one value is taken like a number."""
    if isinstance(negative_slope, Proxy):
        return DEFAULT_SLOPE, cast(Tensor, negative_slope.reshape(-1))
    if not isinstance(negative_slope, Tensor):
        return negative_slope, None
    if negative_slope.numel() != 1:
        return DEFAULT_SLOPE, widened_under_autocast(negative_slope, x)
    slopes = negative_slope if negative_slope.dim() == 1 else negative_slope.reshape(1)
    if isinstance(x, Tensor) and slopes.dtype not in (x.dtype, torch.float32):
        slopes = slopes.to(statistics_dtype(x))
    return DEFAULT_SLOPE, slopes.to(x.device) if isinstance(x, Tensor) else slopes


def is_autocast(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def widened_under_autocast(vector: Tensor | None, x: Tensor) -> Tensor | None:
    """A scale that a linear layer has made has 16 bits there, whatever x has."""
    if isinstance(vector, Tensor) and isinstance(x, Tensor) and vector.dtype != x.dtype:
        return vector.float() if vector.dtype in NARROW and is_autocast(x) else vector
    return vector


def promote_under_autocast(x: Tensor, side_input: Tensor) -> tuple[Tensor, Tensor]:
    """Autocast mixes dtypes in a residual block, where `bn(x) + side_input` takes the wider one."""
    if (
        isinstance(x, Tensor)
        and isinstance(side_input, Tensor)
        and x.dtype != side_input.dtype
        and x.is_floating_point()
        and side_input.is_floating_point()
        and is_autocast(x)
    ):
        dtype = torch.promote_types(x.dtype, side_input.dtype)
        return x.to(dtype), side_input.to(dtype)
    return x, side_input
