"""One call of a batch norm layer, running statistics included.

An eager call is one native op. It can also be made in two halves that give the same bits:
`take_statistics` has every side effect, and `normalize` is pure arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._activations import LEAKY_RELU, NO_ACTIVATION, RELU
from ..._compat import is_exporting, is_in_backward, is_watched, lean_apply, without_frame
from ..._patterns import Step
from ..dispatch import (
    call_below_autograd,
    call_native,
    is_plain_eager,
    ops,
    register_fake,
    register_vmap,
    registry,
    restore_out_of_memory,
)
from ..function import Gradients
from ..standard import call_op
from . import backward, running_stats, sync
from .arguments import UNTRACKED, Arguments, Settings, Tracking
from .mapping import map_as_channels
from .op import fake_results

_layer = ops._fused_batch_norm_layer.default
_statistics = ops._batch_norm_statistics.default
_output = ops._fused_batch_norm_output.default
_run_layer = without_frame(_layer)
_GUARDED = Tracking._fields.index("guarded")


class LayerCall(NamedTuple):
    x: Tensor
    scale: Tensor | None
    offset: Tensor | None
    side_input: Tensor | None
    settings: Settings
    of_batch: bool  # else it normalises by the running statistics
    tracking: Tracking
    masks_by_y: bool = False  # backward reads the activation's mask from the output
    peers: sync.Peers | None = None


class Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    values: Tensor | None = None  # their count, over all peers


class LayerFunction(torch.autograd.Function):
    """Autograd's cost grows with a Function's inputs and outputs, and decides the time of a small
    layer. So this one has only those with derivatives, and the `rest` of the call travels together.
    Its parts may be plain tuples, which are quicker to make.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        side_input: Tensor | None,
        rest: tuple[Any, ...],
        statistics: Statistics | None,
    ) -> Tensor:
        settings, of_batch, tracking, by_y, _ = rest
        if statistics is None:
            y, mean, variance = _in_one_op(
                x, scale, offset, side_input, settings, of_batch, tracking
            )
        else:
            mean, variance, _ = statistics
            y = call_native(_output, x, scale, offset, side_input, *settings, mean, variance)
        saved = (x, scale, offset, mean, variance, side_input, y)
        backward.save(ctx, saved, settings, of_batch, ctx.needs_input_grad, by_y)
        return y

    backward = staticmethod(backward.gradients)  # the last two are None


class SyncLayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        rest, statistics = inputs[-2:]
        ctx.peers, ctx.count = rest[-1], statistics.values
        return LayerFunction.forward(ctx, *inputs)

    # Where a rank's gradient is None, autograd fills in zeros, so that it joins the collective.
    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return *sync.gradients(ctx, dy, ctx.peers, ctx.count), None, None


# Callers have ruled out the transforms that torch's own `apply` looks for.
record, _record_synchronised = lean_apply(LayerFunction), lean_apply(SyncLayerFunction)


def _in_one_op(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    side_input: Tensor | None,
    settings: Settings,
    of_batch: bool,
    tracking: Tracking,
) -> tuple[Tensor, Tensor, Tensor]:
    if of_batch and tracking[_GUARDED] and is_in_backward():  # see running_stats.is_repeat
        tracking = UNTRACKED
    try:
        return _run_layer(x, scale, offset, side_input, *settings, of_batch, *tracking)
    except RuntimeError as error:
        restore_out_of_memory(error)
        raise


def records_gradient(call: LayerCall) -> bool:
    x, scale, offset, side_input, _, _, _, _, _ = call
    return torch.is_grad_enabled() and (
        (scale is not None and scale.requires_grad)
        or x.requires_grad
        or (offset is not None and offset.requires_grad)
        or (side_input is not None and side_input.requires_grad)
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def has_fixed_statistics(call: LayerCall) -> bool:
    if call.of_batch:
        return True
    mean, variance = call.tracking.mean, call.tracking.variance
    return not (mean is None or variance is None or mean.requires_grad or variance.requires_grad)


def run(call: LayerCall) -> Tensor:
    """activation(batch_norm(x) + side_input), and the update of the running statistics."""
    x, scale, offset, side_input, settings, of_batch, tracking, _, peers = call
    if peers is not None:
        statistics, track = sync.take_statistics(x, settings.channel_dim, tracking, peers)
        y = normalize(call, Statistics(*statistics))
        track()  # only now, as the arguments have been checked
        return y
    if not (is_plain_eager((x, scale, offset, side_input)) and has_fixed_statistics(call)):
        return _through_functional_ops(call)
    if records_gradient(call):
        return record(x, scale, offset, side_input, call[4:], None)
    if of_batch:
        return _in_one_op(*call[:7])[0]
    return call_native(
        _output, x, scale, offset, side_input, *settings, tracking.mean, tracking.variance
    )


def take_statistics(call: LayerCall) -> Statistics:
    """Moves the running statistics, and returns what `normalize` needs, which never changes."""
    dim = call.settings.channel_dim
    if call.peers is not None:
        statistics, track = sync.take_statistics(call.x, dim, call.tracking, call.peers)
        track()
        return Statistics(*statistics)
    if call.of_batch:
        tracking = UNTRACKED if running_stats.is_repeat(call.tracking.guarded) else call.tracking
        return Statistics(*call_below_autograd(_statistics, call.x, dim, *tracking))
    return Statistics(call.tracking.mean.clone(), call.tracking.variance.clone())


def normalize(call: LayerCall, statistics: Statistics) -> Tensor:
    apply = record if call.peers is None else _record_synchronised
    return apply(*call[:4], call[4:], statistics)


def check_before_waiting(call: LayerCall) -> None:
    """Raises now what `normalize` would, while no state has changed."""
    x, scale, offset, _, settings, of_batch, tracking, *_ = call
    given = () if of_batch else (tracking.mean, tracking.variance)
    fits = 0 <= settings.epsilon < float("inf") and all(
        vector is None
        or (
            vector.shape == (x.shape[settings.channel_dim],)
            and vector.is_contiguous()
            and vector.device == x.device
            and vector.dtype in (x.dtype, torch.float32)
            and vector.untyped_storage().nbytes()
            >= (vector.storage_offset() + len(vector)) * vector.itemsize
        )
        for vector in (scale, offset, *given)
    )
    if not fits:
        _in_one_op(*call[:6], UNTRACKED if of_batch else tracking)


def keeps_output(call: LayerCall, side_input: Tensor | None, step: Step | None) -> bool:
    """Where a model's own activation has been fused that would have kept its output anyway."""
    if step is None:
        return False
    is_frozen = not (
        call.of_batch or any(v is not None and v.requires_grad for v in (call.scale, call.offset))
    )
    leaks_in_place = step.activation == LEAKY_RELU and step.in_place and step.negative_slope >= 0
    return (step.activation == RELU or leaks_in_place) and (side_input is not None or is_frozen)


def with_tail(
    call: LayerCall, side_input: Tensor | None, step: Step | None, original_keeps_input: bool
) -> LayerCall:
    """The call with a model's own add and activation.

    A model may overwrite whatever its ops did not keep, so backward gets copies of those.
    """
    x, scale, offset, _, settings, of_batch, tracking, _, peers = call
    if step is not None:
        settings = Settings(
            settings.epsilon, settings.channel_dim, step.activation, step.negative_slope
        )
    by_y = keeps_output(call, side_input, step)
    if torch.is_grad_enabled():
        recomputes = settings.activation != NO_ACTIVATION and not by_y
        if needs_gradient(side_input) and not needs_gradient(x, scale, offset):
            original_keeps_input = False  # a norm that needs no gradient itself keeps nothing
            scale, offset = (v if v is None else v.clone() for v in (scale, offset))
        if not original_keeps_input and (recomputes or of_batch):
            x = x.clone()
        if recomputes and side_input is not None:
            side_input = side_input.clone()
    return LayerCall(x, scale, offset, side_input, settings, of_batch, tracking, by_y, peers)


def _through_functional_ops(call: LayerCall) -> Tensor:
    """For whatever traces or transforms the layer."""
    x, scale, offset, side_input, settings, of_batch, tracking, *_ = call
    epsilon, dim, activation, slope = settings
    given = (None, None) if of_batch else (tracking.mean, tracking.variance)
    options = (epsilon, dim, of_batch, 1.0, side_input, activation, slope)
    results = call_op(ops.fused_batch_norm.default, x, scale, offset, *given, *options)
    # Indexed, because an fx proxy cannot be iterated.
    y, mean, unbiased, _, biased = (results[index] for index in range(5))
    if of_batch and tracking.mean is not None:
        # An exported program may be given an empty batch later.
        count = x.new_full((), x.numel(), dtype=torch.float64) if is_exporting() else None
        if count is not None or not isinstance(x, Tensor) or x.numel() != 0:
            running_stats.update(tracking, mean, biased if tracking.biased else unbiased, count)
    return y


def as_plain_tuples(call: LayerCall) -> tuple[Any, ...]:
    x, scale, offset, side_input, settings, of_batch, tracking, by_y, peers = call
    named = None if peers is None else (*peers,)
    return x, scale, offset, side_input, (*settings,), of_batch, (*tracking,), by_y, named


def from_plain_tuples(*parts: Any) -> LayerCall:
    x, scale, offset, side_input, settings, of_batch, tracking, by_y, peers = parts
    rest = (Settings(*settings), of_batch, Tracking(*tracking), by_y, peers and sync.Peers(*peers))
    return LayerCall(x, scale, offset, side_input, *rest)


def run_in_graph(*parts: Any) -> Tensor:
    """`run` as one node of Dynamo's graph."""
    x, scale, offset, side_input, _, of_batch, _, _, peers = parts
    is_training = of_batch and scale is not None and scale.requires_grad and torch.is_grad_enabled()
    if is_training and peers is None and type(x) is Tensor and not is_watched(parts[:4]):
        return record(x, scale, offset, side_input, parts[4:], None)
    return run(from_plain_tuples(*parts))


def _fake_layer(x: Tensor, scale: Any, offset: Any, side_input: Any, *rest: Any) -> Any:
    epsilon, dim, activation, slope, is_training, mean, variance, *_ = rest
    options = (epsilon, dim, is_training, 1.0, side_input, activation, slope, True)
    y, _, _, *reserves = fake_results(x, scale, offset, mean, variance, *options)
    return y, *reserves


def _fake_statistics(x: Tensor, channel_dim: int, *_: Any) -> tuple[Tensor, ...]:
    arguments = Arguments(x, None, None, channel_dim=channel_dim, float64_reserves=True)
    return fake_results(*arguments)[-2:]


def _fake_output(x: Tensor, scale: Any, offset: Any, side_input: Any, *rest: Any) -> Tensor:
    *settings, mean, variance = rest
    return _fake_layer(x, scale, offset, side_input, *settings, True, mean, variance)[0]


# `LayerFunction` gives it its derivative, and torch's default kernel at this key only takes time.
registry.impl(_layer, torch.library.fallthrough_kernel, "Autograd")
register_fake(_layer, _fake_layer)
register_fake(_statistics, _fake_statistics)
register_fake(_output, _fake_output)
register_vmap(_output, map_as_channels)
