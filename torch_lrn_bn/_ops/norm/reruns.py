"""Counts each batch once, though a checkpoint runs its layers again during backward.

A call is taken for a re-run only where its layer has had a first run that could be repeated, and
autograd has called what repeats it. Any other call counts, as in torch's layers.
"""

import itertools
import traceback

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import backward_pass_id, forward_grad_is_enabled, saved_tensor_hooks

# By a layer's running mean: how many of its first runs have left the counting to their re-run.
_owed = WeakIdKeyDictionary()


def _is_rerun() -> bool:
    """From an autograd.Function's backward or an unpack hook, rather than a gradient's hook."""
    frames = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    called = list(itertools.takewhile("_engine_run_backward".__ne__, frames))
    return called[-1].startswith("apply") or any("unpack" in name for name in called)


def counts_batch(running_mean: Tensor, tracks: bool = True) -> bool:
    """Whether the training call that is being made moves the statistics.

    It does not `track` where `track_running_stats` is off, as fairscale has it for first runs.
    """
    if backward_pass_id() == -1 or not _is_rerun():
        # It could run again from the forward of an autograd.Function, or under hooks.
        if not forward_grad_is_enabled() or saved_tensor_hooks() is not None:
            _owed[running_mean] = _owed.get(running_mean, 0) + (not tracks)
        return tracks
    owed = _owed.get(running_mean)
    if owed and (tracks or torch.is_grad_enabled()):  # else a further re-run is to come
        _owed[running_mean] = owed - 1
    return tracks and owed != 0
