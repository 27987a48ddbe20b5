"""A stretch of a forward pass that saves memory, and the warning if it saves none."""

import contextlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .hooks import Tally, hooks, note, state

open_blocks: list[None] = []  # of all threads: a test that is quicker than `is_saving`
_OTHER_HOOKS = "its norms run in a checkpoint, or under other hooks for saved tensors"
IN_A_TRANSFORM = "it runs in a torch.func transform or in forward mode"
_NO_NORM = (
    "no norm ran on this package's kernels outside Inductor. Use convert(model) or "
    'torch.compile(model, backend="torch_lrn_bn"), and see their reports'
)


class SavedMemory:
    """What `save_memory()` gives to its `with`."""

    def __init__(self) -> None:
        self._tally = Tally()

    @property
    def bytes(self) -> int:
        """Of the distinct tensors that backward would have kept, and now does not."""
        if is_dynamo_compiling():  # or the count would become a constant
            return torch.compiler.disable(_bytes_of)(self)
        return _bytes_of(self)

    def __repr__(self) -> str:
        return f"SavedMemory(bytes={self.bytes})"


def _bytes_of(saved: SavedMemory) -> int:
    return saved._tally.bytes


IN_GRAPH = SavedMemory()  # what every `with` in compiled code gets


class Notice:
    """Warns once of each cause, for one `with` in the source, model or compiled function."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.forward_pass = Tally()  # which may span several graphs

    def give(self, cause: str, forward_pass: Tally) -> None:
        if cause in self._given or forward_pass.bytes:
            return
        self._given.add(cause)
        level, _ = _users_frame()
        warnings.warn(f"save_memory saves nothing here: {cause}", stacklevel=level)


def _users_frame() -> tuple[int, FrameType]:
    level, frame = 1, sys._getframe(1)
    skipped = ("torch_lrn_bn", "torch", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in skipped:
        level, frame = level + 1, frame.f_back
    return level, frame


def is_saving() -> bool:
    if torch.compiler.is_compiling() or not (open_blocks and state.tallies):
        return False
    if _compat.saved_tensor_hooks() == hooks():
        return True
    note(_OTHER_HOOKS)
    return False


def _obstacle() -> str | None:
    if missing := _compat.missing_for_saving_memory():
        return f"this torch has no {missing[0]}"
    if _compat.is_transformed():
        return IN_A_TRANSFORM
    if _compat.is_jit_tracing() or not _compat.hooks_are_enabled():
        return "hooks for saved tensors cannot be used here"
    return None if _compat.saved_tensor_hooks() in (None, hooks()) else _OTHER_HOOKS


class Block:
    """Without a `notice`, it is the `with` of the user's code that is running."""

    def __init__(self, notice: Notice | None = None, saved: SavedMemory | None = None) -> None:
        self._notice, self.saved = notice, saved or SavedMemory()

    @_compat.never_a_compiled_frame
    def open(self, obstacle: str | None = None) -> None:
        self._is_outermost, self._obstacle = not state.tallies, obstacle or _obstacle()
        self._hooks = None
        if self._obstacle is None and _compat.saved_tensor_hooks() is None:
            self._hooks = torch.autograd.graph.saved_tensors_hooks(*hooks())
            self._hooks.__enter__()
        self._tally = self.saved._tally = Tally()
        state.tallies.append(self._tally)
        open_blocks.append(None)

    @_compat.never_a_compiled_frame
    def close(self, is_complete: bool, ends_the_pass: bool = True) -> None:
        open_blocks.pop()
        state.tallies[:] = [tally for tally in state.tallies if tally is not self._tally]
        state.newest = None
        if self._hooks is not None:
            self._hooks.__exit__()
        if is_complete and self._is_outermost:
            self._explain(ends_the_pass)

    def _explain(self, ends_the_pass: bool) -> None:
        _, frame = _users_frame()
        notice = self._notice or _notices[frame.f_code.co_filename, frame.f_lineno]
        forward_pass = notice.forward_pass
        forward_pass.bytes += self._tally.bytes
        if ends_the_pass:
            notice.forward_pass = Tally()
        records = torch.is_grad_enabled() if self._obstacle else self._tally.last is not None
        is_captured = _compat.is_exporting() or _compat.is_jit_tracing()
        if forward_pass.bytes or not records or _compat.is_in_backward() or is_captured:
            return
        give = partial(
            notice.give, self._obstacle or self._tally.obstacle or _NO_NORM, forward_pass
        )
        if ends_the_pass or self._tally.last is None:
            give()
        elif (last := self._tally.last()) is not None:  # by then the other graphs have run
            last.on_unpack = give


_notices: dict[tuple[str, int], Notice] = defaultdict(Notice)


def mark_graph() -> None:
    """Under Dynamo: leaves a node that tells the backend to save memory in this graph."""
    if not _compat.is_exporting():
        from .in_dynamo import save_memory_here

        save_memory_here()


@contextlib.contextmanager
def save_memory() -> Iterator[SavedMemory]:
    """Keeps no output of this package's norms for backward, but computes it again.

    Wrap the forward pass in it. Outputs, gradients and running statistics have the same bits as
    without it. It holds for the calling thread, and can be nested. It warns once, with the likely
    cause, if a forward pass that records gradients saves nothing.

    Example:
        >>> with torch_lrn_bn.save_memory() as saved:
        ...     loss = criterion(model(x), target)
        >>> loss.backward()
        >>> saved.bytes
    """
    if is_dynamo_compiling():
        mark_graph()
        yield IN_GRAPH
        return
    with saving_block() as saved:
        yield saved


@contextlib.contextmanager
def saving_block(notice: Notice | None = None) -> Iterator[SavedMemory]:
    block, is_complete = _new_block(notice), False
    try:
        yield block.saved
        is_complete = True
    finally:
        block.close(is_complete)


@_compat.never_a_compiled_frame
def _new_block(notice: Notice | None) -> Block:
    block = Block(notice)
    block.open()
    return block
