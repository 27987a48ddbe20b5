"""Group norm, instance norm and PReLU through both routes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from equivalence import (
    CHANNELS,
    FusedCalls,
    assert_same,
    batch,
    conv,
    convert,
    norm,
    randomized,
    step,
)
from other_libraries import GroupNormAct
from torch import nn

import torch_lrn_bn as tlb

NORMS = {
    "batch": norm,
    "group": lambda: nn.GroupNorm(2, CHANNELS),
    "instance": lambda: nn.InstanceNorm2d(CHANNELS),
    "tracked": lambda: nn.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True),
}
each_route = pytest.mark.parametrize("route", ["convert", "backend"])
each_layout = pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=str
)


def through(route, model):
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    model = copy.deepcopy(model)
    return convert(model) if route == "convert" else torch.compile(model, backend="torch_lrn_bn")


def patterns(route, model, x):
    if route == "backend":
        model(x)
        return [layer.fused for layer in tlb.backend_report().layers if layer.fused]
    with FusedCalls() as calls:
        model(x)
    return calls.patterns


class Network(nn.Module):
    """As medical networks are written."""

    def __init__(self, make_norm):
        super().__init__()
        self.first = nn.Sequential(conv(3), make_norm(), nn.Dropout(0.0), nn.PReLU())
        self.second, self.act = nn.Sequential(conv(3), make_norm()), nn.PReLU(CHANNELS)
        self.third = nn.Sequential(conv(3), make_norm(), nn.SiLU(), conv(3), GroupNormAct())

    def forward(self, x):
        skip = self.first(x)
        y = self.second(skip)
        y += skip
        return self.third(self.act(y))


@each_route
@each_layout
@pytest.mark.parametrize("kind", NORMS)
def test_each_norm_with_each_tail(route, layout, kind):
    original = randomized(Network(NORMS[kind])).to(memory_format=layout)
    x = batch().contiguous(memory_format=layout)
    assert patterns(route, through(route, original), x) == ["prelu", "add + prelu", "silu", "relu"]
    model = through(route, original)
    assert_same(original, model, x)
    assert model(x).stride() == original(x).stride()
    state = copy.deepcopy(model.state_dict())
    plain = step(model, (x,), {})
    model.load_state_dict(state)
    with tlb.save_memory():
        torch.testing.assert_close(step(model, (x,), {}), plain, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["batch", "tracked"])
def test_with_inductor(kind):
    torch.compiler.reset()
    original = randomized(Network(NORMS[kind]))
    model, x = torch.compile(copy.deepcopy(original), backend="torch_lrn_bn_inductor"), batch()
    torch.testing.assert_close(step(model, (x,), {}), step(original, (x,), {}))


def test_dynamic_shapes_and_a_computed_number_of_groups():
    def function(x):
        return F.silu(F.group_norm(x, x.shape[1] // 2)) + F.instance_norm(x).relu()

    torch.compiler.reset()
    tlb.backend_report(clear=True)
    compiled = torch.compile(function, backend="torch_lrn_bn", dynamic=True)
    for shape in (2, 6, 5, 7), (3, 8, 9, 4):
        torch.testing.assert_close(compiled(x := batch(shape)), function(x))
    assert {layer.fused for layer in tlb.backend_report().layers} == {"silu", "relu"}


class EndsIn(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.first, self.last, self.end = conv(3), conv(3), end

    def forward(self, x):
        return self.end(self, F.leaky_relu(F.instance_norm(h := self.first(x))), h)


@pytest.mark.parametrize(
    ("end", "is_copied"),
    [
        (lambda m, y, h: m.last(y), False),
        (lambda m, y, h: m.last(F.interpolate(torch.cat([y, y + h]), scale_factor=2)), False),
        (lambda m, y, h: y, True),
        (lambda m, y, h: (m.last(y), y.view(-1)), True),
        (lambda m, y, h: m.last(F.dropout(y, 0.5)), True),
        (lambda m, y, h: m.last(y + h.mul_(2)), True),
    ],
)
def test_the_backend_keeps_channels_last_where_nothing_can_tell(end, is_copied):
    original = EndsIn(end).to(memory_format=torch.channels_last)
    model, x = through("backend", original), batch().float().to(memory_format=torch.channels_last)
    torch.testing.assert_close(
        step(model, (x,), {}), step(original, (x,), {}), rtol=1e-4, atol=1e-4
    )
    with torch.profiler.profile() as profile:
        model(x)
    assert (
        any(
            e.name == "aten::clone" and e.cpu_parent.name.startswith("Torch-Compiled")
            for e in profile.events()
        )
        == is_copied
    )


@each_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prelu_has_torchs_dtype_under_autocast(route, dtype):
    original = nn.Sequential(nn.GroupNorm(2, CHANNELS), nn.PReLU())
    model, x = through(route, original), batch().to(dtype)
    with torch.autocast("cpu"):
        assert patterns(route, model, x) == ["prelu"] * (dtype == torch.bfloat16)
        torch.testing.assert_close(model(x), original(x), rtol=0.02, atol=0.02)


@each_route
def test_a_prelu_along_another_axis_is_not_fused(route):
    original = nn.Sequential(tlb.nn.FusedGroupNorm(2, 4, data_format="NHWC"), nn.PReLU(4))
    randomized(original)
    assert_same(original, model := through(route, original), x := batch((2, 4, 3, 4)))
    assert patterns(route, model, x) == []


def test_revert_and_the_synchronising_converter():
    original = Network(NORMS["tracked"])
    model = tlb.convert_sync_batchnorm(convert(copy.deepcopy(original)))
    assert not any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
    assert [type(m) for m in tlb.revert(model).modules()] == [type(m) for m in original.modules()]


@each_route
def test_an_instance_norms_parameters_may_change_before_backward(route):
    original = randomized(nn.Sequential(NORMS["tracked"](), nn.ReLU()))
    x, gradients = batch().detach().requires_grad_(), []
    for model in through(route, original), original:
        y = model(x)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)
        gradients.append(torch.autograd.grad(y.square().sum(), x))
    torch.testing.assert_close(*gradients)


def test_functionalize_takes_a_tracked_instance_norm():
    original, x = nn.Sequential(NORMS["tracked"]()).double(), batch()
    y = torch.func.functionalize(through("convert", original))(x)
    torch.testing.assert_close(y, original(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["group", "instance"])
def test_eager_quantization(kind):
    from torch.ao import quantization

    def quantized(model):
        model(x)
        model.qconfig = quantization.get_default_qconfig()
        model = quantization.prepare(model)
        model(x)
        return quantization.convert(model)(x)

    layers = (conv(3), NORMS[kind](), nn.ReLU(), conv(3))
    original = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    original, x = original.float().eval(), batch().float()
    torch.testing.assert_close(quantized(through("convert", original)), quantized(original))
