"""A module whose forward is given as one line of statements."""

import math  # noqa: F401  (the statements use these)
import random  # noqa: F401

import torch
import torch.nn.functional as F  # noqa: F401
from equivalence import conv, norm
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.conv, self.bn, self.other = conv(), norm(), norm()
        self.relu, self.relu_, self.skip = nn.ReLU(), nn.ReLU(inplace=True), nn.Identity()
        self.shortcut = nn.Sequential(conv(), nn.LeakyReLU(inplace=True))
        self.code = code

    def forward(self, x):
        return self.code(self, x)


@torch.compiler.disable  # or Dynamo makes it a write that autograd sees
def lower_through_numpy(tensor):
    tensor.detach().numpy()[:, 0] -= 1


def statements(source):
    """A forward whose source cannot be looked up, as in an interactive session."""
    namespace = dict(globals())
    exec("def code(m, x):\n " + source.replace("; ", "\n "), namespace)
    return namespace["code"]


class HalvedGradientReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2
