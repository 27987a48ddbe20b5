"""Runs one call of a norm layer, eagerly or as a node of Dynamo's graph."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..._compat import is_functionalized, is_watched, lean_apply
from ..._memory.block import open_blocks
from ..._memory.hooks import note
from ..._memory.offers import NO_GRADIENT
from ..arguments import NARROW, is_autocast, promote_under_autocast, widened_under_autocast
from ..dispatch import is_plain_eager
from ..function import Context, Inputs
from . import backward
from .kind import KINDS_BY_NAME, Norm, NormCall
from .reruns import counts_batch
from .running_stats import UNTRACKED, Tracking
from .tail import Tail

new_tuple = tuple.__new__  # spares a named tuple's Python frame


class LayerFunction(torch.autograd.Function):
    """Autograd's cost grows with a Function's inputs and outputs, and decides the time of a small
    layer. So this one has only those with derivatives, and the `rest` of the call travels together.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        side_input: Tensor | None,
        slopes: Tensor | None,
        rest: tuple[Norm, Tail],
    ) -> Tensor:
        norm, tail = rest
        results = norm.forward(call := new_tuple(NormCall, (x, scale, offset, norm, tail)))
        backward.save(ctx, call, results, ctx.needs_input_grad)
        return results[0]

    # Where a rank's gradient is None, autograd fills in zeros, so that it joins the collective.
    backward = staticmethod(backward.gradients)


# Callers have ruled out the transforms that torch's own `apply` looks for.
record = lean_apply(LayerFunction)


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator would take several times as long)
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            return True
    return False


def records_gradient(call: NormCall) -> bool:
    x, scale, offset, _, (side_input, slopes, _, _, _) = call
    return torch.is_grad_enabled() and needs_gradient(x, scale, offset, side_input, slopes)


def has_fixed_statistics(norm: Norm) -> bool:
    if norm.of_input:
        return True
    mean, variance = norm.tracking.mean, norm.tracking.variance
    return not (mean is None or variance is None or mean.requires_grad or variance.requires_grad)


def counting_once(norm: Norm) -> Norm:
    """The norm for a call that is made now, and not traced."""
    tracking = norm.tracking
    if tracking.guarded and norm.of_input and tracking.mean is not None:
        return norm if counts_batch(tracking.mean) else norm._replace(tracking=UNTRACKED)
    return norm


def run(call: NormCall) -> Tensor:
    x, scale, offset, norm, tail = call
    side_input, slopes, _, _, _ = tail
    is_plain = norm.peers is None and is_plain_eager((x, scale, offset, side_input, slopes))
    if not (is_plain and has_fixed_statistics(norm)) or is_functionalized(x):
        return norm.in_steps(call)
    norm = counting_once(norm)
    if records_gradient(call):
        return record(x, scale, offset, side_input, slopes, (norm, tail))
    if open_blocks and torch.is_grad_enabled():
        note(NO_GRADIENT)
    if norm.of_input:
        return norm.forward(call)[0]
    return norm.output(call, norm.tracking.mean, norm.tracking.variance)


def finish(call: NormCall) -> Tensor:
    """Of a call whose norm has `started`."""
    x, scale, offset, norm, tail = call
    inputs = (x, scale, offset, tail.side_input, tail.slopes, (norm, tail))
    if has_torch_function_unary(x) and type(x) is not Tensor:  # it wraps the result, as for any op
        return handle_torch_function(_fused_norm, (x,), *inputs)
    return record(*inputs)


def _fused_norm(*inputs: object) -> Tensor:
    return record(*inputs)


def as_plain_tuples(call: NormCall) -> Inputs:
    """The arguments of `run_in_graph`. A graph holds no other kind of tuple."""
    x, scale, offset, norm, tail = call
    settings = (norm.epsilon, norm.channel_dim, norm.of_input, (*norm.tracking,))
    plain = (norm.name, *settings, norm.num_groups, norm.widens, norm.peers)
    return x, scale, offset, plain, (*tail,)


def _norm_of(plain: Inputs) -> Norm:
    name, epsilon, dim, of_input, tracking, groups, widens, peers = plain
    settings = (epsilon, dim, of_input, new_tuple(Tracking, tracking), groups, widens, peers, None)
    return new_tuple(KINDS_BY_NAME[name], settings)


def from_plain_tuples(*parts: Any) -> NormCall:
    x, scale, offset, norm, tail = parts
    return NormCall(x, scale, offset, _norm_of(norm), Tail(*tail))


def _has_mixed_dtypes(x: Tensor, scale: Tensor | None, side_input: Tensor | None) -> bool:
    if side_input is not None and side_input.dtype != x.dtype:
        return True
    return scale is not None and scale.dtype != x.dtype and scale.dtype in NARROW


def with_real_dtypes(call: NormCall) -> NormCall:
    """CUDA's autocast upsamples in float32, but Dynamo's examples of the result have 16 bits."""
    x, scale, offset, norm, tail = call
    if (side_input := tail.side_input) is not None:
        x = x if norm.widens else promote_under_autocast(x, side_input)[0]
        tail = tail._replace(side_input=side_input.to(norm.output_dtype(x)))
    scale, offset = (widened_under_autocast(vector, x) for vector in (scale, offset))
    return NormCall(x, scale, offset, norm, tail)


def run_in_graph(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, plain_norm: Inputs, plain_tail: Inputs
) -> Tensor:
    norm, tail = _norm_of(plain_norm), new_tuple(Tail, plain_tail)
    if _has_mixed_dtypes(x, scale, tail.side_input) and is_autocast(x):
        return run(with_real_dtypes(NormCall(x, scale, offset, norm, tail)))
    side_input, slopes, _, _, _ = tail
    trains = scale is not None and scale.requires_grad and torch.is_grad_enabled()
    is_usual = trains and norm.of_input and norm.peers is None and type(x) is Tensor
    if is_usual and not is_watched((x, scale, offset, side_input, slopes)):
        return record(x, scale, offset, side_input, slopes, (counting_once(norm), tail))
    return run(new_tuple(NormCall, (x, scale, offset, norm, tail)))
