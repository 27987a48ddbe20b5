"""Group norm, and instance norm as one channel a group. It is laid out as batch_norm/ is."""

from . import fakes, grad, standard  # noqa: F401  (they register kernels)
from .norm import GroupNorm
from .op import FusedGroupNormFunction, call_fused_group_norm

__all__ = ["FusedGroupNormFunction", "GroupNorm", "call_fused_group_norm"]
