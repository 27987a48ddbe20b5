"""The peak memory and the time of a training step: as it is, checkpointed, and with save_memory."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn

from ..architectures import ARCHITECTURES
from .models import BATCH, PEAK, Rows, measure, through, training_step
from .report import OURS, STOCK, Times

TITLE = f"A training step through the backend, batch {BATCH}"
# Each with the names of the classes of its blocks.
_BLOCKS = {
    "torchvision mobilenet_v2": ["InvertedResidual"],
    "torchvision efficientnet_b0": ["MBConv"],
    "torchvision densenet121": ["_DenseLayer"],
    "torchvision mobilenet_v3_large": ["InvertedResidual"],
    "torchvision resnet50": ["Bottleneck"],
    "ultralytics yolo11n": ["C3k2", "SPPF", "C2PSA"],
    "monai BasicUNet": ["TwoConv"],
}
MODELS = list(_BLOCKS)
_CHECKPOINTED, _SAVING = "checkpoint", "save_memory"


def _checkpointed(model: nn.Module, blocks: list[str]) -> nn.Module:
    def call(forward: Any, x: Any) -> Any:
        # DenseNet goes on appending to the list that it passes.
        return checkpoint(forward, list(x) if isinstance(x, list) else x, use_reentrant=False)

    for module in model.modules():
        if type(module).__name__ in blocks:
            module.forward = partial(call, module.forward)
    return model


def rows(names: Sequence[str], rounds: int) -> Rows:
    layout = torch.contiguous_format
    for name in names:
        torch.compiler.reset()
        stock = ARCHITECTURES[name]()
        ours = through("torch_lrn_bn")(copy.deepcopy(stock))
        steps = {
            OURS: training_step(ours, layout),
            _SAVING: training_step(ours, layout, torch_lrn_bn.save_memory()(ours.forward)),
            _CHECKPOINTED: training_step(
                _checkpointed(copy.deepcopy(stock), _BLOCKS[name]), layout
            ),
            STOCK: training_step(stock, layout),
        }
        yield name, measure(steps, rounds, peaks=True)


def points(row: Times) -> dict[str, tuple[float, float]]:
    return {
        name: (row[name] / row[STOCK], row[PEAK + name] / row[PEAK + STOCK])
        for name in (OURS, _SAVING, _CHECKPOINTED)
    }


def shares(row: Times) -> Times:
    columns = {f"{STOCK}'s peak, MiB": row[PEAK + STOCK] / 2**20}
    for name, (time, peak) in points(row).items():
        label = name.replace(OURS, "backend")
        columns |= {f"{label}: peak": peak, f"{label}: time": time}
    return columns
