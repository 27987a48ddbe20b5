"""The tensors and layers that are timed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_lrn_bn
from torch_lrn_bn._ops.activations import activation_code

from .timing import Step

Shape = tuple[int, ...]

LRN_SHAPES = [(32, 96, 55, 55), (32, 256, 27, 27), (128, 64, 12, 12)]
BATCH_NORM_SHAPES = [
    (32, 64, 112, 112),
    (32, 64, 56, 56),
    (32, 512, 28, 28),
    (32, 256, 14, 14),
    (32, 512, 7, 7),
]
MOBILE_SHAPES = [(32, 24, 56, 56), (32, 96, 56, 56), (32, 144, 28, 28), (32, 960, 7, 7)]
ODD_CHANNEL_SHAPES = [(32, 3, 224, 224), (32, 65, 28, 28)]
MATRIX_SHAPES = [(256, 1024), (4096, 256)]
# Stable Diffusion's UNet and autoencoder, a DDPM, and ResNet-50 with group norm.
GROUP_NORM_SHAPES = [
    (2, 320, 64, 64),
    (2, 640, 32, 32),
    (2, 1280, 16, 16),
    (1, 128, 256, 256),
    (1, 512, 64, 64),
    (32, 128, 32, 32),
    (16, 512, 28, 28),
]
GROUPS = 32
# nnU-Net in three dimensions and in two, MONAI's UNet, and CycleGAN.
INSTANCE_NORM_SHAPES = [
    (2, 32, 64, 64, 64),
    (2, 128, 16, 16, 16),
    (1, 16, 48, 48, 48),
    (12, 64, 64, 64),
    (1, 64, 256, 256),
    (1, 256, 64, 64),
]
# ConvNeXt's stages, SAM's neck, NAFNet, and the Wan autoencoder.
PIXEL_NORM_SHAPES = [
    (32, 96, 56, 56),
    (32, 192, 28, 28),
    (32, 384, 14, 14),
    (32, 768, 7, 7),
    (2, 256, 64, 64),
    (4, 32, 256, 256),
    (1, 96, 4, 128, 128),
]
# ConvNeXt-V2's stages, and MedNeXt.
RESPONSE_NORM_SHAPES = [
    (16, 320, 56, 56),
    (16, 640, 28, 28),
    (16, 1280, 14, 14),
    (16, 2560, 7, 7),
    (2, 64, 32, 32, 32),
]
SEQUENCE_SHAPES = [
    (1, 32, 512),
    (1, 128, 512),
    (1, 197, 768),
    (4, 128, 512),
    (8, 197, 768),
    (32, 197, 768),
]
LRN_SIZE, LRN_ALPHA, LRN_BETA = 5, 1e-4, 0.75
EPSILON = 1e-5


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtype: torch.dtype
    channels_last: bool

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        layout = " channels_last" if self.channels_last else ""
        return f"{'x'.join(map(str, self.shape))} {self.dtype_name}{layout}"

    def randn(self) -> Tensor:
        x = torch.randn(self.shape).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x


class Operands:
    """What a forward and a backward pass are given."""

    def __init__(self, case: Case) -> None:
        self.x, self.gradient = case.randn(), case.randn()
        self.scale, self.offset = torch.rand(case.channels) + 0.5, torch.randn(case.channels) / 4


def cases(shapes: Sequence[Shape], *dtypes: torch.dtype) -> Iterator[Case]:
    for dtype, channels_last, shape in product(dtypes, (False, True), shapes):
        if len(shape) >= 4 or not channels_last:
            yield Case(shape, dtype, channels_last)


def floor(x: Tensor, gradient: Tensor) -> Step:
    """The least memory traffic that a forward and a backward pass can have."""
    x = x.detach()
    return lambda: (x * 2, x * gradient)


def forward_backward(layer: nn.Module, inputs: Sequence[Tensor], gradient: Tensor) -> Step:
    leaves = [*inputs, *(p for p in layer.parameters() if p.requires_grad)]
    return lambda: torch.autograd.grad(layer(*inputs), leaves, gradient)


def groups_of(work: str, x: Tensor) -> int:
    return GROUPS if work.startswith("gn") else x.shape[1]


def ops_alone(work: str, operands: Operands) -> Step:
    """The layer's step without Python's modules and autograd. It returns y and dx."""
    ops, x, gradient = torch.ops.torch_lrn_bn, operands.x, operands.gradient
    scale, offset = operands.scale, operands.offset

    def lrn() -> tuple[Tensor, Tensor]:
        settings = (LRN_SIZE // 2, 1.0, LRN_ALPHA / LRN_SIZE, LRN_BETA, 1)
        return ops.lrn(x, *settings), ops.lrn_grad(gradient, x, None, *settings)

    def batch_norm() -> tuple[Tensor, Tensor]:
        mode, code = (EPSILON, 1, True), activation_code(work.partition("-")[2] or None)
        y, _, _, *saved = ops.fused_batch_norm(x, scale, offset, None, None, *mode, 1.0, None, code)
        return y, ops.fused_batch_norm_grad(gradient, x, scale, *saved, *mode, offset, code)[0]

    def group_norm() -> tuple[Tensor, Tensor]:
        groups, code = groups_of(work, x), activation_code(work.partition("-")[2])
        y, *saved = ops.fused_group_norm(x, groups, scale, offset, EPSILON, 1, None, code)
        settings = (EPSILON, 1, offset, None, code)
        return y, ops.fused_group_norm_grad(gradient, x, groups, scale, *saved, *settings)[0]

    steps = {"lrn": lrn, "bn": batch_norm, "gn": group_norm, "in": group_norm}
    return torch.inference_mode()(steps[work.partition("-")[0]])


def agrees(peer: Step, ours: Step) -> bool:
    """In the mean, as a value at ReLU's kink may fall on either side.

    oneDNN does not on channels of over a million values, whose float32 sums lose digits.
    """
    results: Any = peer(), ours()
    for actual, expected in zip(*results, strict=True):
        error = (actual - expected).abs().mean(dtype=torch.float64) / expected.abs().float().mean()
        if not error < max(1e-4, torch.finfo(expected.dtype).eps):
            print(f"A peer is left out of the next row: it is off by {error:.1e}", file=sys.stderr)
            return False
    return True


def inference(layer: nn.Module, x: Tensor) -> Step:
    return torch.no_grad()(lambda: layer(x))


STOCK_ACTIVATIONS: dict[str | None, Callable[..., nn.Module]] = {
    None: nn.Identity,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
}


class StockBatchNorm(nn.Module):
    """Batch norm, add and activation the way torchvision writes them, in place."""

    def __init__(self, case: Case, activation: str | None) -> None:
        super().__init__()
        self.norm = (nn.BatchNorm2d if len(case.shape) == 4 else nn.BatchNorm1d)(case.channels)
        self.activation = STOCK_ACTIVATIONS[activation](inplace=True)

    def forward(self, x: Tensor, side_input: Tensor | None = None) -> Tensor:
        y = self.norm(x)
        if side_input is not None:
            y += side_input
        return self.activation(y)


def our_batch_norm(case: Case, activation: str | None) -> nn.Module:
    return torch_lrn_bn.nn.FusedBatchNorm(case.channels, activation=activation)


class StockGroupNorm(nn.Sequential):
    """Group norm + SiLU as diffusers writes them, or instance norm and its activation as MONAI."""

    def __init__(self, case: Case, activation: str) -> None:
        if activation == "silu":
            super().__init__(nn.GroupNorm(GROUPS, case.channels), nn.SiLU())
            return
        norm = (nn.InstanceNorm2d if len(case.shape) == 4 else nn.InstanceNorm3d)(
            case.channels, affine=True
        )
        after = nn.PReLU(dtype=case.dtype) if activation == "prelu" else nn.LeakyReLU(inplace=True)
        super().__init__(norm, after)


def our_group_norm(case: Case, activation: str) -> nn.Module:
    if activation == "silu":
        return torch_lrn_bn.nn.FusedGroupNorm(GROUPS, case.channels, activation="silu")
    slope = nn.PReLU().weight if activation == "prelu" else 0.01
    return torch_lrn_bn.nn.FusedGroupNorm(
        case.channels, case.channels, activation="leaky_relu", negative_slope=slope
    )


class StockChannelNorm(nn.Module):
    """Layer norm + GELU as torchvision writes it, RMS norm + SiLU as timm does, or timm's GRN."""

    def __init__(self, channels: int, dtype: torch.dtype, work: str) -> None:
        super().__init__()
        self.work = work
        self.weight = nn.Parameter(torch.ones(channels, dtype=dtype))
        self.bias = None if work == "rms" else nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.dim() - 2))
        if self.work == "ln":
            y = F.layer_norm(x.movedim(1, -1), self.weight.shape, self.weight, self.bias)
            return F.gelu(y.movedim(-1, 1))
        if self.bias is None:
            return F.silu(
                x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt() * self.weight.view(shape)
            )
        lengths = x.norm(2, dim=tuple(range(2, x.dim())), keepdim=True)
        responses = lengths / (lengths.mean(1, keepdim=True) + 1e-6)
        return x + torch.addcmul(self.bias.view(shape), self.weight.view(shape), x * responses)


def compiled(layer: nn.Module) -> Any:
    torch.compiler.reset()  # or a new shape would count as a recompilation
    return torch.compile(layer, fullgraph=True, dynamic=False)
