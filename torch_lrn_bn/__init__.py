"""Fast, accurate LRN, GRN and fused batch, group, instance, layer and RMS norm for PyTorch.

The functions here follow TensorFlow's ops and default to NHWC. The layers in `torch_lrn_bn.nn` sit
in PyTorch models and default to NCHW.
"""

from . import _native, _stored, nn  # noqa: F401  (first, as it refuses a torch that is too old)
from ._compare import Comparison, ComparisonRow, compare
from ._compare.checkpointing import CheckpointedForward, checkpoint_blocks
from ._convert import conversion_report, convert, revert
from ._convert.synchronize import convert_sync_batchnorm
from ._functional import (
    FusedBatchNormGradResult,
    FusedBatchNormResult,
    fused_batch_norm,
    fused_batch_norm_grad,
    fused_group_norm,
    fused_layer_norm,
    fused_rms_norm,
    global_response_norm,
    lrn,
    lrn_grad,
    relu,
    relu_grad,
)
from ._graph.backend_report import backend_report
from ._graph.report import ConversionReport, LayerReport, PlanReport, RegionReport
from ._memory.attached import SaveMemoryHook
from ._memory.block import SavedMemory, save_memory
from ._native.cpu import get_instruction_set, instruction_sets, set_instruction_set
from ._ops.batch_norm_ops import FusedBatchNormFunction
from ._ops.channel_norm_ops import (
    FusedLayerNormFunction,
    FusedRMSNormFunction,
    GlobalResponseNormFunction,
)
from ._ops.group_norm_ops import FusedGroupNormFunction
from ._ops.lrn import LRNFunction
from ._ops.relu import ReluFunction
from ._ops.standard import decompositions
from ._version import __version__ as __version__
from .nn._handled import Handler, register_handler

__all__ = [
    "CheckpointedForward",
    "Comparison",
    "ComparisonRow",
    "ConversionReport",
    "FusedBatchNormFunction",
    "FusedBatchNormGradResult",
    "FusedBatchNormResult",
    "FusedGroupNormFunction",
    "FusedLayerNormFunction",
    "FusedRMSNormFunction",
    "GlobalResponseNormFunction",
    "Handler",
    "LRNFunction",
    "LayerReport",
    "PlanReport",
    "RegionReport",
    "ReluFunction",
    "SaveMemoryHook",
    "SavedMemory",
    "backend_report",
    "checkpoint_blocks",
    "compare",
    "conversion_report",
    "convert",
    "convert_sync_batchnorm",
    "decompositions",
    "fused_batch_norm",
    "fused_batch_norm_grad",
    "fused_group_norm",
    "fused_layer_norm",
    "fused_rms_norm",
    "get_instruction_set",
    "global_response_norm",
    "instruction_sets",
    "lrn",
    "lrn_grad",
    "nn",
    "register_handler",
    "relu",
    "relu_grad",
    "revert",
    "save_memory",
    "set_instruction_set",
]

# Pickles record a class's module, and the private ones may be renamed.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
_stored.open_old_paths()
