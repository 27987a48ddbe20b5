"""Checkpointing as people apply it by hand: to each repeated block, and to the layers between."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .._compat import version_of
from .._memory.calls import Modes
from .._memory.kept import Kept

_Module = TypeVar("_Module", bound=nn.Module)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_DROPOUTS = nn.Dropout.__base__


def _weights_in(module: nn.Module) -> int:
    """Of convolutions and linear layers."""
    return sum(parameter.dim() > 1 for parameter in module.parameters())


def repeated_blocks(model: nn.Module) -> set[type]:
    """The classes that occur twice or more, but for stages, which hold several deep modules."""
    parts = [m for m in model.modules() if type(m) not in _CONTAINERS and any(m.children())]
    deep = {module for module in parts if _weights_in(module) > 1}
    stages = set()
    for module in parts:
        inner = Counter(type(m) for m in module.modules() if m in deep and m is not module)
        stages.update([type(module)] if max(inner.values(), default=0) > 1 else [])
    counts = Counter(type(module) for module in parts if _weights_in(module))
    return {cls for cls, count in counts.items() if count > 1} - stages


class _Block:
    def __init__(self, forward: Callable[..., object]) -> None:
        self._forward = forward

    def __call__(self, *args: object, **kwargs: object) -> object:
        given = (list(x) if isinstance(x, list) else x for x in args)  # DenseNet's goes on growing
        return checkpoint(self._forward, *given, use_reentrant=False, **kwargs)


class _EnoughError(Exception):
    """Ends a second run once all that the first one saved has been saved again."""


class _Stretch:
    """A checkpoint around layers that follow each other in a forward that is not ours to wrap."""

    def __init__(self, x: Tensor) -> None:
        self._input, self._records, self._modes = Kept(x), x.requires_grad, Modes.now()
        self._forwards: list[Callable[[Tensor], object]] = []
        self._saved: dict[int, Tensor] = {}
        self._count = self.weights = 0
        self._output: Callable[[], Tensor | None] = lambda: None

    def ends_in(self, x: Tensor) -> bool:
        return self._output() is x and version_of(x) == self._version and self._modes == Modes.now()

    def run(self, forward: Callable[[Tensor], object], x: Tensor) -> object:
        self._forwards.append(forward)
        with saved_tensors_hooks(self._pack, self._unpack):
            y = forward(x)
        if isinstance(y, Tensor):
            self._output, self._version = weakref.ref(y), version_of(y)
        return y

    def _pack(self, _: Tensor) -> int:
        self._count += 1
        return self._count - 1

    def _unpack(self, number: int) -> Tensor:
        if number not in self._saved:
            self._run_again()
        return self._saved.pop(number)

    def _run_again(self) -> None:
        def keep(tensor: Tensor) -> None:
            self._saved[len(self._saved)] = tensor.detach()
            if len(self._saved) == self._count:
                raise _EnoughError

        self._saved = {}
        x: object = self._input.get().detach().requires_grad_(self._records)
        with self._modes.again(), saved_tensors_hooks(keep, id), contextlib.suppress(_EnoughError):
            for forward in self._forwards:
                x = forward(x)


class _Between:
    """The forward of a layer outside the blocks. A stretch has up to two with weights."""

    def __init__(self, layer: nn.Module, last: list[Callable[[], _Stretch | None]]) -> None:
        self._forward, self._weights, self._last = layer.forward, _weights_in(layer), last
        self._is_in_place = getattr(layer, "inplace", False)

    def __call__(self, *args: Tensor, **kwargs: object) -> object:
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor or not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        stretch = self._last[0]()
        if stretch is None or not stretch.ends_in(args[0]) or stretch.weights + self._weights > 2:
            if self._is_in_place:
                return self._forward(*args)
            stretch = _Stretch(args[0])
            self._last[0] = weakref.ref(stretch)
        stretch.weights += self._weights
        return stretch.run(self._forward, args[0])
