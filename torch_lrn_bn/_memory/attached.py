"""`save_memory` around every call of a model, and of any module in it."""

import sys
import threading
from dataclasses import dataclass
from types import FrameType

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .block import Block, mark_graph
from .tally import Notice


@dataclass
class _Call:
    module: nn.Module
    block: Block
    frame: FrameType  # that opened the block
    depth: int = 1  # a module may call itself


class _Running(threading.local):
    call: _Call | None = None  # the outermost one


_running = _Running()


class SaveMemoryHook:
    """The hook before and after a forward that `convert(save_memory=True)` leaves on a model.

    Its parts get one too, which never warns, for methods such as `encode` that run no hook.
    """

    def __init__(self, warns: bool = True) -> None:
        self._notice = Notice() if warns else None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return SaveMemoryHook, (self._notice is not None,)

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
                mark_graph(self._notice is not None)
        elif not output:
            self._enter(module, sys._getframe(1))
        elif (call := _running.call) is not None and call.module is module:
            call.depth -= 1
            if call.depth == 0:
                _close(call, sys.exc_info()[0])

    def _enter(self, module: nn.Module, frame: FrameType) -> None:
        if (call := _running.call) is not None:
            if _is_within(frame, call.frame):
                call.depth += call.module is module
                return
            _close(call, KeyboardInterrupt)  # after which torch runs no hook
        block = Block(self._notice)
        block.__enter__()
        _running.call = _Call(module, block, frame)


def _is_within(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer


def _close(call: _Call, error: object) -> None:
    _running.call = None
    call.block.__exit__(error)


def attach(model: nn.Module) -> None:
    detach(model)
    for module in model.modules():
        _compat.set_own_hook(module, SaveMemoryHook(warns=module is model))


def detach(model: nn.Module) -> None:
    for module in model.modules():
        _compat.remove_forward_hooks(module, lambda _, hook: isinstance(hook, SaveMemoryHook))
