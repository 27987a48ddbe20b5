"""A network so small that the host's overhead is all of its time."""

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


def steps(training: bool, compiles: bool) -> dict[str, Step]:
    """This package's contender is the network written with FusedBatchNorm."""

    def network(block: type[nn.Module] = _StockBlock) -> nn.Module:
        return nn.Sequential(*(block() for _ in range(_BLOCKS))).train(training)

    def step(model: nn.Module) -> Step:
        x, parameters = torch.randn(2, _CHANNELS, 2, 2), list(model.parameters())
        if training:
            return lambda: torch.autograd.grad(model(x).sum(), parameters)
        return torch.inference_mode()(lambda: model(x))

    models = {OURS: network(_FusedBlock), STOCK: network()}
    models["convert"] = torch_lrn_bn.convert(network())
    if compiles:
        models["backend"] = torch.compile(network(), backend="torch_lrn_bn")  # type: ignore[assignment]
    return {name: step(model) for name, model in models.items()}
