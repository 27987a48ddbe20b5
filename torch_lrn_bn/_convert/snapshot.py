"""Undoes what a traced forward does to state that has no stand-in: globals, classes, closures."""

import contextlib
import copy
import dis
import functools
import inspect
import logging
import math
import os
import re
import threading
import types
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import TraceError

from .. import _compat
from .branches import is_users_package
from .stand_in import SHARED

_DEPTH = 4
_MOST_ITEMS = 1000  # that are followed further
_MOST_ELEMENTS = 1 << 20  # a larger tensor is a table, and not worth a copy for each trace
_MISSING = object()
_STORES = re.compile("(STORE|DELETE)_(GLOBAL|DEREF|ATTR|SUBSCR|SLICE)")
_WRITERS = re.compile(r"append.*|extend.*|insert|add|update|set.*|pop.*|remove|clear|.*push|\w+_")


@functools.lru_cache(maxsize=1024)
def _may_write(code: types.CodeType) -> bool:
    stores = any(_STORES.fullmatch(step.opname) for step in dis.get_instructions(code))
    return stores or any(map(_WRITERS.fullmatch, code.co_names))


class Snapshot:
    """Holds each piece of state as it was before the first function that names it ran."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._may_write = False
        self._seen: dict[object, object] = {}  # each value keeps the id in its key in use

    def note(self, frame: types.FrameType, modules: Sequence[nn.Module]) -> None:
        code, classes = frame.f_code, [type(module) for module in modules]
        if self._is_new((code, *classes), None):
            self._may_write |= _may_write(code)
            if "globals" in code.co_names and self._may_write:
                self._parts(frame.f_globals)
            names = (*code.co_names, code.co_name)
            for name in code.co_names:
                self._note_entry(frame.f_globals, name, names, _DEPTH)
            for cls in classes:
                self._note(cls, names, _DEPTH)

    def restore(self) -> None:
        if not self._may_write and threading.active_count() > 1:
            self._undo.pop_all()  # whatever has changed is another thread's doing
        self._undo.close()

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _note_entry(self, owner: Any, name: str, names: tuple[str, ...], depth: int) -> None:
        """Of a class or a module's globals, whose other entries may be anyone's to change."""
        value = (vars(owner) if isinstance(owner, type) else owner).get(name, _MISSING)
        if self._is_new((id(owner), name), owner):
            self._undo.callback(_restore_entry, owner, name, value)
        self._note(value, names, depth - 1)

    def _note(
        self, value: object, names: tuple[str, ...], depth: int, is_named: bool = True
    ) -> None:
        """What the code does not name, such as another field of a config, may be anything."""
        if value is _MISSING or depth < 0:
            return
        if isinstance(value, type | types.ModuleType):
            for owner in _users_namespaces(value):
                for name in names:
                    self._note_entry(owner, name, names, depth)
        elif self._is_new((id(value), is_named and names), value):
            parts = self._parts(value)
            if parts is None and is_named and depth > 0 and not _is_inert(value):
                raise TraceError(f"it uses a {type(value).__name__}, which could not be put back")
            keys = value if isinstance(value, dict) and depth < _DEPTH - 1 else repeat(None)
            for key, part in zip(keys, parts or (), strict=False):
                self._note(part, names, depth - 1, is_named and (key is None or key in names))

    def _parts(self, value: Any) -> Sequence[object] | None:
        """Arranges to restore the value, and returns what it leads to; None if it cannot."""
        if isinstance(value, types.BuiltinMethodType | types.MethodDescriptorType):
            self._may_write |= bool(_WRITERS.fullmatch(value.__name__))
        if isinstance(value, dict | list | deque | set):
            self._undo.callback(_restore_container, value, copy.copy(value))
        if isinstance(value, dict | list | deque | set | tuple):
            items = value.values() if isinstance(value, dict) else value
            return list(items) if len(value) <= _MOST_ITEMS else ()
        if isinstance(value, Tensor) or type(value).__name__ == "ndarray":
            return () if self._note_array(value) else None
        if isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # it is empty
                self._undo.callback(setattr, value, "cell_contents", value.cell_contents)
                return [value.cell_contents]
            return ()
        if isinstance(value, types.FunctionType) and is_users_package(value.__module__ or ""):
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            return [*(value.__closure__ or ()), *defaults, vars(value)]
        if isinstance(
            value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod
        ):
            return [getattr(value, name, None) for name in ("__func__", "__self__")]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        is_users = isinstance(value, nn.Module | types.SimpleNamespace) or _users_namespaces(
            type(value)
        )
        return [vars(value)] if is_users and hasattr(value, "__dict__") else None

    def _note_array(self, array: Any) -> bool:
        if math.prod(array.shape) > _MOST_ELEMENTS:
            return False
        if not isinstance(array, Tensor):
            if array.flags.writeable:
                self._undo.callback(array.__setitem__, ..., array.copy())
        elif _compat.is_only_its_memory(array):
            self._undo.callback(_restore_tensor, array, array.detach().clone())
        return True


def _is_inert(value: object) -> bool:
    if type(value).__module__ in ("threading", "_thread"):
        # A loaded model is traced inside its first call, which may be holding a lock.
        return not getattr(value, "locked", lambda: False)()
    is_code = inspect.isroutine(value) or hasattr(type(value), "__get__")
    is_constant = isinstance(value, (*SHARED, frozenset, logging.Logger, re.Pattern, os.PathLike))
    return is_code or is_constant or type(value).__module__ in ("typing", "types", "torch._ops")


def _users_namespaces(value: type | types.ModuleType) -> list[Any]:
    if isinstance(value, type):
        return [cls for cls in value.__mro__ if is_users_package(cls.__module__)]
    return [vars(value)] if is_users_package(value.__name__) else []


def _restore_entry(owner: Any, name: str, before: object) -> None:
    is_class = isinstance(owner, type)
    now = (vars(owner) if is_class else owner).get(name, _MISSING)
    if now is before or isinstance(now, types.ModuleType):  # an import would not bind it again
        return
    if before is _MISSING:
        delattr(owner, name) if is_class else owner.pop(name)
    else:
        setattr(owner, name, before) if is_class else owner.update({name: before})


def _restore_container(now: Any, before: Any) -> None:
    def identities(container: Any) -> list[int]:
        items = [*container, *container.values()] if isinstance(container, dict) else container
        return [*map(id, items)]

    if identities(now) != identities(before):
        now.clear()
        (now.update if isinstance(now, dict | set) else now.extend)(before)


def _restore_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape != before.shape:
        tensor.data = before
    elif not torch.equal(tensor, before):
        tensor.data.copy_(before)
