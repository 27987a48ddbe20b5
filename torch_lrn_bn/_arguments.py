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


def _is_channels_last(x: Tensor) -> bool:
    """Whether torch would call it so. A slice of such a tensor counts.

    Under vmap, `is_contiguous` takes no memory format.
    """
    if x.dim() == 4:
        n, c, h, w = x.stride()
        return n >= h >= w >= c > 0 or x.movedim(1, -1).is_contiguous()
    if x.dim() == 5:
        n, c, d, h, w = x.stride()
        return n >= d >= h >= w >= c > 0 or x.movedim(1, -1).is_contiguous()
    return False


def _only_looks_channels_last(x: Tensor) -> bool:
    """Of a contiguous tensor with axes of size 1. A convolution would take it for channels last."""
    if x.dim() < 4 or x.stride(1) != 1 or not x.is_cpu:  # CUDA's batch norm hands that on
        return False
    return x.stride(-1) != 1 or x.stride(0) != x.shape[1]


def has_torchs_layout(x: Tensor) -> bool:
    if not x.is_contiguous():
        return _is_channels_last(x)
    return x.dim() < 4 or x.stride(1) != 1 or not _only_looks_channels_last(x)


def laid_out_as_by_torch(x: Tensor) -> Tensor:
    """torch's batch norm returns contiguous or channels_last, and a later `view` relies on it."""
    if not isinstance(x, Tensor) or has_torchs_layout(x):
        return x
    return x.contiguous().flatten().view(x.shape)


def plainly_contiguous(x: Tensor) -> Tensor:
    """As torch's elementwise ops return a tensor that is in both layouts at once."""
    is_ambiguous = isinstance(x, Tensor) and x.is_contiguous() and _only_looks_channels_last(x)
    return x.flatten().view(x.shape) if is_ambiguous else x
