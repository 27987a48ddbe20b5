"""Steps of whole models, measured as `torch_lrn_bn.compare` measures them."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_lrn_bn import ComparisonRow, _backend
from torch_lrn_bn._compare.routes import AS_IT_IS, Prepare, Route, compiled, converted
from torch_lrn_bn._compare.steps import Task
from torch_lrn_bn._compare.trial import Trial
from torch_lrn_bn._compat import compile_with_inductor

from .architectures import loss_of

Rows = dict[str, ComparisonRow]


def _through(backend: Any) -> Prepare:
    return lambda model, _: torch.compile(model, backend=backend)


def inductor_within(budget: float) -> Route:
    """As a backend of its own, or Dynamo would use the code of another budget."""

    def backend(module: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return compile_with_inductor(module, inputs, None, None)

    return Route(f"Inductor, budget {budget}", _through(backend), compiles=True)


STOCK, CONVERT, BACKEND = AS_IT_IS, converted("convert"), compiled("backend")
SAVING = compiled("backend + save_memory", save_memory=True)
# As a function, since a checkout that was only built in place has no entry points.
WITH_INDUCTOR = Route("backend with Inductor", _through(_backend.with_inductor), compiles=True)
INDUCTOR = Route("Inductor", _through("inductor"), compiles=True)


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
        print(f"{type(model).__name__}: {failures}", file=sys.stderr)
    return rows
