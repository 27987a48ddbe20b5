"""Walks and copies whatever a model takes and returns."""

import copy
from collections.abc import Callable, Iterator, Mapping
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


def copied_model(model: nn.Module) -> nn.Module:
    """It may hold results of its last call, as weight norm does."""
    held: list[Any] = [list(vars(module).values()) for module in model.modules()]
    results = [tensor for tensor in tensors_in(held) if not tensor.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in results})
