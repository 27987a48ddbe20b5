"""A whole model's training step and its peak memory, as it is and by each route."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_lrn_bn import Comparison, compare

from ..architectures import ARCHITECTURES
from ..whole_models import BACKEND, CONVERT, INDUCTOR, SAVING, WITH_INDUCTOR, Route, measure
from .bench import LAYOUTS, Bench, Row, Setting

MODELS = ["resnet50", "efficientnet_b0"]
ROUTES = [BACKEND, CONVERT, SAVING]
INDUCTOR_ROUTES = [INDUCTOR, WITH_INDUCTOR]


def _build(bench: Bench, name: str) -> nn.Module:
    if bench.on_gpu:
        return ARCHITECTURES[f"torchvision {name}"]()
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))


def _model_and_input(bench: Bench, name: str, setting: Setting) -> tuple[nn.Module, Tensor]:
    model: Any = _build(bench, name)
    model.to(bench.device, memory_format=LAYOUTS[setting.layout])
    (x,) = bench.inputs(1, (3, 224, 224), setting._replace(dtype=torch.float32))[0]
    return model, x


def _autocast(setting: Setting) -> torch.dtype | None:
    return None if setting.dtype == torch.float32 else setting.dtype


def comparison(bench: Bench, setting: Setting) -> Comparison:
    model, x = _model_and_input(bench, "resnet50", setting)
    return compare(model, (x,), seconds=60, autocast=_autocast(setting), progress=False)


def rows(
    bench: Bench, setting: Setting, names: Sequence[str], routes: Sequence[Route]
) -> Iterator[tuple[str, Row]]:
    for name in names:
        model, x = _model_and_input(bench, name, setting)
        rounds = 9 if bench.on_gpu else 1
        for label, row in measure(model, x, routes, rounds, _autocast(setting)).items():
            yield f"{name}: {label}", _row(row)


def _row(row: Any) -> Row:
    if row.failure:
        raise RuntimeError(row.failure)
    times = {"ms": 1000 * statistics.median(row.times), "speed-up": row.speed}
    spread = {"from": row.spread[0], "to": row.spread[1]}
    return times | spread | {"peak MiB": row.peak_bytes / 2**20, "of stock": row.peak}
