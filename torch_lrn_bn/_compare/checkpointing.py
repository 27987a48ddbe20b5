"""Checkpointing as people apply it by hand: to each repeated block, and to the layers between."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .._compat import version_of
from .._graph.kinds import is_normalization
from .._memory.calls import Modes
from .._memory.kept import Kept

_Module = TypeVar("_Module", bound=nn.Module)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PLAIN_LAYERS = tuple(
    f"torch.nn.modules.{name}" for name in ("conv", "linear", "activation", "pool")
)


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


class _EnoughError(Exception):
    """Ends a second run once all that the first one saved has been saved again."""


class _Stretch:
    """A checkpoint around layers that follow each other in a forward that is not ours to wrap."""

    def __init__(self, x: Tensor) -> None:
        self._input, self._records, self._modes = Kept(x), x.requires_grad, Modes.now()
        self._forwards: list[Callable[[Tensor], object]] = []
        self._saved: dict[int, Tensor] = {}
        self._count = self._version = self.weights = 0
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
        x: Any = self._input.get().detach().requires_grad_(self._records)
        with (
            self._modes.again(),
            saved_tensors_hooks(keep, lambda x: x),
            contextlib.suppress(_EnoughError),
        ):
            for forward in self._forwards:
                x = forward(x)


class _Running(threading.local):
    def __init__(self) -> None:
        self.stretch: Callable[[], _Stretch | None] = lambda: None


_running = _Running()


class CheckpointedForward:
    """The `forward` that `checkpoint_blocks` leaves on a module."""

    def __init__(self, module: nn.Module, is_block: bool) -> None:
        self._replaced = {"forward": module.forward} if "forward" in vars(module) else {}
        self._forward = self._replaced.get("forward") or partial(type(module).forward, module)
        self._is_block, self._weights = is_block, _weights_in(module)
        self._keeps_its_input = bool(self._weights) or is_normalization(module)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if self._is_block:  # DenseNet goes on appending to its list
            given = (list(x) if isinstance(x, list) else x for x in args)
            return checkpoint(self._forward, *given, use_reentrant=False, **kwargs)
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor:
            return self._forward(*args, **kwargs)
        stretch = _running.stretch()
        if stretch is None or not stretch.ends_in(x) or stretch.weights + self._weights > 2:
            if not self._keeps_its_input:
                return self._forward(x)
            _running.stretch = weakref.ref(stretch := _Stretch(x))
        stretch.weights += self._weights
        return stretch.run(self._forward, x)


def _parts(module: nn.Module, blocks: tuple[type, ...]) -> Iterator[nn.Module]:
    """The outermost blocks, and the layers outside them that draw no random numbers."""
    if isinstance(module, blocks) or not any(module.children()):
        is_torchs = (
            type(module).__module__.startswith(_PLAIN_LAYERS) and type(module) is not nn.RReLU
        )
        if isinstance(module, blocks) or is_torchs or is_normalization(module):
            yield module
    else:
        for child in module.children():
            yield from _parts(child, blocks)


def block_classes(model: nn.Module, blocks: type | Iterable[type] | None) -> tuple[type, ...]:
    if blocks is None:
        return tuple(repeated_blocks(model))
    classes = (
        tuple(blocks) if isinstance(blocks, Iterable) and not isinstance(blocks, str) else (blocks,)
    )
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"blocks must be classes of modules, but got {cls!r}")
        if not any(isinstance(module, cls) for module in model.modules()):
            raise ValueError(f"blocks names {cls.__name__}, but the model has no such module")
    return classes


def checkpoint_blocks(model: _Module, blocks: type | Iterable[type] | None = None) -> _Module:
    """Puts each block of a model in one of torch's checkpoints, in place, and returns the model.

    Args:
        blocks: The classes to checkpoint. By default those are the model's repeated blocks, and the
            layers between them are checkpointed too.
    """
    classes = block_classes(model, blocks)
    parts = list(dict.fromkeys(_parts(model, classes)))
    within = {inner for part in parts for child in part.children() for inner in child.modules()}
    for part in parts:
        is_block = isinstance(part, classes)
        is_wanted = is_block or (blocks is None and part not in within)
        if is_wanted and not isinstance(part.forward, CheckpointedForward):
            part.forward = CheckpointedForward(part, is_block)
    return model


def remove_checkpoints(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(wrapper := vars(module).get("forward"), CheckpointedForward):
            del module.forward
            vars(module).update(wrapper._replaced)
