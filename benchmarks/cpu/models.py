"""Whole models, as they are and by each of this package's routes."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from torch_lrn_bn._compare.routes import compiled, in_channels_last

from ..architectures import ARCHITECTURES, HUNGRY, SHAPES
from ..whole_models import (
    BACKEND,
    CONVERT,
    INDUCTOR,
    STOCK,
    WITH_INDUCTOR,
    Route,
    Rows,
    measure,
)
from .report import print_row

LAYOUTS = {"NCHW": False, "channels_last": True}
MODELS = [
    "timm mobilenetv2_100",
    "timm efficientnet_b0",
    "timm mobilenetv3_large_100",
    "ultralytics yolo11n",
    "torchvision densenet121",
    "torchvision resnet50",
    "torchvision frozen resnet50",
    "torchvision alexnet with LRN",
    "monai DynUNet",
    "monai SegResNet",
    "timm convnextv2_nano",
    "diffusers AutoencoderKLWan",
]


CONTIGUOUS = compiled("backend, contiguous", channels_last=False)


class Suite(NamedTuple):
    title: str
    routes: Sequence[Route]
    by_hand: Sequence[Route] = ()  # these run on a model that has been converted to channels last
    trains: bool = True


SUITES = {
    "models": Suite("A training step", [BACKEND, CONVERT, CONTIGUOUS, INDUCTOR], [BACKEND, STOCK]),
    "models-inductor": Suite("A training step with Inductor", [WITH_INDUCTOR, INDUCTOR]),
    "models-inference": Suite(
        "Inference, batch 1", [BACKEND, CONVERT, CONTIGUOUS, INDUCTOR], [BACKEND, STOCK], False
    ),
}


def model_and_input(name: str, is_channels_last: bool = False) -> tuple[Any, torch.Tensor]:
    model: Any = (ARCHITECTURES | HUNGRY)[name]()
    x = torch.randn(SHAPES.get(name, (16, 3, 224, 224)))
    if not is_channels_last:
        return model, x
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return model.to(memory_format=layout), x.to(memory_format=layout)


def rows(
    suite: Suite, names: Sequence[str], layouts: Sequence[str], rounds: int
) -> Iterator[tuple[str, Rows]]:
    for layout in layouts:
        for name in names:
            model, x = model_and_input(name, LAYOUTS[layout])
            x = x if suite.trains else x[:1].clone()
            routes = [*suite.routes, *(in_channels_last(route, model) for route in suite.by_hand)]
            yield f"{name} {layout}", measure(model.train(suite.trains), x, routes, rounds)


def print_table(title: str, table: Iterable[tuple[str, Rows]]) -> None:
    print(f"\n### {title}: speed (its range), and peak as a share of stock's\n")
    for number, (label, measured) in enumerate(table):
        stock, *others = cast(list[Any], measured.values())
        if number == 0:
            print_row("", "stock, ms", "stock, MiB", *list(measured)[1:])
            print_row("---", *["---:"] * (2 + len(others)))
        cells = [f"{1e3 * statistics.median(stock.times):.0f}", f"{stock.peak_bytes / 2**20:.0f}"]
        shown = "{0.speed:.2f} ({0.spread[0]:.2f}-{0.spread[1]:.2f}), {0.peak:.3f}"
        print_row(
            label, *cells, *("failed" if row.failure else shown.format(row) for row in others)
        )
