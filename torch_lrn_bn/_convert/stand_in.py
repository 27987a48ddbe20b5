"""Tracing runs the user's code. This keeps its side effects away from the real model."""

import contextlib
import copy
import enum
import functools
import logging
import threading
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

# An attribute may lead to a whole trainer or data set, so copying stops this far from a module.
_DEPTH = 4
_LONGEST = 1000
_HOOKS = {name for name in vars(nn.Module()) if "_hooks" in name}
SHARED = (
    *(types.NoneType, int, float, complex, str, bytes, slice, range, enum.Enum, type),
    *(types.ModuleType, torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout),
)


class StandIns:
    """Copies what can be copied. Tensors, and all else that has state, become `unknown()`."""

    def __init__(self, unknown: Callable[[], Any]) -> None:
        self.unknown = unknown
        self.copies: dict[int, Any] = {}

    def of(self, value: Any, depth: int = _DEPTH) -> Any:
        if isinstance(value, SHARED):
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = self._new(value, depth)
        return self.copies[id(value)]

    def _new(self, value: Any, depth: int) -> Any:
        def of(item: Any) -> Any:
            return self.of(item, depth - 1)

        if isinstance(value, nn.Module) and depth > 0:
            return self._object(value, object.__new__(type(value)), _DEPTH)
        if isinstance(value, types.BuiltinFunctionType) and isinstance(value.__self__, SHARED):
            return value
        if depth <= 0 or isinstance(value, torch.Tensor):
            return self.unknown()
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, of(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(of(value.func), *of(value.args), **of(value.keywords))
        if isinstance(value, types.FunctionType):
            return self._function(value, of)
        if isinstance(value, dict):
            is_long = len(value) > _LONGEST and depth < _DEPTH - 1  # never a module's children
            return self.unknown() if is_long else self._container(value, list(value), of)
        if isinstance(value, list | deque | set | tuple) and len(value) > _LONGEST:
            return self.unknown()
        if isinstance(value, list | deque | set):
            return self._container(value, () if isinstance(value, set) else range(len(value)), of)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(of, value))
        if type(value) is types.SimpleNamespace:
            return self._object(value, types.SimpleNamespace(), depth)
        is_plain = type(value).__new__ is object.__new__ and not hasattr(value, "__del__")
        if is_plain and hasattr(value, "__dict__"):
            return self._object(value, object.__new__(type(value)), depth)
        return self.unknown()

    def _container(self, value: Any, keys: Any, of: Callable[[Any], Any]) -> Any:
        new = self.copies[id(value)] = copy.copy(value)
        for key in keys:
            new[key] = of(value[key])
        return new

    def _object(self, value: Any, new: Any, depth: int) -> Any:
        self.copies[id(value)] = new
        for name, item in vars(value).items():
            vars(new)[name] = OrderedDict() if name in _HOOKS else self.of(item, depth - 1)
        return new

    def _function(self, value: Any, of: Callable[[Any], Any]) -> Any:
        if value.__closure__ is None or value.__module__.startswith("torch."):
            return value
        cells = tuple(types.CellType(of(cell.cell_contents)) for cell in value.__closure__)
        new = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        new.__kwdefaults__ = value.__kwdefaults__
        return new


# One thread traces at a time: that state is the process's, and Python 3.12.1 crashes otherwise.
_tracing = threading.RLock()


@contextlib.contextmanager
def quiet_and_alone() -> Iterator[None]:
    """Silences what a forward says about traced values."""
    with _tracing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        disabled = logging.root.manager.disable
        logging.disable(max(disabled, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(disabled)
