"""The results that errors are measured against, found in about the memory of one stock step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat import InstanceNorm, TorchDispatchMode
from .checkpointing import checkpoint_blocks
from .steps import Projection, Results, Step, Task
from .values import copied, copied_model, tensors_in

_MOST_COLUMNS = 16 << 20  # bytes


def _batch_size(task: Task) -> int:
    args, kwargs = task.inputs
    first = next((x for x in (*args, *kwargs.values()) if any(True for _ in tensors_in(x))), ())
    if not isinstance(first, list):  # as a detector takes its images
        first = next(tensors_in(first), torch.ones(1))
    return len(first) if isinstance(first, list) or first.dim() else 1


def smaller_tasks(task: Task) -> Iterator[tuple[Task, str]]:
    """With a quarter of the batch, and what to say of it. The loss may hold all the labels."""
    size = _batch_size(task)
    fewer = max(size // 4, 2 if size > 3 else 1)

    def first_samples(value: Any) -> Any:
        if isinstance(value, list) and len(value) == size:
            return value[:fewer]
        return copied(value, lambda t: t[:fewer].clone() if t.shape[:1] == (size,) else t)

    if fewer < size:
        args, kwargs = task.inputs
        inputs = (tuple(map(first_samples, args)), {k: first_samples(v) for k, v in kwargs.items()})
        note = f"Errors are measured on the first {fewer} of the batch's {size} samples"
        yield replace(task, inputs=inputs), f"{note}."
        yield replace(task, inputs=inputs, loss=Projection()), f"{note}, with the default loss."


class _ConvolvesInParts(TorchDispatchMode):
    """In float64, torch's CPU kernels copy the input once for each of the kernel's positions."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_forward = op is torch.ops.aten.convolution.default
        if not is_forward and op is not torch.ops.aten.convolution_backward.default:
            return op(*args, **(kwargs or {}))
        x, weight = args[:2] if is_forward else args[1:3]
        is_transposed, groups = (args[6], args[8]) if is_forward else (args[7], args[9])
        columns = x.nbytes * math.prod(weight.shape[2:])
        if is_transposed or groups > 1 or not x.is_cpu or columns < _MOST_COLUMNS:
            return op(*args)
        channels = max(x.shape[1] * max(x.nbytes, _MOST_COLUMNS) // columns, 1)
        parts = zip(x.split(channels, 1), weight.split(channels, 1), strict=True)
        if is_forward:
            y = op(*next(parts), *args[2:])
            for part in parts:
                y += op(*part, None, *args[3:])
            return y
        dxs, dweights, dbiases = zip(
            *(op(args[0], *part, *args[3:]) for part in parts), strict=True
        )
        return *(None if d[0] is None else torch.cat(d, 1) for d in (dxs, dweights)), dbiases[0]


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


class DrawsInOrder(TorchDispatchMode):
    """Gives a tensor in any layout the random numbers that a contiguous one gets."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if not (draws and args and isinstance(args[0], Tensor)):
            return op(*args, **(kwargs or {}))
        result = op(first := args[0].contiguous(), *args[1:], **(kwargs or {}))
        return args[0].copy_(result) if result is first else result


class AvoidsTorchsFault(TorchDispatchMode):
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
    with AvoidsTorchsFault():
        return Step(task, model, model).results()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def in_float64(task: Task, is_lean: bool) -> tuple[Results, bool]:
    """And whether the model has drawn random numbers. If it `is_lean`, it has checkpoints."""
    dtype = task.autocast or next(task.model.parameters(), torch.ones(0)).dtype
    model, draws = copied_model(task.model).double(), _DrawsAsIn(dtype)
    wide = replace(task, model=model, inputs=copied(task.inputs, _widened), autocast=None)
    with draws, AvoidsTorchsFault(), _ConvolvesInParts():
        return Step(
            wide, model, checkpoint_blocks(model) if is_lean else model
        ).results(), draws.has_drawn
