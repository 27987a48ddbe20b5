"""`save_memory` around every call of a model."""

import sys
import threading
from types import FrameType

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .block import Block, Notice, mark_graph


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: list[tuple[Block, FrameType]] = []  # each with the frame that opened it


_calls = _Calls()


def _close_interrupted_calls() -> None:
    """torch runs no hook after a KeyboardInterrupt."""
    frame: FrameType | None = sys._getframe(1)  # its own would make a cycle
    frames = set()
    while frame is not None and _calls.running:
        frames.add(frame)
        frame = frame.f_back
    while _calls.running and _calls.running[-1][1] not in frames:
        _calls.running.pop()[0].close(is_complete=False)


class SaveMemoryHook:
    """The hook before and after a model's forward that `convert(save_memory=True)` leaves on it."""

    def __init__(self) -> None:
        self._notice = Notice()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SaveMemoryHook, ()

    @property
    def __name__(self) -> str:
        """TorchScript asks for it, to compile the hook."""
        raise AttributeError(
            "TorchScript cannot hold save_memory. Call convert(model, save_memory=False) first."
        )

    @_compat.never_a_compiled_frame
    def __call__(self, module: nn.Module, args: object, *output: object) -> None:
        if is_dynamo_compiling():  # the whole call is part of a graph
            if not output:
                mark_graph()
        elif not output:
            _close_interrupted_calls()
            block = Block(self._notice)
            block.open()
            _calls.running.append((block, sys._getframe(1)))
        else:
            self._close(is_complete=sys.exc_info()[1] is None)

    def _close(self, is_complete: bool) -> None:
        """Nothing is open if an earlier hook has raised."""
        if any(block._notice is self._notice for block, _ in _calls.running):
            while (block := _calls.running.pop()[0])._notice is not self._notice:
                block.close(is_complete=False)
            block.close(is_complete)


def is_attached(model: nn.Module) -> bool:
    return any(isinstance(hook, SaveMemoryHook) for hook in _compat.pre_hooks_of(model).values())


def attach(model: nn.Module) -> None:
    if not is_attached(model):
        model.register_forward_pre_hook(hook := SaveMemoryHook())
        model.register_forward_hook(hook, always_call=True)


def detach(model: nn.Module) -> None:
    for hooks in _compat.pre_hooks_of(model), _compat.hooks_of(model):
        for hook_id in [key for key, hook in hooks.items() if isinstance(hook, SaveMemoryHook)]:
            _compat.remove_forward_hook(model, hooks, hook_id)
