"""Batch norm. It reaches autograd by two routes, which share backward.py:

- op.py: `FusedBatchNormFunction`, the Autograd kernel of the functional op that tracers see.
- layer.py: `LayerFunction`, for eager layers, which also move running statistics or synchronise.
"""

from . import grad, standard  # noqa: F401  (they register kernels)
from .op import FusedBatchNormFunction, call_fused_batch_norm

__all__ = ["FusedBatchNormFunction", "call_fused_batch_norm"]
