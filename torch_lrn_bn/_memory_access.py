"""The ways in which the CPU kernels reach memory. csrc/ops/cpu/memory_access.cpp chooses one."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ._library import native_ops

_NONE = -1


class Way(NamedTuple):
    streams: int
    prefetches: bool
    bypasses_caches: bool

    def __str__(self) -> str:
        prefetching = "prefetching" if self.prefetches else "no prefetching"
        stores = "non-temporal" if self.bypasses_caches else "plain"
        return f"{self.streams} streams, {prefetching}, {stores} stores"


WAYS = tuple(Way(4 if bits & 1 else 2, bool(bits & 2), bool(bits & 4)) for bits in range(8))


def current(dtype: torch.dtype) -> Way:
    return WAYS[native_ops.torch_lrn_bn_memory_access(dtype.itemsize)]


def is_measured(dtype: torch.dtype) -> bool:
    return native_ops.torch_lrn_bn_measured_memory_access(dtype.itemsize) != _NONE


@contextlib.contextmanager
def forced(way: Way) -> Iterator[None]:
    """For the whole process. Nothing is measured meanwhile."""
    before = native_ops.torch_lrn_bn_force_memory_access(WAYS.index(way))
    try:
        yield
    finally:
        native_ops.torch_lrn_bn_force_memory_access(before)


SETTING = os.environ.get("TORCH_LRN_BN_PREFETCH")
if SETTING:
    native_ops.torch_lrn_bn_force_memory_access(WAYS.index(Way(4, SETTING != "0", SETTING == "0")))
