"""The ways to train in less memory: save_memory, checkpoints, and Inductor on a budget."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ..whole_models import BUDGETED, SAVING, Route, Rows, measure
from .models import model_and_input

TITLE = "A training step in less memory"
MODELS = [
    "torchvision mobilenet_v2",
    "torchvision efficientnet_b0",
    "torchvision densenet121",
    "torchvision mobilenet_v3_large",
    "torchvision resnet50",
    "ultralytics yolo11n",
    "monai BasicUNet",
    "smp Unet",
    "monai UNet",
    "monai DynUNet",
    "monai SegResNet",
    "diffusers AutoencoderKL",
]
_BLOCKS = {
    *("InvertedResidual", "MBConv", "_DenseLayer", "Bottleneck", "BasicBlock", "C3k2", "SPPF"),
    *("C2PSA", "TwoConv", "UnetDecoderBlock", "Convolution", "UnetBasicBlock", "ResBlock"),
    "ResnetBlock2D",
}


def _checkpointed(module: nn.Module, deadline: float) -> Callable[..., Any]:
    """With a checkpoint around each outermost block."""

    def call(forward: Any, x: Any, *more: Any, **named: Any) -> Any:
        x = list(x) if isinstance(x, list) else x  # DenseNet goes on appending to it
        return checkpoint(forward, x, *more, use_reentrant=False, **named)

    if type(module).__name__ in _BLOCKS:
        module.forward = partial(call, module.forward)
    else:
        for child in module.children():
            _checkpointed(child, deadline)
    return module


ROUTES = [SAVING, Route("checkpoint", _checkpointed), BUDGETED]


def rows_of(name: str, routes: Sequence[Route], rounds: int) -> Rows:
    return measure(*model_and_input(name), routes, rounds)
