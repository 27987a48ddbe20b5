"""Walks and copies whatever a model takes and returns."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

_Value = TypeVar("_Value")


def tensors_in(value: object, depth: int = 8) -> Iterator[Tensor]:
    """An object of another class, such as a distribution, is searched through its attributes."""
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, nn.Module | type):
        items = value.values() if isinstance(value, Mapping) else value
        if not isinstance(value, Mapping | list | tuple):
            items = getattr(value, "__dict__", {}).values()
        for item in items:  # type: ignore[attr-defined]
            yield from tensors_in(item, depth - 1)


def copied(value: _Value, change: Callable[[Tensor], Tensor] = lambda t: t.clone()) -> _Value:
    """A deep copy in which each tensor is a new leaf. `deepcopy` alone refuses any other tensor."""

    def leaf(tensor: Tensor) -> Tensor:
        return change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return copy.deepcopy(value, {id(tensor): leaf(tensor) for tensor in tensors_in(value)})


def _closures_in(value: object, depth: int = 4) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        if (value.__closure__ or value.__defaults__) and not value.__module__.startswith("torch."):
            yield value
            value = [*_contents(value), *(value.__defaults__ or ())]
    elif isinstance(value, partial):
        value = [value.func, *value.args, *value.keywords.values()]
    if depth > 0 and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _closures_in(item, depth - 1)


def _contents(function: FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]


def copied_model(model: nn.Module) -> nn.Module:
    """It may hold results of its last call, as weight norm does, and closures over its parts."""
    held = [list(vars(module).values()) for module in model.modules()]
    memo: dict[int, Any] = {
        id(tensor): tensor.detach().clone() for tensor in tensors_in(held) if not tensor.is_leaf
    }
    closures = set(_closures_in(held))
    cells = {id(cell): cell for function in closures for cell in function.__closure__ or ()}
    new_cells = {key: CellType() for key in cells}
    for function in closures:
        closure = tuple(new_cells[id(cell)] for cell in function.__closure__ or ())
        new = FunctionType(function.__code__, function.__globals__, None, None, closure)
        memo[id(function)] = update_wrapper(new, function)
        new.__kwdefaults__ = function.__kwdefaults__
        del new.__wrapped__  # type: ignore[attr-defined]
    copy_of_model = copy.deepcopy(model, memo)

    def twin(value: object) -> object:
        """What is no part of the model stays shared."""
        if isinstance(value, MethodType) and id(value.__self__) in memo:
            return MethodType(value.__func__, memo[id(value.__self__)])
        return memo.get(id(value), value)

    for key, cell in cells.items():
        if cell != CellType():
            new_cells[key].cell_contents = twin(cell.cell_contents)
    for function in closures:
        memo[id(function)].__defaults__ = tuple(map(twin, function.__defaults__ or ())) or None
    return copy_of_model
