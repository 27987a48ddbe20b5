"""A whole model's training step and its peak memory, as it is and by each route."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_lrn_bn
from torch_lrn_bn import _backend

from ..architectures import ARCHITECTURES
from .bench import LAYOUTS, Bench, Row, Setting

MODELS = ["resnet50", "efficientnet_b0"]


class Route(NamedTuple):
    prepare: Callable[[nn.Module], Any]
    context: Callable[[], Any] = nullcontext


def _through(backend: Any) -> Callable[[nn.Module], Any]:
    return lambda model: torch.compile(model, backend=backend, dynamic=False)


# The backends as functions, since a checkout that was only built in place has no entry points.
STOCK = Route(lambda model: model)
ROUTES = {
    "backend": Route(_through(_backend.without_codegen)),
    "convert": Route(torch_lrn_bn.convert),
    "backend, save_memory": Route(_through(_backend.without_codegen), torch_lrn_bn.save_memory),
}
INDUCTOR_ROUTES = {
    "Inductor": Route(_through("inductor")),
    "backend with Inductor": Route(_through(_backend.with_inductor)),
}


def _measure(bench: Bench, setting: Setting, model: nn.Module, route: Route) -> tuple[float, float]:
    """The seconds of a step, and its peak bytes beyond weights, momentum and input."""
    torch.compiler.reset()
    model = copy.deepcopy(model)
    call, optimizer = route.prepare(model), torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
    autocasts = setting.dtype != torch.float32

    def step(x: Tensor) -> None:
        with route.context(), torch.autocast(bench.device, setting.dtype, enabled=autocasts):
            loss = call(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    inputs = bench.inputs(1, (3, 224, 224), setting._replace(dtype=torch.float32))[:1]
    seconds = bench.seconds(step, inputs, head_start=False)
    if not bench.on_gpu:
        return seconds, math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*inputs[0])
    return seconds, torch.cuda.max_memory_allocated() - before


def _build(bench: Bench, name: str) -> nn.Module:
    if bench.on_gpu:
        return ARCHITECTURES[f"torchvision {name}"]()
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))


def rows(
    bench: Bench, setting: Setting, names: Sequence[str], routes: dict[str, Route]
) -> Iterator[tuple[str, Row]]:
    for name in names:
        model: Any = _build(bench, name)
        model.to(bench.device, memory_format=LAYOUTS[setting.layout])
        stock_seconds, stock_peak = _measure(bench, setting, model, STOCK)
        yield f"{name}: stock", _row(stock_seconds, stock_peak, stock_seconds, stock_peak)
        for label, route in routes.items():
            measured = _measure(bench, setting, model, route)
            yield f"{name}: {label}", _row(*measured, stock_seconds, stock_peak)


def _row(seconds: float, peak: float, stock_seconds: float, stock_peak: float) -> Row:
    times = {"ms": 1000 * seconds, "speed-up": stock_seconds / seconds}
    return times | {"peak MiB": peak / 2**20, "of stock": peak / stock_peak}
