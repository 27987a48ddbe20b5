"""A site is one place that calls a layer, with all that must hold for an activation to follow."""

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .. import _compat

Path = tuple[str, ...]
# From the layer outwards: a function's name and line, or CALL for a module's `__call__`.
Stack = tuple[tuple[str, int], ...]
# A module that runs while the layer waits, its `kind` and its number of children.
ModuleGuard = tuple[Path, str, int]
# A module, the attributes that lead from it to the subject of a branch, and their `branch_key`.
BranchGuard = tuple[Path, Path, object]
# The stack ends in the forward of its owner, however that was called. Paths start from the owner.
Site = tuple[Stack, str, Path, tuple[ModuleGuard, ...], tuple[BranchGuard, ...]]

CALL = ("", 0)
_CALL_CODE = nn.Module.__call__.__code__
_SEQUENTIAL_CODE = nn.Sequential.forward.__code__
_NOT_PART_OF_A_SITE = ("torch.nn.modules.", "torch_lrn_bn.")


def _entries() -> Iterator[tuple[tuple[str, int], FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _CALL_CODE:
            yield CALL, frame
        elif code is _SEQUENTIAL_CODE or not frame.f_globals.get("__name__", "").startswith(
            _NOT_PART_OF_A_SITE
        ):
            yield (code.co_name, frame.f_lineno - code.co_firstlineno), frame
        frame = frame.f_back


def _first_argument(frame: FrameType) -> object:
    code, variables = frame.f_code, frame.f_locals
    value = variables.get(code.co_varnames[0]) if code.co_varnames else None
    # Before Python 3.13 they are a copy, which would keep the forward's tensors alive.
    is_copy = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and {"locals", "vars"}.isdisjoint(code.co_names):
        variables.clear()
    if code.co_argcount:
        return value
    has_rest = code.co_flags & inspect.CO_VARARGS and isinstance(value, tuple)
    return value[0] if has_rest and value else None  # type: ignore[index]


def callers() -> list[nn.Module]:
    """The modules with a running method, from the outermost inwards."""
    owners = [_first_argument(frame) for _, frame in _entries()]
    return list(dict.fromkeys(owner for owner in owners[::-1] if isinstance(owner, nn.Module)))


def stack_within(owner: nn.Module) -> Stack:
    """While the owner is being called."""
    entries: list[tuple[str, int]] = []
    length = 0
    for entry, frame in _entries():
        if _first_argument(frame) is owner:
            if entry is CALL:
                break
            length = len(entries) + 1
        entries.append(entry)
    return tuple(entries[:length])


def running_site(layer: nn.Module, plan: tuple[Site, ...]) -> tuple[Site | None, Any]:
    """The first site that is calling the layer now, and its owner."""
    for site in plan:
        stack, owner_kind, path, _, _ = site
        running = list(itertools.islice(_entries(), len(stack)))
        if running and tuple(entry for entry, _ in running) == stack:
            owner: Any = _first_argument(running[-1][1])
            if kind(owner) == owner_kind and find(owner, path) is layer:
                return site, owner
    return None, None


def find(module: Any, path: Path) -> Any:
    for name in path:
        module = _compat.children_of(module).get(name)
        if module is None:
            break
    return module


def kind(module: nn.Module | None) -> str:
    """A name rather than a class, of which a copy of a parametrized module may get its own."""
    cls = type(module)
    return "norm" if isinstance(module, _compat.NormBase) else f"{cls.__module__}.{cls.__name__}"


def branch_key(value: object, attributes: Path) -> object:
    """What a branch on those attributes of `value` can depend on; `...` if that is not known."""
    for name in attributes:
        if hasattr(getattr(type(value), name, None), "__get__"):
            return ...  # a method or a property
        value = getattr(value, name, ...)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, nn.Module):
        return kind(value), len(_compat.children_of(value))
    return ("tensor",) if isinstance(value, Tensor) else ...


def meets_another_norm(site: Site) -> bool:
    _, _, layer, modules, _ = site
    return any(traced_kind == "norm" and path != layer for path, traced_kind, _ in modules)


def site_obstacle(owner: nn.Module, site: Site) -> str | None:
    """Why the layer cannot wait at this site just now."""
    _, _, _, modules, branches = site
    for path, traced_kind, children in modules:
        module = find(owner, path)
        if kind(module) != traced_kind or len(_compat.children_of(module)) != children:
            return f"{'.'.join(path)} has changed since convert()"
        if _compat.has_hooks(module):
            return f"{'.'.join(path)} has a hook"
        if _compat.is_overridden(module):
            return f"{'.'.join(path)} is compiled or has had its forward replaced"
    for path, attributes, key in branches:
        if branch_key(find(owner, path), attributes) != key:
            return f"{'.'.join(path + attributes)} has changed since convert()"
    return None
