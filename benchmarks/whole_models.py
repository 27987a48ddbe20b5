"""Steps of whole models, measured as `torch_lrn_bn.compare` measures them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_lrn_bn import ComparisonRow, _backend
from torch_lrn_bn._compare import routes
from torch_lrn_bn._compare.routes import Prepare, Route
from torch_lrn_bn._compare.steps import Task
from torch_lrn_bn._compare.trial import Trial

from .architectures import loss_of

Rows = dict[str, ComparisonRow]


def _through(backend: Any, **options: bool) -> Prepare:
    return lambda model, deadline: torch.compile(
        model, backend=backend, dynamic=False, options=dict(options) or None
    )


def _by_hand_in_channels_last(route: Route) -> Route:
    def prepare(model: Any, deadline: float) -> Callable[..., object]:
        is_3d = any(parameter.dim() == 5 for parameter in model.parameters())
        layout = torch.channels_last_3d if is_3d else torch.channels_last
        call = route.prepare(model.to(memory_format=layout), deadline)
        return lambda x: call(x.to(memory_format=layout))

    return Route(f"{route.name}, channels last", prepare)


def _on_half_the_memory(model: nn.Module, deadline: float) -> Callable[..., Any]:
    compiled = torch.compile(model, dynamic=False)

    def call(x: Tensor) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            return compiled(x)

    return call


STOCK, CONVERT, _, BACKEND, SAVING = routes.ROUTES
# As a function, since a checkout that was only built in place has no entry points.
WITH_INDUCTOR = Route("backend with Inductor", _through(_backend.with_inductor))
KEEPING_LAYOUT = Route(
    "backend, contiguous", _through(_backend.without_codegen, channels_last=False)
)
BY_HAND = [KEEPING_LAYOUT, *map(_by_hand_in_channels_last, (BACKEND, STOCK))]
INDUCTOR = Route("Inductor", _through("inductor"))
BUDGETED = Route("Inductor, budget 0.5", _on_half_the_memory)


def measure(
    model: nn.Module,
    x: Tensor,
    others: Sequence[Route],
    rounds: int,
    autocast: torch.dtype | None = None,
) -> Rows:
    task = Task.of(model, (x,), {}, loss_of if model.training else None, autocast)
    trial = Trial(task, math.inf, lambda _: None)
    rows = trial.run([STOCK, *others], rounds, finds_errors=False)
    if failures := {name: row.failure for name, row in rows.items() if row.failure}:
        raise RuntimeError(f"{type(model).__name__}: {failures}")
    return rows
