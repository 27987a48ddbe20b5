"""Keeps the random numbers that tracing or planning draws out of the global generators.

To restore a generator would make another thread draw again what it has drawn meanwhile. So they are
left alone until traced code names a way to draw, and then moved to a stream that is not used again.
"""

import contextlib
import functools
import itertools
import random
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ._compat import TorchDispatchMode

_DRAWS = re.compile(
    r"rand(n|int|perm|range|om|bytes)?(_like|_)?|getrandbits|(manual_)?seed|r?sample(_n)?|shuffle|choices?"
    r"|(bernoulli|multinomial|normal|uniform|poisson|exponential|geometric|cauchy|log_normal)_?"
    r"|permutation|gauss|triangular|\w+variate"
)
_streams = itertools.count()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
    for generator in torch.default_generator, *torch.cuda.default_generators:
        generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        for generator in torch.default_generator, *torch.cuda.default_generators:
            stack.callback(generator.set_state, generator.get_state())
        yield


@functools.lru_cache(maxsize=4096)
def _may_draw(code: CodeType) -> bool:
    return any(map(_DRAWS.fullmatch, code.co_names))


def _drops_real_values(frame: FrameType) -> bool:
    is_dropout = "dropout" in frame.f_code.co_name
    return is_dropout and isinstance(frame.f_locals.get("input"), torch.Tensor)


def _spare_seed() -> int:
    return hash((next(_streams), torch.initial_seed())) % 2**32


class ScratchGenerators(contextlib.ExitStack):
    _is_active = False

    def before_running(self, frame: FrameType) -> None:
        if self._is_active or not (_may_draw(frame.f_code) or _drops_real_values(frame)):
            return
        self._is_active = True
        self.enter_context(keeping_generators())
        seed_generators((random.getrandbits(32) + next(_streams)) % 2**32)


class ScratchTorchGenerators(TorchDispatchMode):
    """From the first op within it that draws."""

    def __init__(self) -> None:
        super().__init__()
        self._states: dict[torch.Generator, torch.Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags and not self._states:
            for generator in torch.default_generator, *torch.cuda.default_generators:
                self._states[generator] = generator.get_state()
                generator.manual_seed(_spare_seed())
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for generator, state in self._states.items():
            generator.set_state(state)
