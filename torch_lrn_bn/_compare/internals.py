"""The private names of torch that only `compare` uses. Nothing here is needed at import."""

import contextlib
import gc
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch


def allocations(profile: Any, device: torch.device) -> list[tuple[int, int]]:
    """Of a finished profile, in order: each address, and its bytes, negative where it is freed."""
    found, events = [], list(profile.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events += event.children
        fields = event.extra_fields
        if hasattr(fields, "alloc_size") and fields.device.type == device.type:
            found.append((event.start_time_ns, fields.ptr, fields.alloc_size))
    return [(address, size) for _, address, size in sorted(found)]


def _compiled_codes() -> dict[int, CodeType]:
    references = pkgutil.resolve_name("torch._dynamo.convert_frame:input_codes").seen
    return {id(code): code for reference in references if (code := reference()) is not None}


def _referrers(*codes: CodeType) -> list[object]:
    """The collector does not search what `gc.freeze` has set aside."""
    if not gc.get_freeze_count():
        return gc.get_referrers(*codes)
    gc.unfreeze()
    found = gc.get_referrers(*codes)
    gc.freeze()
    return found


def _may_be_compiled(function: FunctionType) -> bool:
    """Dynamo looks at `Module.__call__` and passes on. The routes know its frames by their code."""
    return function.__module__ != torch.nn.Module.__module__


def static_shapes() -> AbstractContextManager[None]:
    """A new shape then leaves the code for the last one in use."""
    return torch._dynamo.config.patch(automatic_dynamic_shapes=False)


@contextlib.contextmanager
def compiling_apart(versions: int) -> Iterator[None]:
    """What Dynamo compiles in here is forgotten, and what it had compiled before is untouched.

    It keeps compiled code, its count of recompilations and its giving up on a function's code
    object. So functions that it knows get a copy of theirs, and those of the others are wiped.
    Its limits on recompiling are multiplied by the number of versions that share them.
    """
    shapes: Any = pkgutil.resolve_name("torch._dynamo.pgo")  # which sizes it has seen change
    wipe: Callable[[CodeType], None] = pkgutil.resolve_name(
        "torch._C:_dynamo.eval_frame.reset_code"
    )
    known, known_shapes = _compiled_codes(), shapes._CODE_STATE
    users = _referrers(*known.values()) if known else []
    swapped = {
        f: f.__code__
        for f in users
        if isinstance(f, FunctionType) and id(f.__code__) in known and _may_be_compiled(f)
    }
    for function, code in swapped.items():
        function.__code__ = code.replace()
    shapes._CODE_STATE = None
    config = torch._dynamo.config
    limits = ("recompile_limit", "accumulated_recompile_limit")
    try:
        with config.patch({name: versions * getattr(config, name) for name in limits}):
            yield
    finally:
        for key, code in _compiled_codes().items():
            if key not in known:
                wipe(code)
        for function, code in swapped.items():
            function.__code__ = code
        shapes._CODE_STATE = known_shapes
