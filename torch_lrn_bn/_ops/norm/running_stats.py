"""The update of running statistics as an op of its own, which is how graphs hold it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import call_below_autograd, ops, registry
from ..rules import register_rules
from ..standard import call_op, register_autograd_kernel
from .reruns import counts_batch

_op = ops._update_running_stats.default


class Tracking(NamedTuple):
    """A layer's running statistics, and how a batch moves them."""

    mean: Any = None
    variance: Any = None
    batches: Any = None
    momentum: float | None = 0.0
    guarded: bool = True  # against statistics that are not finite, and a checkpoint's second run
    biased: bool = False
    skipped: Tensor | None = None  # see csrc/core/running_stats.h


UNTRACKED = Tracking()


def update(tracking: Tracking, mean: Tensor, variance: Tensor, count: Tensor | None) -> None:
    """Where `count` is given and holds 0, nothing changes."""
    state = (tracking.mean, tracking.variance, tracking.batches)
    call_op(_op, *state, mean, variance, tracking.momentum, count, tracking.guarded)


class _Arguments(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    batches: Tensor | None
    mean: Tensor
    variance: Tensor
    momentum: float | None
    total_count: Tensor | None
    guarded: bool


def _autograd_kernel(a: _Arguments) -> None:
    # A compiled graph may be re-run too, so it asks here, each time it runs. A graph that is being
    # traced, on tensor subclasses, must keep the op whenever that happens.
    if not a.guarded or type(a.mean) is not Tensor or counts_batch(a.running_mean):
        call_below_autograd(_op, *a)


def _standard_form(a: _Arguments) -> None:
    moves = (a.mean.isfinite() & a.variance.isfinite()) | (not a.guarded)
    counts = moves.any() | (a.momentum is not None)
    if a.total_count is not None:
        counts = counts & (a.total_count != 0)
    weight: Any = a.momentum
    if a.batches is not None:
        weight = 1 / (a.batches + 1).to(a.mean.dtype) if a.momentum is None else a.momentum
        a.batches.add_(counts.to(a.batches.dtype))
    for running, batch in (a.running_mean, a.mean), (a.running_var, a.variance):
        running.copy_(torch.where(moves & counts, (1 - weight) * running + weight * batch, running))


def _update_each(info: Any, in_dims: Sequence[int | None], *args: Tensor) -> tuple[None, None]:
    pairs = list(zip(args, in_dims, strict=True))
    if any(state is not None and dim is None for state, dim in pairs[:3]):
        raise RuntimeError(
            "Under vmap, a batch norm layer in training cannot update one set of running "
            "statistics from many batches. Call eval() or freeze(), build it with "
            "track_running_stats=False, or map over its buffers too."
        )
    for index in range(info.batch_size):
        _op(*(arg if dim is None else arg.select(dim, index) for arg, dim in pairs))
    return None, None


register_autograd_kernel(_op, lambda *args: _autograd_kernel(_Arguments(*args)))
# ONNX has no state.
register_rules(_op, lambda _: None, None, _standard_form, lambda _: None, _Arguments)
torch.library.register_vmap(_op, _update_each, lib=registry)
