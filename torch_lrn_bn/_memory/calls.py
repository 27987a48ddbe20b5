"""What it takes to make a call again: its arguments without their tensors, and its modes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx.node import map_aggregate

_Item = TypeVar("_Item")
_DEVICES = ("cpu", "cuda")


def items_in(arguments: Any, cls: type[_Item]) -> list[_Item]:
    found: list[object] = []
    map_aggregate(arguments, found.append)
    return [value for value in found if isinstance(value, cls)]


def with_items(arguments: Any, cls: type, items: Iterable[object]) -> Any:
    """With the items, in order, in place of those of that class."""
    given: Any = iter(items)
    return map_aggregate(arguments, lambda value: next(given) if isinstance(value, cls) else value)


class Modes(NamedTuple):
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # for each device

    @classmethod
    def now(cls) -> "Modes":
        autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
        return cls(torch.is_grad_enabled(), tuple(autocast))

    @property
    def casts(self) -> bool:
        return any(is_enabled for is_enabled, _ in self.autocast)

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (is_enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Unlike `torch.autocast`, it neither fills nor clears the casts that all threads share."""
        before, caches = Modes.now(), torch.is_autocast_cache_enabled()
        self._set()
        torch.set_autocast_cache_enabled(False)
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            torch.autocast_decrement_nesting()
            torch.set_autocast_cache_enabled(caches)
            before._set()
