"""One layer's forward + backward against eager PyTorch, torch.compile and a device copy."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_lrn_bn

from ..cpu.workloads import StockChannelNorm
from .bench import Bench, Inputs, Row, Setting, Work

ALEXNET_SAMPLES = [(96, 55, 55), (256, 27, 27)]
RESNET_SAMPLES = [(256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7)]
EFFICIENTNET_SAMPLES = [(96, 112, 112), (144, 56, 56), (240, 28, 28), (1152, 7, 7)]
# At a sixteenth of the batch: Stable Diffusion's UNet and autoencoder; nnU-Net in two dimensions.
DIFFUSION_SAMPLES = [(320, 64, 64), (640, 32, 32), (1280, 16, 16), (128, 256, 256)]
SEGMENTATION_SAMPLES = [(32, 512, 512), (128, 128, 128), (512, 32, 32)]
CONVNEXT_SAMPLES = [(96, 56, 56), (384, 14, 14), (768, 7, 7)]

Rows = Iterator[tuple[str, Row]]


class StockBatchNorm(nn.BatchNorm2d):
    def __init__(self, channels: int, activation: str) -> None:
        super().__init__(channels)
        self.activation = getattr(F, activation)

    def forward(self, x: Tensor, side: Tensor | None = None) -> Tensor:
        y = super().forward(x)
        return self.activation(y if side is None else y.add_(side), inplace=True)


class StockLRN(nn.Module):
    """A module of this file, as Module.compile passes over torch.nn's own forward methods."""

    def forward(self, x: Tensor) -> Tensor:
        # The CPU, where this is only rehearsed, has no 16-bit pooling for it.
        wide = x if x.is_cuda else x.float()
        return F.local_response_norm(wide, 5, 1e-4, 0.75, 2.0).to(x.dtype)


def _training_step(bench: Bench, module: nn.Module) -> Work:
    """The last tensor that it is given is the output's gradient."""
    parameters = list(module.to(bench.device).parameters())

    def step(*tensors: Tensor) -> object:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
        return torch.autograd.grad(module(*leaves), leaves + parameters, tensors[-1])

    return step


def _compare(
    bench: Bench, ours: nn.Module, stock: nn.Module, inputs: Inputs, compiles: bool
) -> Row:
    def times(module: nn.Module) -> list[float]:
        step = _training_step(bench, module)
        return [bench.seconds(step, inputs, head_start) for head_start in (True, False)]

    device, host = times(ours)
    peers = {"eager": times(stock), "compile": [math.nan, math.nan]}
    if compiles and bench.compiles:
        torch.compiler.reset()
        stock.compile(dynamic=False, backend="inductor" if bench.on_gpu else "aot_eager")
        peers["compile"] = times(stock)
    row = {"ms": 1000 * device, "ms+host": 1000 * host}
    for name, (on_device, with_host) in peers.items():
        row |= {name: on_device / device, f"{name}+host": with_host / host}
    return row


def _samples(bench: Bench, samples: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    return samples if bench.on_gpu else samples[:1]


def _is_the_usual_format(setting: Setting) -> bool:
    return setting.dtype == torch.bfloat16 and setting.layout == "channels_last"


def batch_norm_rows(bench: Bench, setting: Setting, activation: str, adds: bool) -> Rows:
    passes = 4 + 7 if adds else 3 + 5  # full-size reads and writes, forward + backward
    compiles = _is_the_usual_format(setting)
    for sample in _samples(bench, EFFICIENTNET_SAMPLES if activation == "silu" else RESNET_SAMPLES):
        inputs = bench.inputs(2 + adds, sample, setting)
        channels = inputs[0][0].size(1)
        ours = torch_lrn_bn.nn.FusedBatchNorm(channels, activation=activation)
        row = _compare(bench, ours, StockBatchNorm(channels, activation), inputs, compiles)
        yield str(sample), row | {"of copy": bench.share_of_copy(passes, inputs, row["ms"] / 1000)}


class Composed(nn.Sequential):
    """A module of this file, as is `StockLRN`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)


def group_norm_rows(bench: Bench, setting: Setting, activation: str) -> Rows:
    compiles = _is_the_usual_format(setting)
    samples = DIFFUSION_SAMPLES if activation == "silu" else SEGMENTATION_SAMPLES
    for sample in _samples(bench, samples):
        inputs = bench.inputs(2, sample, setting._replace(batch=max(setting.batch // 16, 1)))
        channels = inputs[0][0].size(1)
        if activation == "silu":
            groups = math.gcd(channels, 32)
            ours = torch_lrn_bn.nn.FusedGroupNorm(groups, channels, activation="silu")
            stock = Composed(nn.GroupNorm(groups, channels), nn.SiLU())
        else:
            slope = nn.PReLU().weight if activation == "prelu" else 0.01
            ours = torch_lrn_bn.nn.FusedGroupNorm(
                channels, channels, activation="leaky_relu", negative_slope=slope
            )
            after = nn.PReLU() if activation == "prelu" else nn.LeakyReLU(inplace=True)
            stock = Composed(nn.InstanceNorm2d(channels, affine=True), after)
        row = _compare(bench, ours, stock.to(setting.dtype), inputs, compiles)
        row["of copy"] = bench.share_of_copy(3 + 5, inputs, row["ms"] / 1000)
        yield str(tuple(inputs[0][0].shape)), row


def channel_norm_rows(bench: Bench, setting: Setting) -> Rows:
    compiles = _is_the_usual_format(setting)
    for sample in _samples(bench, CONVNEXT_SAMPLES):
        inputs = bench.inputs(2, sample, setting)
        channels = inputs[0][0].size(1)
        for work, ours, passes in (
            ("ln", torch_lrn_bn.nn.FusedLayerNorm(channels, activation="gelu"), 2 + 3),
            ("rms", torch_lrn_bn.nn.FusedRMSNorm(channels, activation="silu"), 2 + 3),
            ("grn", torch_lrn_bn.nn.GlobalResponseNorm(channels), 3 + 5),
        ):
            stock = StockChannelNorm(channels, setting.dtype, work)
            row = _compare(bench, ours, stock, inputs, compiles)
            row["of copy"] = bench.share_of_copy(passes, inputs, row["ms"] / 1000)
            yield f"{work} {sample}", row


def _our_lrn() -> nn.Module:
    return torch_lrn_bn.nn.LocalResponseNorm(5, 1e-4, 0.75, 2.0)


def lrn_rows(bench: Bench, setting: Setting) -> Rows:
    ops, options = torch.ops.torch_lrn_bn, (2, 2.0, 2e-5, 0.75, 1)
    compiles = setting.dtype == torch.float32 and setting.batch >= 256
    for sample in _samples(bench, ALEXNET_SAMPLES):
        inputs = bench.inputs(2, sample, setting)
        row = _compare(bench, _our_lrn(), StockLRN(), inputs, compiles)
        forward = bench.seconds(lambda x, dy: ops.lrn(x, *options), inputs)
        grad = bench.seconds(lambda x, dy: ops.lrn_grad(dy, x, None, *options), inputs)
        row["lrn of copy"] = bench.share_of_copy(2, inputs, forward)
        row["grad of copy"] = bench.share_of_copy(3, inputs, grad)
        yield str(sample), row


def kernel_rows(bench: Bench, setting: Setting) -> Rows:
    """`passes` is the time in reads or writes of the tensor, at a copy's bandwidth."""
    for sample in _samples(bench, [RESNET_SAMPLES[0], RESNET_SAMPLES[-1], ALEXNET_SAMPLES[0]]):
        is_lrn = sample in ALEXNET_SAMPLES
        inputs = bench.inputs(2 if is_lrn else 3, sample, setting)
        norm = torch_lrn_bn.nn.FusedBatchNorm(inputs[0][0].size(1), activation="relu")
        step = _training_step(bench, _our_lrn() if is_lrn else norm)
        for name, seconds in bench.kernel_seconds(step, inputs).items():
            # A template's name and its arguments, without the namespaces.
            words = re.findall(r"(\w+)\b(?!::)", name.replace("(anonymous namespace)::", ""))
            label = " ".join(word for word in words if word != "void")
            passes = 1 / bench.share_of_copy(1, inputs, seconds)
            yield f"{sample} {label:.90}", {"µs": 1e6 * seconds, "passes": passes}
