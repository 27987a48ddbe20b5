"""What is fused, what is left and why, and that the results are the same either way."""

import random

import networks
import pytest
import torch
from blocks import Block, statements
from equivalence import assert_same, batch, conv, fused_calls, norm, pair
from torch import nn

from torch_lrn_bn import conversion_report

ADD = "add + relu"


@pytest.mark.parametrize(
    ("make", "patterns"),
    [
        (networks.resnet, ["relu", "relu", ADD, "relu", ADD]),
        (networks.NestedResidual, ["relu", ADD]),
        (networks.Dense, ["relu"] * 5),
        (networks.InvertedResidual, ["relu6"] * 2),
        (networks.Inception, ["relu"] * 3),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_well_known_families(make, patterns, layout):
    original, converted = pair(make())
    x = batch().contiguous(memory_format=layout)
    assert fused_calls(converted, x) == patterns
    report = conversion_report(converted)
    assert len(report.converted) == len(report.layers)
    assert [layer.fused for layer in report.layers if layer.fused] == patterns
    assert_same(original, converted, x)


FUSED = {
    "return m.relu(m.bn(x))": "relu",
    "return m.relu_(m.skip(m.bn(input=x)))": "relu",
    "return torch.relu(m.bn(x))": "relu",
    "return torch.relu_(m.bn(x))": "relu",
    "return m.bn(x).relu()": "relu",
    "return nn.ReLU()(m.bn(x))": "relu",
    "return F.relu6(m.bn(x))": "relu6",
    "return F.hardtanh(m.bn(x), 0, 6)": "relu6",
    "y = m.bn(x); y.relu_(); return y": "relu",
    "y = m.bn(x); m.relu_(y); return m.conv(y) + y, y": "relu",
    "y = m.bn(x); return m.relu(y).view(y.size(0), y.shape[1], -1)": "relu",
    "n, c, h, w = x.shape; assert c == 4; return m.relu(m.bn(x))": "relu",
    "with torch.no_grad(): return m.relu(m.bn(x))": "relu",
    "y = m.relu(m.bn(x)); return y[: len(y) - 1]": "relu",
    "return m.relu(m.bn(x) + x)": ADD,
    "return m.relu(x + m.bn(x))": ADD,
    "return m.relu(torch.add(m.bn(x), x))": ADD,
    "return F.relu6(m.bn(x)).mul_(2)": "relu6",
    "return m.bn(x).add_(x).relu_()": ADD,
    "y = alias = m.bn(x); y += x; m.relu_(y); return alias": ADD,
    "return m.relu(m.bn(x) + m.other(m.conv(x)))": ADD,
    "y = m.bn(x); y += m.shortcut(x); return m.relu(y)": ADD,
    "y = m.bn(x); y.relu_(); return m.other(y)": "relu",
    "y = m.bn(x); seen = m.bn.running_mean + 0; return m.relu(y), seen": "relu",
    "m.bn.eval(); y = m.bn(x); m.bn.train(); return m.relu(y)": "relu",
    "return m.relu(m.bn(x[: len(x) - 1]))": "relu",
    "return m.relu(m.bn(F.pad(x, [int(x.shape[-1]) % 2, math.ceil(x.shape[0] / 2)])))": "relu",
    "return m.relu(nn.Dropout(0.0)(m.bn(x)))": "relu",
    "return F.relu6(m.bn(x) + x).mul_(2)": "add + relu6",
    "return F.leaky_relu(m.bn(x))": "leaky_relu",
    "return nn.LeakyReLU(-0.3)(m.bn(x))": "leaky_relu",
    "return nn.SiLU(inplace=True)(m.bn(x))": "silu",
    "s = x * 2; y = F.silu(m.bn(x) + s); return y, s.neg_()": "add + silu",
    "return nn.Hardswish()(m.bn(x))": "hardswish",
    "return F.gelu(m.bn(x))": "gelu",
    "return nn.GELU('tanh')(m.bn(x) + x)": "add + gelu_tanh",
}


@pytest.mark.parametrize("source", FUSED)
def test_fused(source):
    original, converted = pair(Block(statements(source)))
    assert fused_calls(converted, batch()) == [FUSED[source]]
    assert conversion_report(converted).fused == ["bn"]
    assert_same(original, converted)


LEFT = {
    "y = m.bn(x); return m.relu(y), y": "second user",
    "y = m.bn(x); return y * 2 + m.relu_(y)": "second user",
    "y = m.bn(x); return m.relu(y + y)": "second user",
    "y = m.bn(x) + x; return m.relu(y) * y": "second user",
    "y = m.bn(x); y.mul_(-2); return m.relu(y)": "second user",
    "y = m.bn(x); y *= -2; return m.relu(y)": "mul comes before",
    "y = m.bn(x); y[:, 0] = -1; return m.relu(y)": "second user",
    "y = m.bn(x); y.data -= 1; return m.relu(y)": "autograd does not see",
    "m.kept = m.bn(x); return m.relu(m.kept)": "is stored",
    "return m.bn(x)": "no ReLU",
    "m.bn(x); return x": "no ReLU",
    "return F.hardtanh(m.bn(x), 0, 5)": "hardtanh, is not one",
    "return F.mish(m.bn(x))": "mish, is not one",
    "return m.relu(F.dropout(m.bn(x), 0.5, m.training))": "dropout comes before",
    "return m.relu(m.bn(x) + x + x)": "add comes before",
    "return m.relu(torch.add(m.bn(x), x, alpha=2))": "add comes before",
    "return m.relu(m.bn(x) + 1)": "a number",
    "x += m.bn(x * 2); return m.relu(x)": "in place to another",
    "return m.relu(m.bn(x)) + m.bn(x * 2)": "no ReLU",
    "return m.relu(m.bn(x) + m.bn(x * 2))": "comes first",
    "y = m.bn(x * 2) + x; x.neg_(); return m.relu(y)": "modified in place",
    "y = m.bn(x * 2) + x; x -= 1; return m.relu(y)": "modified in place",
    "y = m.bn(x * 2) + x; m.relu_(x); return m.relu(y)": "modified in place",
    "s = m.conv(x); y = m.bn(x) + s; s.mul_(2); return m.relu(y), s": "modified in place",
    "y = m.bn(x); return m.relu(y) if m.training else y": "no ReLU",
    "y = m.bn(x); return y if m.training else m.relu(y)": "no ReLU",
    "y = m.bn(x); return m.relu(y) if x.shape[0] > 5 else y": "no ReLU",
    "y = m.bn(x); return y if x.sum() > 0 else m.relu(y)": "no ReLU",
    "return HalvedGradientReLU.apply(m.bn(x))": "autograd.Function",
    "y = m.bn(x); with torch.no_grad(): return m.relu(y)": "grad mode",
    "return checkpoint(m.relu, m.bn(x), use_reentrant=False)": "",
    "y = m.bn(x); z = m.relu(y); return z[: len(x)] + y": "second user",
    "y = m.bn(x); return m.relu(y if torch.is_grad_enabled() else y * 1)": "cannot follow",
    "y = m.bn(x); (lambda _: None)(y); return m.relu(y)": "could be replaced",
}


@pytest.mark.parametrize("source", LEFT)
def test_left(source):
    original, converted = pair(Block(statements(source)))
    assert fused_calls(converted, batch()) == []
    layer = conversion_report(converted).layers[0]
    assert (layer.name, layer.converted, layer.fused) == ("bn", True, None)
    assert LEFT[source] in layer.reason
    assert_same(original, converted)


@pytest.mark.parametrize(
    "side",
    [
        "x.mean((2, 3), keepdim=True)",
        "torch.stack([x, x])",
        "x.float()",
        "x > 0",
        "x.shape[0]",
        "x.sum()",
        "m.conv.bias[:, None, None]",
    ],
)
@pytest.mark.parametrize("order", ["m.bn(x) + ({})", "({}) + m.bn(x)"])
def test_an_add_that_broadcasts_or_promotes_runs_unfused(side, order):
    original, converted = pair(Block(statements(f"return m.relu({order.format(side)})")))
    assert fused_calls(converted, batch()) == []
    assert_same(original, converted)


def test_a_sum_keeps_the_layout_of_its_first_operand():
    source = "y = m.bn(x.contiguous(memory_format=torch.channels_last)); return m.relu(x + y)"
    original, converted = pair(Block(statements(source)))
    x = batch()
    assert converted(x).stride() == original(x).stride()


def test_a_layer_that_is_fused_at_each_of_its_calls():
    original, converted = pair(Block(statements("return m.relu(m.bn(m.relu(m.bn(x))) + x)")))
    assert fused_calls(converted, batch()) == ["relu", ADD]
    assert_same(original, converted)


def test_a_shared_layer_is_fused_only_where_a_relu_follows():
    shared = norm()
    parts = nn.Sequential(shared, nn.ReLU()), conv(), nn.Sequential(shared, nn.Tanh())
    original, converted = pair(nn.Sequential(*parts))
    assert fused_calls(converted, batch()) == ["relu"]
    assert_same(original, converted)


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("for layer in m.stack: x = layer(x); return x", 1),
        ("return m.stack[1:](m.stack[0](x))", 1),
        ("return m.stack[:2](x)", 0),
        ("return m.stack[1](x), m.stack(x)", 1),
        ("ys = [x := layer(x) for layer in m.stack]; return ys", 0),
    ],
)
def test_a_sequential_that_its_parent_takes_apart(source, count):
    model = Block(statements(source))
    model.stack = nn.Sequential(conv(), norm(), nn.ReLU())
    original, converted = pair(model)
    assert len(fused_calls(converted, batch())) == count
    assert_same(original, converted)


def test_a_checkpoint_inside_a_fused_forward():
    original, converted = pair(networks.Dense(save_memory=True))
    assert conversion_report(converted).fused == ["units.0.norm2", "units.1.norm2", "tail.norm"]
    # torch's layers count a checkpointed batch twice.
    for unit in original.units:
        unit.save_memory = False
    assert_same(original, converted)


RANDOM_STATEMENTS = [
    "{a} = m.bn({b} * 2)",
    "{a} = m.other(m.conv({b}))",
    "{a} = m.bn({b} * 2) + {c}",
    "{a} = m.relu({b})",
    "{a} = m.relu({a})",
    "{a} = F.relu6({a})",
    "m.relu_({a})",
    "{a} = {b} + {c}",
    "{a} += {b}",
    "{a} = {b}",
    "{a} = {b}[:]",
    "{a}.mul_(-1)",
    "{a} = m.shortcut({b})",
]


def test_random_forwards():
    """Without gradients, so that any in-place operation is legal."""
    generator, fused = random.Random(0), 0
    for _ in range(150):
        lines = [
            statement.format(**{name: generator.choice("xy") for name in "abc"})
            for statement in generator.choices(RANDOM_STATEMENTS, k=generator.randint(2, 6))
        ]
        source = "; ".join(["y = m.bn(x * 3)", *lines, "return x, m.relu(y)"])
        results, x = [], batch()
        for model in pair(Block(statements(source))):
            with torch.no_grad():
                results.append((model(argument := x.clone()), argument, model.state_dict()))
        torch.testing.assert_close(*results, msg=source)
        fused += len(fused_calls(model.requires_grad_(False), x))
    assert fused > 30
