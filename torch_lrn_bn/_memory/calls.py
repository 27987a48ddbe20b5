"""What it takes to make a call again: its arguments without their tensors, and its modes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.backends import cuda
from torch.fx.node import map_aggregate

from .._compat import backend_flag, fp32_precision, set_fp32_precision

_Item = TypeVar("_Item")
_DEVICES = ("cpu", "cuda")
_Setting = tuple[Callable[[], object], Callable[[Any], object]]  # to get and to change


def _precision_of(backend: str, op: str) -> _Setting:
    get, put = partial(fp32_precision, backend, op), partial(set_fp32_precision, backend, op)

    def change(precision: str) -> None:
        put("none")  # a value that was inherited from the whole backend's must go on following it
        if get() != precision:
            put(precision)

    return get, change


# Those of the process that choose a kernel, and that a `with` may change for a forward pass.
_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    *map(backend_flag, ["mkldnn_enabled", "mkldnn_deterministic"]),
    *map(backend_flag, ["cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark"]),
    *(_precision_of(backend, op) for backend in ("mkldnn", "cuda") for op in ("conv", "matmul")),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
]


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
    settings: tuple[object, ...]

    @classmethod
    def now(cls) -> "Modes":
        autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
        return cls(torch.is_grad_enabled(), tuple(autocast), tuple(get() for get, _ in _SETTINGS))

    @property
    def casts(self) -> bool:
        return any(is_enabled for is_enabled, _ in self.autocast)

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (is_enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for (get, change), value in zip(_SETTINGS, self.settings, strict=True):
            if get() != value:
                change(value)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Unlike `torch.autocast`, it neither fills nor clears the casts that all threads share."""
        with torch.inference_mode(False):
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
