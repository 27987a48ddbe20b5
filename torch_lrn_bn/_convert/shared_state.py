"""Tells whether a function could reach state that tracing has no copy of.

A loaded model is traced from inside its first call, which such code could disturb.
"""

import dis
import functools
import inspect
import logging
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType

from torch import nn

from .._compat import holds_tensors
from .branches import is_users_package
from .stand_in import SHARED


class WouldDisturb(BaseException):
    """No `except Exception` in a forward may stop it."""


@functools.lru_cache(maxsize=1024)
def _operations(code: CodeType) -> tuple[set[str], set[str]]:
    """The names of its instructions, and the globals that it loads."""
    steps = list(dis.get_instructions(code))
    return {step.opname for step in steps}, {s.argval for s in steps if s.opname == "LOAD_GLOBAL"}


def _is_inert(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_inert, value))
    if isinstance(value, nn.Module):
        return type(value).__module__.startswith("torch.nn.") and not holds_tensors(value)
    is_code = inspect.isroutine(value) or hasattr(type(value), "__get__")
    return (
        is_code
        or isinstance(value, (*SHARED, logging.Logger))
        or type(value).__module__ == "typing"
    )


def _namespaces(values: list[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, type) and is_users_package(value.__module__):
            yield value
        if isinstance(value, ModuleType) and is_users_package(value.__name__):
            yield value


def reaches_shared_state(frame: FrameType, modules: list[nn.Module], is_local: bool) -> bool:
    """A function `is_local` if the traced code has defined it, and so has made its closure."""
    code = frame.f_code
    operations, loaded = _operations(code)
    named = [frame.f_globals.get(name) for name in loaded]
    named += [frame.f_locals.get(name) for name in code.co_freevars if not is_local]
    namespaces = list(_namespaces(named))
    names_a_namespace = bool(namespaces) or not {"type", "__class__"}.isdisjoint(code.co_names)
    if "STORE_GLOBAL" in operations or ("STORE_ATTR" in operations and names_a_namespace):
        return True
    for namespace in (*namespaces, *map(type, modules)):
        named += [inspect.getattr_static(namespace, name, None) for name in code.co_names]
    return not all(map(_is_inert, named))
