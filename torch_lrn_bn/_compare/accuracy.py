"""How far a route's outputs and gradients lie from those of the model in float64."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat import InstanceNorm
from .internals import TorchDispatchMode
from .steps import Results, Step, Task
from .values import copied, copied_model


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return math.inf
    difference = size = 0.0
    for a, e in zip(actual, expected, strict=True):
        if e.is_floating_point():  # a mask of -inf is no error where both have it
            a, e = a.double(), e.double()
            difference += (
                torch.where((a == e) | (a.isnan() & e.isnan()), 0, a - e).square().sum().item()
            )
            size += e.nan_to_num(0, 0, 0).square().sum().item()
    return math.inf if math.isnan(difference) else math.sqrt(difference / (size or 1))


def error_of(actual: Results, expected: Results) -> float:
    """The larger of the outputs' and the gradients' relative distance."""
    return max(map(_distance, actual, expected))


class _DrawsAsIn(TorchDispatchMode):
    """Gives a float64 model the random numbers that it gets in its own dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.has_drawn = dtype, False

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.name():
            return op(*args, **kwargs)
        self.has_drawn = True

        def narrow(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == torch.float64:
                return value.to(self.dtype)
            return self.dtype if value is torch.float64 else value

        narrowed = [narrow(arg) for arg in args], {k: narrow(v) for k, v in kwargs.items()}
        result = op(*narrowed[0], **narrowed[1])
        if op is torch.ops.aten.native_dropout.default:
            return args[0] * result[1] / ((1 - args[1]) or 1), result[1]
        if op.name().partition(".")[0].endswith("_"):
            return args[0] if result is args[0] else args[0].copy_(result)
        was_wide = any(
            a is not b
            for a, b in zip(
                (*args, *kwargs.values()), (*narrowed[0], *narrowed[1].values()), strict=True
            )
        )
        return result.double() if was_wide and isinstance(result, Tensor) else result


class _AvoidsTorchsFault(TorchDispatchMode):
    """torch's CPU batch norm, which its instance norm calls, misreads a channels-last gradient of
    one sample."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.native_batch_norm_backward.default and len(args[0]) == 1:
            gradient, x, *rest = args
            args = (torch.empty_like(x).copy_(gradient), x, *rest)
        return op(*args, **(kwargs or {}))


def in_own_dtype(task: Task, stocks: Results) -> Results:
    """Stock's results, without that fault."""
    if not task.trains or not any(isinstance(m, InstanceNorm) for m in task.model.modules()):
        return stocks
    model = copied_model(task.model)
    with _AvoidsTorchsFault():
        return Step(task, model, model).results()[0]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def in_float64(task: Task) -> tuple[Results, bool]:
    """And whether the model has drawn random numbers."""
    dtype = task.autocast or next(task.model.parameters(), torch.ones(0)).dtype
    model, draws = copied_model(task.model).double(), _DrawsAsIn(dtype)
    wide = replace(task, model=model, inputs=copied(task.inputs, _widened), autocast=None)
    with draws, _AvoidsTorchsFault():
        return Step(wide, model, model).results()[0], draws.has_drawn
