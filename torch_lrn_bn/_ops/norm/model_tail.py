"""Gives a call the add and the activation that follow it in a model's own code.

A model may overwrite whatever its ops did not keep for backward, so backward gets copies of those.
"""

import torch
from torch import Tensor

from ..._graph.chains import Step
from ..activations import LEAKY_RELU, RELU
from .call import needs_gradient
from .kind import NormCall
from .tail import IF_THAT_FREES_MEMORY, NEVER, Tail, backward_keeps


def keeps_its_output(step: Step) -> bool:
    """Whether torch's own activation does, for backward."""
    leaks_in_place = step.activation == LEAKY_RELU and step.in_place and step.negative_slope >= 0
    return step.activation == RELU or leaks_in_place


def tail_of(
    side_input: Tensor | None,
    step: Step | None,
    slopes: Tensor | None = None,
    reads_output: int = IF_THAT_FREES_MEMORY,
) -> Tail:
    """It may keep the output where the model's own activation would have."""
    if step is None:
        return Tail(side_input)
    reads_output = reads_output if keeps_its_output(step) else NEVER
    return Tail(side_input, slopes, step.activation, step.negative_slope, reads_output)


def takes_slopes(call: NormCall, slopes: Tensor) -> bool:
    """Whether the kernels can take them as torch's PReLU does, along axis 1."""
    x, dtype = call.x, call.norm.output_dtype(call.x)
    if slopes.dim() > 1 or slopes.device != x.device or slopes.dtype not in (dtype, torch.float32):
        return False
    is_on_channels = call.norm.channel_dim % x.dim() == 1
    return slopes.numel() == 1 or (is_on_channels and slopes.numel() == x.shape[1])


def with_tail(call: NormCall, tail: Tail, original_keeps_input: bool) -> NormCall:
    x, scale, offset, norm, _ = call
    if torch.is_grad_enabled():
        keeps_x, keeps_side, _ = backward_keeps(
            tail, norm.of_input or needs_gradient(scale, offset)
        )
        if needs_gradient(tail.side_input, tail.slopes) and not needs_gradient(x, scale, offset):
            original_keeps_input = False  # a norm that needs no gradient itself keeps nothing
            scale, offset = (v if v is None else v.clone() for v in (scale, offset))
        if keeps_x and not original_keeps_input:
            x = x.clone()
        if keeps_side and tail.side_input is not None:
            tail = tail._replace(side_input=tail.side_input.clone())
    return NormCall(x, scale, offset, norm, tail)
