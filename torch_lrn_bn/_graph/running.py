"""The modules that are running in this thread."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

_CALL_CODE = nn.Module.__call__.__code__


def running_modules() -> Iterator[nn.Module]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL_CODE:
            yield frame.f_locals["self"]
        frame = frame.f_back
