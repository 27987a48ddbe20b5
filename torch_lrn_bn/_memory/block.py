"""A stretch of a forward pass that saves memory."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .hooks import hooks, note, settle, state
from .tally import Notice, Tally

open_blocks: list[None] = []  # of all threads: a test that is quicker than `is_saving`
_OTHER_HOOKS = "its norms run in a checkpoint, or under other hooks for saved tensors"
IN_A_TRANSFORM = "it runs in a torch.func transform or in forward mode"


class SavedMemory:
    """What `save_memory()` gives to its `with`."""

    def __init__(self) -> None:
        self._tally = Tally()

    @property
    def bytes(self) -> int:
        """Of the distinct tensors that backward would have kept, and now does not."""
        if is_dynamo_compiling():  # or the count would become a constant
            return torch.compiler.disable(_bytes_of)(self)
        return self._tally.bytes

    def __repr__(self) -> str:
        return f"SavedMemory(bytes={self.bytes})"


def _bytes_of(saved: SavedMemory) -> int:
    return saved._tally.bytes


IN_GRAPH = SavedMemory()  # what every `with` in compiled code gets


def is_saving() -> bool:
    if torch.compiler.is_compiling() or not (open_blocks and state.tallies):
        return False
    if _compat.saved_tensor_hooks() == hooks():
        return True
    note(_OTHER_HOOKS)
    return False


def other_hooks() -> object:
    """The innermost hooks for saved tensors, unless they are this package's."""
    found = _compat.saved_tensor_hooks()
    return None if found is None or (open_blocks and found == hooks()) else found


def obstacle_to_saving() -> str | None:
    if _compat.is_transformed():
        return IN_A_TRANSFORM
    if _compat.is_jit_tracing() or not _compat.hooks_are_enabled():
        return "hooks for saved tensors cannot be used here"
    return None if _compat.saved_tensor_hooks() in (None, hooks()) else _OTHER_HOOKS


class Block:
    """Without a `notice`, it never warns. A forward pass may go on after one, in another graph."""

    @_compat.never_a_compiled_frame
    def __init__(
        self,
        notice: Notice | None = None,
        saved: SavedMemory | None = None,
        obstacle: str | None = None,
        ends_the_pass: bool = True,
    ) -> None:
        self._notice, self._saved = None if state.tallies else notice, saved or SavedMemory()
        self._obstacle, self._ends_the_pass = obstacle or obstacle_to_saving(), ends_the_pass
        self._hooks = contextlib.ExitStack()

    @_compat.never_a_compiled_frame
    def __enter__(self) -> SavedMemory:
        if self._obstacle is None and _compat.saved_tensor_hooks() is None:
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks()))
        self._tally = self._saved._tally = Tally()
        state.tallies.append(self._tally)
        open_blocks.append(None)
        return self._saved

    @_compat.never_a_compiled_frame
    def __exit__(self, error: object, *_: object) -> None:
        open_blocks.pop()
        state.tallies[:] = [tally for tally in state.tallies if tally is not self._tally]
        state.newest = None
        self._hooks.close()
        settle(pass_has_ended=self._notice is not None and self._ends_the_pass)
        if error is None and self._notice is not None:
            self._report_to(self._notice)

    def _report_to(self, notice: Notice) -> None:
        records = torch.is_grad_enabled() if self._obstacle else self._tally.has_packed
        is_captured = _compat.is_exporting() or _compat.is_jit_tracing()
        if records and not (is_captured or _compat.is_in_backward()):
            self._tally.obstacle = self._obstacle or self._tally.obstacle
            notice.add(self._tally)
            if self._ends_the_pass or self._obstacle:
                notice.end_pass()


_notice_at = functools.cache(Notice)


def mark_graph(warns: bool = True) -> None:
    """Under Dynamo: leaves a node that tells the backend to save memory in this graph."""
    if not _compat.is_exporting():
        from .in_dynamo import save_memory_here

        save_memory_here(warns)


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
    with Block(_notice_of_caller()) as saved:
        yield saved


@_compat.never_a_compiled_frame
def _notice_of_caller() -> Notice:
    frame = sys._getframe(3)  # beyond the generator and its `__enter__`
    return _notice_at(frame.f_code.co_filename, frame.f_lineno)
