"""Batch norm. It reaches autograd in two ways, which share `BatchNorm.gradients`:

- op.py: `FusedBatchNormFunction`, the Autograd kernel of the functional op that tracers see.
- norm.py: `BatchNorm`, for eager layers, which also move running statistics or synchronise.
"""

from . import fakes, grad, standard  # noqa: F401  (they register kernels)
from .norm import BatchNorm
from .op import FusedBatchNormFunction, call_fused_batch_norm

__all__ = ["BatchNorm", "FusedBatchNormFunction", "call_fused_batch_norm"]
