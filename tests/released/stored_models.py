"""The models in the stored files. Pickles name these classes, so they stay as they are."""

import torch
from torch import nn

import torch_lrn_bn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return self.relu(y)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch_lrn_bn.nn
        self.fused = layers.FusedBatchNorm(4, momentum=None, activation="relu")
        self.rest = nn.Sequential(
            layers.LRN.from_onnx(2, alpha=0.5),
            layers.BatchNorm2d(4),
            layers.ReLU(),
            layers.LocalResponseNorm(3, 0.5),
            layers.FusedBatchNorm(4, activation="relu").freeze(),
            layers.SyncBatchNorm(4, activation="relu6"),
            layers.FusedBatchNorm.from_keras(
                {"momentum": 0.9}, torch.rand(4, 3).unbind(), data_format="NHWC"
            ),
        )

    def forward(self, x):
        return self.rest(self.fused(x.sin(), x))


def converted():
    stem = nn.BatchNorm2d(4), nn.ReLU6(), nn.LocalResponseNorm(2, 0.5)
    return torch_lrn_bn.convert(nn.Sequential(*stem, Residual()))


MODELS = {"layers": Layers, "converted": converted}


def step(model, x):
    """The output, the input's gradient, and the buffers afterwards."""
    x = x.clone().requires_grad_()
    y = model(x)
    (dx,) = torch.autograd.grad(y.sin().sum(), x)
    return y.detach(), dx, {name: buffer.clone() for name, buffer in model.named_buffers()}
