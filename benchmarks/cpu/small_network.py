"""Networks so small that the host's overhead decides their time."""

import itertools

import torch
from torch import Tensor, nn

import torch_lrn_bn

from .report import OURS, STOCK
from .timing import Step

_BLOCKS, _CHANNELS = 25, 8


def _conv() -> nn.Module:
    return nn.Conv2d(_CHANNELS, _CHANNELS, 1, bias=False)


class _StockBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.relu = _conv(), _conv(), nn.ReLU(inplace=True)
        self.bn1, self.bn2 = nn.BatchNorm2d(_CHANNELS), nn.BatchNorm2d(_CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class _FusedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(), _conv()
        self.bn1 = torch_lrn_bn.nn.FusedBatchNorm(_CHANNELS, activation="relu")
        self.bn2 = torch_lrn_bn.nn.FusedBatchNorm(_CHANNELS, activation="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x))), x)


def _residual(fused: bool) -> nn.Module:
    return nn.Sequential(*((_FusedBlock if fused else _StockBlock)() for _ in range(_BLOCKS)))


def _mlp(fused: bool) -> nn.Module:
    def norm() -> list[nn.Module]:
        if fused:
            return [torch_lrn_bn.nn.FusedBatchNorm(64, activation="relu")]
        return [nn.BatchNorm1d(64), nn.ReLU()]

    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), *norm())))


NETWORKS = {"residual": (_residual, (2, _CHANNELS, 2, 2)), "MLP": (_mlp, (128, 64))}


def _step(model: nn.Module, x: Tensor) -> Step:
    parameters = list(model.parameters())
    if model.training:
        return lambda: torch.autograd.grad(model(x).sum(), parameters)
    return torch.inference_mode()(lambda: model(x))


def steps(name: str, training: bool, compiles: bool) -> dict[str, Step]:
    """This package's contender is the network written with FusedBatchNorm."""
    build, shape = NETWORKS[name]
    models = {who: build(who == OURS).train(training) for who in (OURS, STOCK, "convert")}
    torch_lrn_bn.convert(models["convert"])
    if compiles:
        models["backend"] = torch.compile(build(False).train(training), backend="torch_lrn_bn")  # type: ignore[assignment]
    return {who: _step(model, torch.randn(shape)) for who, model in models.items()}


def waiting_steps(elements: int, activation: type[nn.Module], training: bool) -> dict[str, Step]:
    """This package's contender always waits for the activation."""
    x = torch.randn(elements // (16 * 16 * 16), 16, 16, 16)

    def step(min_elements: int) -> Step:
        layers = [(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), activation(True)) for _ in range(4)]
        model = nn.Sequential(*itertools.chain(*layers)).train(training)
        return _step(torch_lrn_bn.convert(model, min_elements=min_elements), x)

    return {OURS: step(0), "never waiting": step(elements + 1)}


# The input's shape, and the kernel's size and groups.
CHAINS = {
    "3x3 on 8x16x64x64": ((8, 16, 64, 64), 3, 1),
    "3x3 on 8x64x32x32": ((8, 64, 32, 32), 3, 1),
    "1x1 on 8x64x32x32": ((8, 64, 32, 32), 1, 1),
    "depthwise 3x3 on 8x64x32x32": ((8, 64, 32, 32), 3, 64),
    "3x3 on 1x256x14x14": ((1, 256, 14, 14), 3, 1),
}


def chain_steps(name: str, length: int) -> dict[str, Step]:
    """This package's contender is made to run in channels last."""
    shape, kernel, groups = CHAINS[name]
    x, width = torch.randn(shape, requires_grad=True), shape[1]

    def step(channels_last: bool) -> Step:
        model = nn.Sequential()
        for _ in range(length):
            model.append(nn.Conv2d(width, width, kernel, 1, kernel // 2, groups=groups, bias=False))
            model.extend([nn.BatchNorm2d(width), nn.ReLU()])
        options = {"channels_last": channels_last}
        fast = torch.compile(model, backend="torch_lrn_bn", options=options, dynamic=False)  # type: ignore[arg-type]
        leaves, gradient = [x, *model.parameters()], torch.randn(shape)
        return lambda: torch.autograd.grad(fast(x), leaves, gradient)

    torch.compiler.reset()
    return {OURS: step(True), "contiguous": step(False)}
