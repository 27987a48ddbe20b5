"""Whole models, as they are and by each of this package's routes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import torch_lrn_bn

from ..architectures import ARCHITECTURES, loss_of
from .report import OURS, STOCK, Times
from .timing import Step, interleave, timer

BATCH, SIZE = 16, 224
MODELS = [
    "timm mobilenetv2_100",
    "timm efficientnet_b0",
    "timm mobilenetv3_large_100",
    "ultralytics yolo11n",
    "torchvision densenet121",
    "torchvision resnet50",
    "torchvision frozen resnet50",
    "torchvision alexnet with LRN",
]
PEAK = "peak of "
Route = Callable[[nn.Module], Any]
Rows = Iterator[tuple[str, Times]]


def through(backend: str) -> Route:
    return lambda model: torch.compile(model, backend=backend)


_ROUTES = {OURS: through("torch_lrn_bn"), "convert": torch_lrn_bn.convert, STOCK: lambda m: m}


def images(batch: int, layout: torch.memory_format) -> torch.Tensor:
    return torch.randn(batch, 3, SIZE, SIZE).contiguous(memory_format=layout)


def training_step(model: nn.Module, layout: torch.memory_format, call: Any = None) -> Step:
    x, optimizer = images(BATCH, layout), torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)

    def step() -> None:
        loss_of((call or model)(x)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _inference_step(model: nn.Module, layout: torch.memory_format) -> Step:
    x = images(1, layout)
    model.eval()
    return torch.inference_mode()(lambda: model(x))


def peak_bytes(step: Step) -> int:
    """The most that the step holds at once from torch's allocator, beyond weights and momentum."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure(steps: dict[str, Step], rounds: int, peaks: bool) -> Times:
    times = interleave({name: timer(step) for name, step in steps.items()}, rounds)
    return times | {PEAK + name: peak_bytes(step) for name, step in steps.items() if peaks}


def _rows(names: Sequence[str], rounds: int, routes: dict[str, Any], make_step: Any) -> Rows:
    for layout in (torch.contiguous_format, torch.channels_last):
        for name in names:
            torch.compiler.reset()
            model: Any = ARCHITECTURES[name]()
            model.to(memory_format=layout)
            steps = {
                who: make_step(route(copy.deepcopy(model)), layout) for who, route in routes.items()
            }
            suffix = " channels_last" if layout == torch.channels_last else ""
            yield name + suffix, measure(steps, rounds, peaks=make_step is training_step)


def speed_ups(times: Times) -> Times:
    routes = {name: name.replace(OURS, "backend") for name in times if STOCK not in name}
    return {
        f"{label} / {STOCK}'s" if name.startswith(PEAK) else f"{STOCK} / {label}": (
            times[name] / times[PEAK + STOCK]
            if name.startswith(PEAK)
            else times[STOCK] / times[name]
        )
        for name, label in routes.items()
    }


_WITH_INDUCTOR = {
    OURS: through("torch_lrn_bn_inductor"),
    "Inductor alone": through("inductor"),
    STOCK: _ROUTES[STOCK],
}
SUITES: dict[str, tuple[str, Callable[[Sequence[str], int], Rows]]] = {
    "models": (
        f"A training step, batch {BATCH}",
        lambda names, rounds: _rows(names, rounds, _ROUTES, training_step),
    ),
    "models-inductor": (
        f"A training step with Inductor, batch {BATCH}",
        lambda names, rounds: _rows(names, rounds, _WITH_INDUCTOR, training_step),
    ),
    "models-inference": (
        "Inference, batch 1",
        lambda names, rounds: _rows(names, rounds, _ROUTES, _inference_step),
    ),
}
