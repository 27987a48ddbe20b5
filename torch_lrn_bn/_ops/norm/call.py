"""Runs one call of a norm layer, running statistics included."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ... import _memory
from ..._compat import lean_apply
from ..dispatch import is_plain_eager
from . import backward
from .kind import Norm, NormCall
from .reruns import counts_batch
from .running_stats import UNTRACKED
from .tail import Tail


class LayerFunction(torch.autograd.Function):
    """Autograd's cost grows with a Function's inputs and outputs, and decides the time of a small
    layer. So this one has only those with derivatives, and the `rest` of the call travels together.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        side_input: Tensor | None,
        slopes: Tensor | None,
        rest: tuple[Norm, Tail],
    ) -> Tensor:
        norm, tail = rest
        results = norm.forward(x, scale, offset, tail)
        call = tuple.__new__(NormCall, (x, scale, offset, norm, tail))
        backward.save(ctx, call, results, ctx.needs_input_grad)
        return results[0]

    # Where a rank's gradient is None, autograd fills in zeros, so that it joins the collective.
    backward = staticmethod(backward.gradients)


# Callers have ruled out the transforms that torch's own `apply` looks for.
record = lean_apply(LayerFunction)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def records_gradient(call: NormCall) -> bool:
    x, scale, offset, _, (side_input, slopes, _, _, _) = call
    return torch.is_grad_enabled() and needs_gradient(x, scale, offset, side_input, slopes)


def has_fixed_statistics(norm: Norm) -> bool:
    if norm.of_input:
        return True
    mean, variance = norm.tracking.mean, norm.tracking.variance
    return not (mean is None or variance is None or mean.requires_grad or variance.requires_grad)


def counting_once(norm: Any) -> Any:
    """The norm for a call that is made now, and not traced."""
    tracking = norm.tracking
    if tracking.guarded and norm.of_input and tracking.mean is not None:
        return norm if counts_batch(tracking.mean) else norm._replace(tracking=UNTRACKED)
    return norm


def run(call: NormCall) -> Tensor:
    x, scale, offset, norm, tail = call
    side_input, slopes, _, _, _ = tail
    is_plain = norm.peers is None and is_plain_eager((x, scale, offset, side_input, slopes))
    if not (is_plain and has_fixed_statistics(norm)):
        return norm.in_steps(call)
    norm = counting_once(norm)
    if records_gradient(call):
        return record(x, scale, offset, side_input, slopes, (norm, tail))
    if _memory.open_blocks and torch.is_grad_enabled():
        _memory.note(_memory.NO_GRADIENT)
    if norm.of_input:
        return norm.forward(x, scale, offset, tail)[0]
    return norm.output(x, scale, offset, tail, norm.tracking.mean, norm.tracking.variance)


def finish(call: NormCall) -> Tensor:
    """Of a call whose norm has `started`."""
    x, scale, offset, norm, tail = call
    inputs = (x, scale, offset, tail.side_input, tail.slopes, (norm, tail))
    if has_torch_function_unary(x) and type(x) is not Tensor:  # it wraps the result, as for any op
        return handle_torch_function(_fused_norm, (x,), *inputs)
    return record(*inputs)


def _fused_norm(*inputs: Any) -> Tensor:
    return record(*inputs)


def fits(vector: Tensor | None, x: Tensor, channel_dim: int) -> bool:
    """True only where the ops take it as one value a channel."""
    return vector is None or (
        vector.shape == (x.shape[channel_dim],)
        and vector.is_contiguous()
        and vector.device == x.device
        and vector.dtype in (x.dtype, torch.float32)
        and vector.untyped_storage().nbytes()
        >= (vector.storage_offset() + len(vector)) * vector.itemsize
    )
