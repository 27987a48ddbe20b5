"""Measures each route on the user's own model."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .machine import describe_machine
from .result import Comparison, ComparisonRow
from .routes import ROUTES, as_stock
from .steps import Task
from .trial import Trial

__all__ = ["DEFAULT_SECONDS", "Comparison", "ComparisonRow", "compare"]

DEFAULT_SECONDS = 150.0


def compare(
    model: nn.Module,
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    seconds: float = DEFAULT_SECONDS,
    autocast: torch.dtype | None = None,
    progress: bool = True,
) -> Comparison:
    """Measures the speed, the peak memory and the error of each route, on copies of the model.

    A model in training mode, or with a `loss`, gets a forward and a backward pass. Any other gets
    a forward pass without gradients. The model, the inputs, the random generators and compiled
    code stay as they were.

    Args:
        model: Any module, on a CPU or a CUDA device.
        args, kwargs: What to call it with. `args` is a tuple.
        loss: Takes the output. The default is a fixed random projection of every tensor in it.
        seconds: The time budget. A call or a compilation that has begun is not cut short.
        autocast: A dtype to run the forward pass under autocast with. By default, autocast is as
            it is around this call.
        progress: Whether to say on stderr what it is doing.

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

    def say(text: str) -> None:
        if progress:
            print(f"[{time.perf_counter() - started:4.0f} s] {text}", file=sys.stderr, flush=True)

    machine = describe_machine()
    task = Task.of(as_stock(model), args, kwargs or {}, loss, autocast)
    routes = [route for route in ROUTES if task.trains or not route.saves_memory]
    trial = Trial(task, started + seconds, say)
    return Comparison(trial.run(routes), machine, task.describe(), tuple(trial.notes))
