"""Importing this loads Dynamo, which is slow, so only code that Dynamo is tracing does."""

import warnings

import torch

from .. import _compat


@torch.compiler.allow_in_graph
def save_memory_here(warns: bool) -> None:
    """The backend "torch_lrn_bn" takes this out of the graph. Any other comes to call it."""
    if warns and torch.is_grad_enabled() and not _compat.is_dry_run():
        message = 'save_memory saves nothing in compiled code but with backend="torch_lrn_bn"'
        warnings.warn(message, stacklevel=1)
