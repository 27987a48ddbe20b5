"""glibc's heap keeps the gaps that one route leaves, and those of eight routes would add up."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of mallopt
_is_ours = platform.libc_ver()[0] == "glibc" and not any(
    n.startswith("MALLOC_") for n in os.environ
)
_glibc = ctypes.CDLL(None) if _is_ours else None  # the user's own settings stand


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Heap:
    """Returns its gaps to the system, but seldom, as the next step then has to fault them in."""

    def __init__(self) -> None:
        self._least = 0

    def trim(self, beyond: float = -math.inf) -> None:
        """If the process has grown by more than that since the last time."""
        if _glibc is not None and _resident_bytes() - self._least > beyond:
            _glibc.malloc_trim(0)
            self._least = _resident_bytes()


@contextlib.contextmanager
def without_a_heap_for_tensors() -> Iterator[None]:
    """It is slower, but leaves no gaps. Even returned ones count against a cap on addresses."""
    if _glibc is not None:
        _glibc.mallopt(_MMAP_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        if _glibc is not None:  # what it settles on by itself, once it has seen large tensors
            _glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)
            _glibc.mallopt(_TRIM_THRESHOLD, 64 << 20)
