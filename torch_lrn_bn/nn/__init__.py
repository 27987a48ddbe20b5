"""Layers. They sit in PyTorch models, and keep its defaults: channels are on axis 1."""

from ._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, FusedBatchNorm
from ._channel_norms import FusedLayerNorm, FusedRMSNorm, GlobalResponseNorm
from ._group_norm import FusedGroupNorm, GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from ._handled import unpickle_handled_layer
from ._lrn import LRN, LocalResponseNorm
from ._relu import ReLU
from ._sync_batch_norm import SyncBatchNorm

__all__ = [
    "LRN",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "FusedBatchNorm",
    "FusedGroupNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "GlobalResponseNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LocalResponseNorm",
    "ReLU",
    "SyncBatchNorm",
    "unpickle_handled_layer",
]

# Pickles record a class's module, and the private ones may be renamed.
for _name in __all__:
    globals()[_name].__module__ = __name__
