"""Measures each route on the user's own model."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._memory.budget import parse_budget
from .checkpointing import block_classes
from .machine import describe_machine
from .result import Comparison, ComparisonRow
from .routes import as_stock, routes_for
from .steps import Task
from .trial import Trial

__all__ = ["DEFAULT_SECONDS", "Comparison", "ComparisonRow", "compare"]

DEFAULT_SECONDS = 180.0


def compare(
    model: nn.Module,
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    seconds: float = DEFAULT_SECONDS,
    autocast: torch.dtype | None = None,
    progress: bool = True,
    training: bool | None = None,
    blocks: type | Iterable[type] | None = None,
    memory_budget: str | float = "least",
) -> Comparison:
    """Measures the speed, the peak memory and the error of each route, on copies of the model.

    The model, the inputs, the random generators and compiled code stay as they were. If the stock
    model runs out of memory, the other routes are measured all the same.

    Args:
        model: Any module, on a CPU or a CUDA device.
        args, kwargs: What to call it with. `args` is a tuple.
        loss: Takes the output. The default is a fixed random projection of every tensor in it.
        seconds: The time budget. A call or a compilation that has begun is not cut short.
        autocast: A dtype to run the forward pass under autocast with. By default, autocast is as
            it is around this call.
        progress: Whether to say on stderr what it is doing.
        training: Whether to measure a forward and a backward pass, or a forward pass without
            gradients. By default it trains a model that is in training mode or is given a `loss`.
        blocks: The classes of the modules to checkpoint, as for `checkpoint_blocks`.
        memory_budget: That of the row "backend + budget".

    Returns:
        A row for each route. Print it for a table, and a line of code for the route to use.
    """
    started = time.perf_counter()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (x,), but got {type(args).__name__}")
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, but got {seconds!r}")
    if not isinstance(training, bool | None):
        raise TypeError(f"training must be a bool or None, but got {training!r}")
    parse_budget(memory_budget)
    classes = None if blocks is None else block_classes(model, blocks)

    def say(text: str) -> None:
        if progress:
            print(f"[{time.perf_counter() - started:4.0f} s] {text}", file=sys.stderr, flush=True)

    machine = describe_machine()
    task = Task.of(as_stock(model), args, kwargs or {}, loss, autocast, training)
    routes = routes_for(task.model, task.trains, classes, memory_budget)
    trial = Trial(task, started + seconds, say)
    return Comparison(trial.run(routes), machine, task.describe(), tuple(trial.notes))
