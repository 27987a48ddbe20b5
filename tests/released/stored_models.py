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


class NormAct(nn.BatchNorm2d):
    def __init__(self, activation):
        super().__init__(4)
        self.act = activation

    def forward(self, x):
        return self.act(super().forward(x))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


torch_lrn_bn.register_handler(NormAct, torch_lrn_bn.Handler(then=("act",)))
torch_lrn_bn.register_handler(Frozen, torch_lrn_bn.Handler(frozen=True, eps=1e-3))


def handled():
    synchronized = torch_lrn_bn.convert_sync_batchnorm(NormAct(nn.Hardswish()))
    layers = NormAct(nn.SiLU()), synchronized, Frozen(), nn.LeakyReLU(0.2), NormAct(nn.Identity())
    return torch_lrn_bn.convert(nn.Sequential(*layers, nn.GELU(), nn.GroupNorm(2, 4), nn.ReLU()))


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            torch_lrn_bn.nn.FusedBatchNorm(4, activation=name)
            for name in ("leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh")
        )
        for layer in self.layers:
            layer.negative_slope = 0.3

    def forward(self, x):
        for layer in self.layers:
            x = layer(layer(x), x)
        return x


class Groups(nn.Module):
    def __init__(self):
        super().__init__()
        layers, leaky = torch_lrn_bn.nn, {"activation": "leaky_relu"}
        self.fused = nn.ModuleList(
            [
                layers.FusedGroupNorm(2, 4, activation="silu"),
                layers.FusedGroupNorm(4, 4, activation="relu", affine=False),
                layers.FusedGroupNorm(1, 3, activation="gelu", data_format="NHWC"),
                layers.FusedGroupNorm(2, 4, **leaky, negative_slope=nn.Parameter(torch.ones(4))),
                layers.FusedBatchNorm(4, **leaky, negative_slope=nn.Parameter(torch.ones(4))),
                layers.FusedBatchNorm(4, **leaky, negative_slope=nn.Parameter(torch.ones(1))),
            ]
        )
        self.drop_ins = nn.Sequential(
            layers.GroupNorm(2, 4), layers.InstanceNorm2d(4, affine=True, track_running_stats=True)
        )

    def forward(self, x):
        for layer in self.fused:
            x = layer(layer(x), x)
        return self.drop_ins(x)


class GroupNormAct(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 4)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(super().forward(x))


torch_lrn_bn.register_handler(GroupNormAct, torch_lrn_bn.Handler(then=("act",)))


def saving():
    layers = nn.InstanceNorm2d(4, affine=True), nn.PReLU(4), nn.Conv2d(4, 4, 1), GroupNormAct()
    model = nn.Sequential(*layers, Residual(), nn.GroupNorm(2, 4), nn.GELU(), nn.Conv2d(4, 4, 1))
    return torch_lrn_bn.convert(model, min_elements=0, save_memory=True)


MODELS = {
    "layers": Layers,
    "converted": converted,
    "handled": handled,
    "activations": Activations,
    "groups": Groups,
    "saving": saving,
}


def step(model, x):
    """The output, the input's gradient, and the buffers afterwards."""
    x = x.clone().requires_grad_()
    y = model(x)
    (dx,) = torch.autograd.grad(y.sin().sum(), x)
    return y.detach(), dx, {name: buffer.clone() for name, buffer in model.named_buffers()}
