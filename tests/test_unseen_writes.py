"""Writes that autograd does not see give stock's gradients by both routes."""

import copy

import pytest
import torch
from blocks import Block, statements
from equivalence import assert_same, batch, conv, convert, fused_calls, norm, randomized
from torch import nn

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore:save_memory")


def compiled(model, save_memory=False):
    torch.compiler.reset()
    model.compile(backend="torch_lrn_bn", options={"save_memory": save_memory})
    return model


routes = pytest.mark.parametrize("route", [convert, compiled])
WRITES = [
    "y = m.relu(m.bn(x)); y.data.round_(); return m.conv(y)",
    "y = m.relu_(m.bn(x)); y.data[:, 1] = 0; return m.conv(y)",
    "y = F.leaky_relu(m.bn(x), 0.1, True); y.data.sub_(1); return m.conv(y)",
    "y = m.relu(m.bn(x)); y.flatten(1).data.round_(); return m.conv(y)",
    "y = m.relu(m.bn(x)); lower_through_numpy(y); return m.conv(y)",
    "y = m.relu(m.bn(x)); torch._dynamo.graph_break(); y.data.round_(); return m.conv(y)",
    "y = m.relu(F.group_norm(x, 2)); y.data.round_(); return m.conv(m.bn(y))",
    "y = m.bn(x); y.data[1, 2, 3, 4] = 9; return m.conv(y)",
    "y = F.silu(m.bn(x) + x); y.data.round_(); return m.conv(y)",
]


@routes
@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("source", WRITES)
def test_to_an_output(route, source, save_memory):
    original = randomized(Block(statements(source)))
    assert_same(original, route(copy.deepcopy(original), save_memory=save_memory))


@routes
@pytest.mark.parametrize("activation", ["m.relu", "F.silu", "F.relu6"])
def test_to_an_input(route, activation):
    source = f"h = m.conv(x); y = {activation}(m.bn(h)); h.data.neg_(); return m.conv(y)"
    original = randomized(Block(statements(source)))
    assert_same(original, route(copy.deepcopy(original)))


class Rounds(nn.Module):
    def forward(self, x):
        x.data.round_()
        return x


class ClipsItsWeight(nn.Conv2d):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x) + x.data.new_zeros(1).add_(x.data.max())


@routes
def test_in_a_module_that_has_no_norm(route):
    original = randomized(nn.Sequential(nn.Sequential(norm(), nn.ReLU()), Rounds(), conv()))
    assert_same(original, route(copy.deepcopy(original)))


def test_reading_data_or_clipping_a_weight_stops_no_fusion():
    model = randomized(nn.Sequential(norm(), nn.ReLU(), ClipsItsWeight(4, 4, 1)))
    assert fused_calls(convert(model), batch()) == ["relu"]


def test_the_report_names_the_forward_that_writes():
    report = tlb.conversion_report(convert(nn.Sequential(norm(), nn.ReLU(), Rounds())))
    assert "Rounds.forward writes where autograd does not see it" in report.layers[0].reason


def step_of_adam(layer):
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(layer.parameters(), lr=0.5, fused=True).step()
    layer.zero_grad()


UPDATES = {
    "bias.data": lambda layer: layer.bias.data.add_(0.5),
    "bias": lambda layer: layer.bias.detach().add_(0.5),
    "clipping": lambda layer: [p.data.clamp_(-0.1, 0.1) for p in layer.parameters()],
    "fused Adam": step_of_adam,
}


@routes
@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("activation", ["m.relu", "F.silu"])
@pytest.mark.parametrize("make", [norm, lambda: nn.GroupNorm(2, 4)], ids=["batch", "group"])
def test_to_the_parameters_before_backward(route, make, activation, update, save_memory):
    original, x = Block(statements(f"return m.conv({activation}(m.bn(x * 2)))")), batch()
    original.bn, results = make(), []
    for model in randomized(original), route(copy.deepcopy(original), save_memory=save_memory):
        loss = model(leaf := x.clone().requires_grad_()).sin().sum()
        UPDATES[update](model.bn)
        results.append(torch.autograd.grad(loss, [leaf, model.conv.weight, *model.bn.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
