"""A drop-in stands for torch's layer only for as long as nobody has patched that."""

import os
from collections.abc import Callable

import torch
import torch.nn.functional as F

_TORCHS_FILES = os.path.dirname(torch.__file__) + os.sep


def _if_torchs(function: Callable[..., object]) -> object:
    filename = getattr(getattr(function, "__code__", None), "co_filename", "")
    return function if filename.startswith(_TORCHS_FILES) else None


class Namesake:
    """A layer's class, and the function of `torch.nn.functional` that its forward calls."""

    def __init__(self, cls: type[torch.nn.Module], function: str, is_torchs: bool = True) -> None:
        self.cls, self._name = cls, function
        self._forward = _if_torchs(cls.forward) if is_torchs else cls.forward
        self._function = _if_torchs(getattr(F, function))

    def is_patched(self) -> bool:
        return self.cls.forward is not self._forward or getattr(F, self._name) is not self._function
