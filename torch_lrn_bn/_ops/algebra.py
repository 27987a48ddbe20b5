"""Helpers for the derivatives that have no kernel: forward mode, and second and higher orders.

Those are written in differentiable torch operations, so they can be differentiated again.
"""

import torch
from torch import Tensor

from .arguments import statistics_dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(statistics_dtype(tensor))


def channels_last(tensor: Tensor | None, like: Tensor, channel_dim: int) -> Tensor:
    """`tensor` widened, with channels on the last axis. None gives zeros, shaped as `like`."""
    if tensor is None:
        tensor = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
    return widen(tensor).movedim(channel_dim, -1)


def restore(tensor: Tensor, like: Tensor, channel_dim: int) -> Tensor:
    """Undoes `channels_last`."""
    return tensor.movedim(-1, channel_dim).to(like.dtype)
