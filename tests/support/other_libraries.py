"""Layers and small networks built as timm, detectors, YOLO and MONAI build theirs."""

import torch
import torch.nn.functional as F
from equivalence import CHANNELS, conv, norm
from programs import Frozen
from torch import nn

from torch_lrn_bn import Handler, register_handler


class NormAct(nn.BatchNorm2d):
    def __init__(self, activation, rate=0.0):
        super().__init__(CHANNELS)
        self.drop, self.act = nn.Dropout(rate) if rate else nn.Identity(), activation

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


register_handler(NormAct, Handler(then=("drop", "act")))
register_handler("programs.Frozen", Handler(frozen=True))


class Block(nn.Module):
    """norm [+ activation], norm + add [+ activation], with a gate between them."""

    def __init__(self, first, second, last, gate=None):
        super().__init__()
        self.conv1, self.first, self.conv2, self.second = conv(3), first, conv(), second
        self.gate, self.last = gate, last

    def forward(self, x):
        y = self.second(self.conv2(self.first(self.conv1(x))))
        if self.gate is not None:
            y = self.gate(y)
        y += x
        return self.last(y)


class Split(nn.Module):
    """One activation module serves every unit."""

    act = nn.SiLU(inplace=True)

    def __init__(self):
        super().__init__()
        self.units = nn.ModuleList(nn.Sequential(conv(), norm()) for _ in range(2))

    def forward(self, x):
        left, right = self.act(self.units[0](x)).chunk(2, 1)
        return self.act(self.units[1](torch.cat([right, left], 1)))


class SamePadded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(CHANNELS, CHANNELS, 3, 2), norm()

    def forward(self, x):
        padding = 1 if int(x.shape[-1]) % 2 == 0 else 2
        return F.relu6(self.norm(self.conv(F.pad(x, [0, padding] * 2))))


# Each with what `convert` fuses, and what the backends fuse beyond that.
FAMILIES = {
    "efficientnet": (
        lambda: Block(NormAct(nn.SiLU(True)), NormAct(nn.Identity()), nn.Identity()),
        ["silu"],
        ["add"],
    ),
    "regnet": (
        lambda: Block(NormAct(nn.ReLU(True)), NormAct(nn.Identity()), nn.ReLU(True)),
        ["relu", "add + relu"],
        [],
    ),
    "mobilenet v3": (
        lambda: Block(nn.Sequential(norm(), nn.Hardswish(True)), norm(), nn.GELU(), nn.Softsign()),
        ["hardswish"],
        [],
    ),
    "frozen resnet": (
        lambda: Block(nn.Sequential(Frozen(), nn.ReLU(True)), Frozen(), nn.ReLU(True)),
        ["relu", "add + relu"],
        [],
    ),
    "yolo": (Split, ["silu", "silu"], []),
    "monai": (
        lambda: nn.Sequential(conv(), norm(), nn.Dropout(0.0), nn.LeakyReLU(0.1, True)),
        ["leaky_relu"],
        [],
    ),
    "hugging face": (SamePadded, ["relu6"], []),
}


class GroupNormAct(nn.GroupNorm):
    """A group norm that holds its activation."""

    def __init__(self):
        super().__init__(2, CHANNELS)
        self.drop, self.act = nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(
            self.drop(F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps))
        )


register_handler(GroupNormAct, Handler(("drop", "act")))
