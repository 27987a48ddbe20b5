"""Small networks, each built the way a well-known family is."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from equivalence import CHANNELS, conv, norm
from torch import nn
from torch.utils.checkpoint import checkpoint


class Residual(nn.Module):
    """One in-place ReLU serves every layer, and the shortcut runs after the last batch norm."""

    def __init__(self, project=False):
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = conv(3), norm(), conv(3), norm()
        self.relu = nn.ReLU(inplace=True)
        self.projection = nn.Sequential(conv(), norm()) if project else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.projection is not None:
            x = self.projection(x)
        y += x
        return self.relu(y)


class ConvUnit(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.norm, self.activation = conv(), norm(), activation

    def forward(self, x):
        return self.activation(self.norm(self.conv(x)))


class NestedResidual(nn.Module):
    """The last batch norm is two modules below its add."""

    def __init__(self):
        super().__init__()
        self.shortcut = ConvUnit(nn.Identity())
        self.body = nn.Sequential(ConvUnit(nn.ReLU()), ConvUnit(nn.Identity()))
        self.activation = nn.ReLU()

    def forward(self, x):
        if x.shape[1] != CHANNELS:
            raise ValueError("wrong number of channels")
        y = self.body(x)
        y += self.shortcut(x)
        return self.activation(y)


class DenseUnit(nn.Module):
    """Takes a list or a tensor, and may checkpoint its first half."""

    def __init__(self, inputs, save_memory):
        super().__init__()
        self.norm1, self.relu = nn.BatchNorm2d(inputs * CHANNELS), nn.ReLU(inplace=True)
        self.conv1, self.norm2, self.conv2 = (
            nn.Conv2d(inputs * CHANNELS, CHANNELS, 1),
            norm(),
            conv(),
        )
        self.save_memory = save_memory

    def squeeze(self, *features):
        return self.conv1(self.relu(self.norm1(torch.cat(features, 1))))

    def forward(self, features):
        if isinstance(features, torch.Tensor):
            features = [features]
        if self.save_memory and any(x.requires_grad for x in features):
            y = checkpoint(self.squeeze, *features, use_reentrant=False)
        else:
            y = self.squeeze(*features)
        return F.dropout(self.conv2(self.relu(self.norm2(y))), 0.2, self.training)


class Dense(nn.Module):
    def __init__(self, save_memory=False):
        super().__init__()
        self.units = nn.ModuleList(DenseUnit(inputs, save_memory) for inputs in (1, 2))
        self.tail = nn.Sequential(OrderedDict(norm=nn.BatchNorm2d(3 * CHANNELS)))

    def forward(self, x):
        features = [x]
        for unit in self.units:
            features.append(unit(features))
        return F.relu(self.tail(torch.cat(features, 1)), inplace=True).mean((2, 3))


class ConvNormClip(nn.Sequential):
    def __init__(self):
        super().__init__(conv(), norm(), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(ConvNormClip(), ConvNormClip(), conv(), norm())

    def forward(self, x):
        return x + self.body(x)


class FunctionalUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), norm(eps=1e-3)

    def forward(self, x):
        return F.relu(self.bn(self.conv(x)), inplace=True)


class Inception(nn.Module):
    """Has a second output in training."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.auxiliary = (FunctionalUnit() for _ in range(3))
        self.lrn = nn.LocalResponseNorm(4, alpha=0.5)

    def forward(self, x):
        y = self.lrn(torch.cat([self.left(x), self.right(x)], 1))
        return (y, self.auxiliary(x)) if self.training else y


def resnet():
    return nn.Sequential(conv(), norm(), nn.ReLU(), Residual(project=True), Residual())
