"""One step of a model: a forward pass, and in training a backward pass."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._generators import seed_generators
from .bystanders import Bystanders
from .machine import processor
from .values import copied, tensors_in

FORWARD = "torch_lrn_bn.compare: forward"  # its name in a profile


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own. oneDNN does not give its reason."""
    signs = ("allocate memory", "not enough memory", "bad_alloc", "could not create a primitive")
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Projection:
    """The default loss. Its weights depend on a tensor's place and shape, but not on its dtype."""

    def __init__(self) -> None:
        self._weights: dict[object, Tensor] = {}

    def _weights_for(self, place: int, y: Tensor) -> Tensor:
        key = (place, y.shape, y.stride(), y.dtype, y.device)
        if key not in self._weights:
            generator = torch.Generator().manual_seed(place)
            signs = torch.randint(2, y.shape, generator=generator, dtype=torch.int8)
            weights = torch.empty_like(y.as_subclass(Tensor), requires_grad=False)
            self._weights[key] = weights.copy_(2 * signs - 1)
        return self._weights[key]

    def __call__(self, output: object) -> Tensor:
        outputs = [y for y in tensors_in(output) if y.requires_grad and y.is_floating_point()]
        if not outputs:
            raise ValueError(
                "no output of the model needs a gradient; call eval() to time inference"
            )
        terms = [(y * self._weights_for(place, y)).sum() for place, y in enumerate(outputs)]
        return sum(terms[1:], terms[0])


class Results(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]


@dataclass(frozen=True)
class Task:
    """What every route is given to do."""

    model: nn.Module
    inputs: tuple[tuple[object, ...], dict[str, object]]
    loss: Callable[[Any], Tensor]
    device: torch.device
    autocast: torch.dtype | None
    trains: bool
    bystanders: Bystanders = field(default_factory=Bystanders)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        loss: Callable[[Any], Tensor] | None = None,
        autocast: torch.dtype | None = None,
        training: bool | None = None,
    ) -> "Task":
        inputs = (args, dict(kwargs))
        tensors = itertools.chain(model.parameters(), tensors_in(inputs))
        device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"there are kernels for cpu and cuda only, but the model is on {device}"
            )
        if autocast is None and torch.is_autocast_enabled(device.type):
            autocast = torch.get_autocast_dtype(device.type)
        trains = model.training or loss is not None if training is None else training
        return cls(model, inputs, loss or Projection(), device, autocast, trains)

    @property
    def elements(self) -> int:
        return max(sum(x.numel() for x in tensors_in(self.inputs)), 1)

    def describe(self) -> str:
        shapes = ["x".join(map(str, x.shape)) or "a scalar" for x in tensors_in(self.inputs)]
        inputs = ", ".join(shapes[:3]) + ", ..." * (len(shapes) > 3)
        where = (
            processor() if self.device.type == "cpu" else torch.cuda.get_device_name(self.device)
        )
        dtype = next(
            itertools.chain(self.model.parameters(), tensors_in(self.inputs)), torch.ones(0)
        ).dtype
        kind = f"{dtype} under autocast to {self.autocast}" if self.autocast else str(dtype)
        work = "A training step" if self.trains else "Inference"
        return f"{work} of {type(self.model).__name__} on {inputs} ({kind}); {where}".replace(
            "torch.", ""
        )


@dataclass
class Step:
    """A task on one route. Each run gets new inputs and the same random numbers."""

    task: Task
    model: nn.Module
    call: Callable[..., object]
    _inputs: Any = field(default=None, init=False)

    def prepare(self) -> None:
        """What is no part of the step."""
        self._inputs = copied(self.task.inputs)
        seed_generators(0)

    def run(self, keep: Callable[[object], None] | None = None) -> None:
        task, (args, kwargs) = self.task, self._inputs
        autocast = torch.autocast(
            task.device.type, task.autocast, enabled=task.autocast is not None
        )
        with torch.set_grad_enabled(task.trains), autocast, torch.profiler.record_function(FORWARD):
            output = self.call(*args, **kwargs)
            loss = task.loss(output) if task.trains else None
        if keep is not None:
            keep(output)
        del output
        if loss is not None:
            if task.bystanders.is_looking:
                task.bystanders.note_leaves_of(loss)
            loss.backward()

    def finish(self) -> None:
        self.model.zero_grad()
        self._inputs = None

    def seconds(self, keep: Callable[[object], None] | None = None) -> float:
        """Of one run."""
        self.prepare()
        self._wait()
        start = time.perf_counter()
        self.run(keep)
        self._wait()
        return time.perf_counter() - start

    def once(self) -> float:
        """The seconds of one run, which leaves nothing behind."""
        try:
            return self.seconds()
        finally:
            self.finish()

    def results(self) -> Results:
        outputs: list[Tensor] = []
        try:
            self.seconds(lambda output: outputs.extend(map(_detached, tensors_in(output))))
            leaves = [*self.model.parameters(), *tensors_in(self._inputs)]
            gradients = [
                _detached(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
                for leaf in leaves
                if leaf.requires_grad and self.task.trains
            ]
        finally:
            self.finish()
        return Results(outputs, gradients)

    def _wait(self) -> None:
        if self.task.device.type == "cuda":
            torch.cuda.synchronize(self.task.device)


def _detached(tensor: Tensor) -> Tensor:
    tensor = tensor.as_subclass(Tensor).detach()
    return tensor.to_dense().cpu().clone()
