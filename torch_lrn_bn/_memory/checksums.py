"""Checksums of whole outputs, which show a write that no version counter has seen."""

import weakref

import torch
from torch import Tensor

from .. import _compat, _native  # noqa: F401  (the second defines the op)

_BYTES_IN_PART, _MOST_PARTS = 64 << 10, 512  # as in csrc/ops/checksum.cpp
_CHANGED = (
    "save_memory or memory_budget cannot compute an output again: it or its input was written to "
    "where autograd does not see it, as through .data, a collective or NumPy. Write to a clone "
    "instead."
)


class _Pairs(list[tuple[Tensor, Tensor]]):
    """Only the callback of their backward pass holds them, so a pass that fails frees them too."""


_pending = weakref.WeakValueDictionary[tuple[int, torch.device], _Pairs]()


def checksum(flat: Tensor) -> Tensor:
    """In one launch."""
    return torch.ops.torch_lrn_bn._checksum.default(flat.view(torch.uint8))


def checksum_of_first(elements: int, tensor: Tensor) -> Tensor:
    """Of its storage."""
    return checksum(tensor.detach().as_strided((elements,), (1,), 0))


def checksum_of_storage(tensor: Tensor) -> Tensor:
    return checksum_of_first(tensor.untyped_storage().nbytes() // tensor.itemsize, tensor)


def are_at_hand(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu


def require_same(first: Tensor, second: Tensor) -> None:
    """A device is waited for once, at the end of the backward pass, which then raises."""
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # nothing can be read here, and the steps that warm a graph up have been checked
    if are_at_hand(first) or not _compat.is_in_backward():
        _compare([(first, second)])
        return
    key = (_compat.backward_pass_id(), first.device)
    if (pairs := _pending.get(key)) is None:
        pairs = _pending[key] = _Pairs()
        _compat.after_backward(lambda: _compare(pairs))
    pairs.append((first, second))


def _compare(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs[0][0].is_cuda:
        torch.cuda.synchronize(pairs[0][0].device)  # they may come from several streams
    if not torch.equal(*map(torch.cat, zip(*pairs, strict=True))):
        raise RuntimeError(_CHANGED)


@torch.library.register_fake("torch_lrn_bn::_checksum")
def _fake_checksum(x: Tensor) -> Tensor:
    parts = x.numel() * x.itemsize // _BYTES_IN_PART
    return x.new_empty(min(max(parts, 1), _MOST_PARTS), dtype=torch.int64)
