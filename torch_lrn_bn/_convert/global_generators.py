"""The global random generators of Python, NumPy and torch."""

import contextlib
import random
import sys
from collections.abc import Iterator

import torch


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
