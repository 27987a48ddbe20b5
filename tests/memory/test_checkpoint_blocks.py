"""checkpoint_blocks, which is the peer that a budget is held against."""

import copy
import pickle

import pytest
import torch
from peaks import peak_bytes
from torch import nn

import torch_lrn_bn as tlb
from torch_lrn_bn._compare.checkpointing import repeated_blocks


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.ReLU(True))


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(Unit(), nn.Dropout(0.1), Unit())


class Stage(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block())


class Network(nn.Module):
    """With a stem as ResNet's is: layers that only the model's own forward joins."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(1, 8, 1), nn.GroupNorm(2, 8), nn.ReLU(True)
        self.pool, self.drop = nn.MaxPool2d(2), nn.Dropout(0.2)
        self.stages, self.head = nn.Sequential(Stage(), Stage()), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        y = self.stages(self.pool(early := self.relu(self.norm(self.conv(x)))))
        return self.head(self.drop(self.relu(y - 1))).sum() + early.mean()


def gradients(model, x):
    torch.manual_seed(0)
    loss = model(x)
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return first, torch.autograd.grad(loss, model.conv.weight)


def test_blocks_are_repeated_and_no_stages():
    assert repeated_blocks(Network()) == {Block, Unit}


@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gradients_are_stocks(way, autocast):
    stock, x = Network(), torch.randn(2, 1, 16, 16)
    model = tlb.checkpoint_blocks(tlb.checkpoint_blocks(copy.deepcopy(stock)))
    assert b"torch_lrn_bn._" not in pickle.dumps(model)
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(gradients(way(model), x), gradients(stock, x), rtol=0, atol=0)


def test_the_stem_keeps_nothing_unless_the_blocks_are_named():
    x, held = torch.randn(4, 1, 64, 64), []
    for blocks in None, Block:
        model = tlb.checkpoint_blocks(Network(), blocks)
        held.append(peak_bytes(lambda m=model: (m(x), torch.empty(1 << 24))))
    assert held[1] - held[0] == pytest.approx(2.5 * 8 * x.nbytes, rel=0.02)
