"""Gives a call the add and the activation that follow it in a model's own code.

A model may overwrite whatever its ops did not keep for backward, so backward gets copies of those.
"""

import torch
from torch import Tensor

from ..activations import LEAKY_RELU, RELU
from .call import needs_gradient
from .kind import NormCall
from .steps import Step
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


def kept_beyond_stock(
    tail: Tail, needs_x: bool, stock_keeps_x: bool, is_trained: bool
) -> tuple[bool, bool, bool]:
    """Whether backward keeps x, the parameters and the side input, where the model's ops do not.

    A norm that `is_trained` has a gradient of its own. Any other of torch's keeps nothing.
    """
    keeps_x, keeps_side, _ = backward_keeps(tail, needs_x)
    is_for_tail = not is_trained and (tail.side_input is not None or tail.slopes is not None)
    return keeps_x and (is_for_tail or not stock_keeps_x), is_for_tail, keeps_side


def with_tail(call: NormCall, tail: Tail, stock_keeps_x: bool) -> NormCall:
    x, scale, offset, norm, _ = call
    is_trained = needs_gradient(x, scale, offset)
    if torch.is_grad_enabled() and (is_trained or needs_gradient(tail.side_input, tail.slopes)):
        needs_x = norm.of_input or needs_gradient(scale, offset)
        of_x, of_parameters, of_side = kept_beyond_stock(tail, needs_x, stock_keeps_x, is_trained)
        x = x.clone() if of_x else x
        if of_parameters:
            scale, offset = (v if v is None else v.clone() for v in (scale, offset))
        if of_side and tail.side_input is not None:
            tail = tail._replace(side_input=tail.side_input.clone())
    return NormCall(x, scale, offset, norm, tail)
