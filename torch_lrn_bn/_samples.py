"""A few of an output's values, which show a write that its version counter has missed."""

import functools

import torch
from torch import Tensor

from ._compat import assert_on_device

COUNT = 256
_PRIME = 1_000_000_000_039
_CHANGED = (
    "save_memory() cannot compute an output again: it or its input was written to where "
    "autograd does not see it, as through .data, a collective or NumPy. Write to a clone instead."
)


def places_in(output: Tensor) -> Tensor:
    # A cached one could belong to another CUDA stream or graph.
    return (_shared_places if output.is_cpu else _places)(output.numel(), output.device)


def _places(elements: int, device: torch.device) -> Tensor:
    """Scattered as if at random: even steps would meet only a few channels of some shapes."""
    if elements <= COUNT:
        return torch.arange(elements, device=device)
    return torch.arange(1000, 1000 + COUNT, device=device) ** 5 % _PRIME % elements


_shared_places = functools.lru_cache(maxsize=256)(_places)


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
