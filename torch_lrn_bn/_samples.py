"""A few of an output's values, which show a write that its version counter has missed."""

import torch
from torch import Tensor

from ._compat import assert_on_device

_COUNT = 256
_PRIME = 1_000_000_000_039
_CHANGED = (
    "save_memory() cannot compute a norm's output again: it or its input was written to where "
    "autograd does not see it, as through .data, a collective or NumPy. Write to a clone instead."
)


def places_in(output: Tensor) -> Tensor:
    """Scattered as if at random: even steps would meet only a few channels of some shapes."""
    if output.numel() <= _COUNT:
        return torch.arange(output.numel(), device=output.device)
    return torch.arange(1000, 1000 + _COUNT, device=output.device) ** 5 % _PRIME % output.numel()


def sample(tensor: Tensor, elements: int, places: Tensor) -> Tensor:
    """From the first `elements` of the tensor's storage."""
    return tensor.detach().as_strided((elements,), (1,), 0).index_select(0, places)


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
