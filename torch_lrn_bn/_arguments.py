"""What the ops take: integers in place of the public strings, and tensors of matching dtypes."""

import torch
from torch import Tensor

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


def promote_under_autocast(x: Tensor, side_input: Tensor) -> tuple[Tensor, Tensor]:
    """Autocast mixes dtypes in a residual block, where `bn(x) + side_input` takes the wider one."""
    if (
        isinstance(x, Tensor)
        and isinstance(side_input, Tensor)
        and x.dtype != side_input.dtype
        and x.is_floating_point()
        and side_input.is_floating_point()
        and x.device.type != "meta"
        and torch.is_autocast_enabled(x.device.type)
    ):
        dtype = torch.promote_types(x.dtype, side_input.dtype)
        return x.to(dtype), side_input.to(dtype)
    return x, side_input
