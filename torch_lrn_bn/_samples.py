"""A few of an output's values, which show a write that its version counter has missed."""

import math

import torch
from torch import Tensor

from ._compat import assert_on_device

_FEWEST = 256
_CHANGED = (
    "save_memory() cannot compute a norm's output again: it or its input was written to where "
    "autograd does not see it, as through .data, a collective or NumPy. Write to a clone instead."
)


def sample(tensor: Tensor, elements: int) -> Tensor:
    """From all over the first `elements` of the tensor's storage."""
    step = max(elements // _FEWEST, 1)
    while math.gcd(step, elements) != 1:  # or it might meet only one channel
        step -= 1
    return tensor.detach().as_strided((-(-elements // step),), (step,), 0).clone()


def are_at_hand(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu


def _match(first: Tensor, second: Tensor) -> Tensor:
    return ((first == second) | (first.isnan() & second.isnan())).all()


def are_same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or bool(_match(first, second))


def require_same(first: Tensor, second: Tensor) -> None:
    if not are_at_hand(first):
        assert_on_device(_match(first, second), _CHANGED)
    elif not are_same(first, second):
        raise RuntimeError(_CHANGED)
