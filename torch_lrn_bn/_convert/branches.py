"""Watches the Python that runs during a trace, for the turns that a graph does not show."""

import contextlib
import dis
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.fx.proxy import TraceError

from .._generators import ScratchGenerators
from .sites import Path

# A variable, or None for a global, and the attributes that are read from it.
Read = tuple[str | None, Path]
_MOST_ROUNDS = 5000


class Branch(NamedTuple):
    reads: list[Read]
    is_loop: bool = False
    by_identity: bool = False  # which a traced value has no say in
    of_none: bool = False  # `x is None`, or its opposite


def is_users(frame: FrameType) -> bool:
    return is_users_package(frame.f_globals.get("__name__", ""))


def is_users_package(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return package not in ("torch", "torch_lrn_bn") and not is_standard


@functools.lru_cache(maxsize=1024)
def _branches(code: CodeType) -> dict[int, Branch]:
    """By the offset of their jumps."""
    instructions, branches = list(dis.get_instructions(code)), {}
    for end, jump in enumerate(instructions):
        # The interpreter reports a long jump at its prefix.
        first = instructions[end - 1] if instructions[end - 1].opname == "EXTENDED_ARG" else jump
        if jump.opname == "FOR_ITER":
            branches[first.offset] = Branch([], is_loop=True)
        if "JUMP" not in jump.opname or "_IF_" not in jump.opname:
            continue
        start, produced = end, 0
        while start > 0 and (produced < 1 or instructions[start].opname == "COPY"):
            start -= 1
            step = instructions[start]
            produced += dis.stack_effect(step.opcode, step.arg) * (step.opname != "COPY")
        condition = instructions[start:end]
        of_none = "NONE" in jump.opname or (
            [(step.opname, step.argval) for step in condition[1:2]] == [("LOAD_CONST", None)]
        )
        by_identity = "NONE" in jump.opname or any(step.opname == "IS_OP" for step in condition)
        branches[first.offset] = Branch(_reads(condition), False, by_identity, of_none)
    return branches


def _reads(instructions: list[dis.Instruction]) -> list[Read]:
    reads: list[Read] = []
    for step in instructions:
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            reads += [(name, ()) for name in names]
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reads.append((None, ()))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and reads:
            reads[-1] = (reads[-1][0], (*reads[-1][1], step.argval))
    return reads


@contextlib.contextmanager
def watch(
    on_call: Callable[[FrameType], None], on_branch: Callable[[FrameType, Branch], None]
) -> Iterator[None]:
    """Reports each function of the user's that is entered, and each branch in it. One thread."""
    rounds: Counter[tuple[CodeType, int]] = Counter()
    importing, generators = False, ScratchGenerators()

    def in_frame(frame: FrameType, event: str, _: object) -> Any:
        if event == "opcode" and (branch := _branches(frame.f_code).get(frame.f_lasti)):
            rounds[frame.f_code, frame.f_lasti] += 1
            if rounds[frame.f_code, frame.f_lasti] > _MOST_ROUNDS:
                raise TraceError("a loop does not end")
            on_branch(frame, branch)
        return in_frame

    def in_import(frame: FrameType, event: str, _: object) -> Any:
        nonlocal importing
        importing = event != "return"
        return in_import

    def at_call(frame: FrameType, *_: object) -> Any:
        nonlocal importing
        # An error raised from here would leave a package half imported, for the whole process.
        if not importing and frame.f_globals.get("__name__") == "importlib._bootstrap":
            importing = True
            return in_import
        generators.before_running(frame)
        if importing or not is_users(frame):
            return None
        on_call(frame)
        frame.f_trace, frame.f_trace_opcodes = in_frame, True
        return in_frame

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports no opcodes at all
    sys.settrace(at_call)
    try:
        yield
        if sys.gettrace() is not at_call:  # Python drops it at an error, which a forward may catch
            raise TraceError("it got out of sight")
    finally:
        sys.settrace(previous)
        generators.close()
