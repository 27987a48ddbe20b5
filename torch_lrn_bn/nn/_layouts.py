"""The layouts in which torch's own norms return their results. The kernels hand on the input's."""

import functools

import torch
from torch import Tensor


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


def laid_out_in_order(x: Tensor, axes: tuple[int, ...] | list[int]) -> Tensor:
    """Dense, with its axes in that order in memory."""
    return x.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])


def suggests_channels_last(x: Tensor) -> bool:
    """torch's own reading of the strides, which also decides for axes of size 1."""
    if x.dim() not in (4, 5) or (least := x.stride(1)) == 0:
        return False
    for axis in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.shape[axis]
    return True


@functools.cache
def _group_norm_keeps_channels_last(device: torch.device) -> bool:
    """On CUDA only newer releases do."""
    x = torch.zeros(1, 2, 2, 2, device=device).movedim(-1, 1)
    return not torch.group_norm(x, 1).is_contiguous()


def group_norm_returns_channels_last(x: Tensor) -> bool:
    return suggests_channels_last(x) and (x.is_cpu or _group_norm_keeps_channels_last(x.device))


def laid_out_as_by_instance_norm(x: Tensor) -> Tensor:
    x = x if x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
    return x.flatten().view(x.shape) if suggests_channels_last(x) else x


def laid_out_as_by_group_norm(x: Tensor) -> Tensor:
    if not group_norm_returns_channels_last(x):
        return laid_out_as_by_instance_norm(x)
    last = x.movedim(1, -1)
    return x if last.is_contiguous() else last.contiguous().movedim(-1, 1)
