"""The backend's choice of channels last. test_generated_programs.py tries to see it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peaks import peak_bytes
from torch import nn
from torch.testing import assert_close

import torch_lrn_bn as tlb


def compiled(model, dynamic=None, **options):
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    return torch.compile(model, backend="torch_lrn_bn", dynamic=dynamic, options=options)


def regions():
    return tlb.backend_report().regions


class Stage(nn.Sequential):
    def __init__(self, inputs, outputs, axes=2, norm="BatchNorm"):
        convolution = getattr(nn, f"Conv{axes}d")(inputs, outputs, 3, padding=1, bias=False)
        super().__init__(convolution, getattr(nn, f"{norm}{axes}d")(outputs), nn.SiLU())


def network(channels=3, axes=2, norm="BatchNorm"):
    stages = [Stage(width, 16, axes, norm) for width in (channels, 16, 16, 16)]
    pool = getattr(nn, f"AdaptiveAvgPool{axes}d")(1)
    return nn.Sequential(*stages, pool, nn.Flatten(), nn.Linear(16, 5))


def step(model, call, x):
    y = call(x := x.clone().requires_grad_())
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_same(model, x, **options):
    expected = step(twin := copy.deepcopy(model), twin, x)
    actual = step(model, compiled(model, **options), x)
    assert_close(actual, expected, check_stride=True, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("norm", ["BatchNorm", "InstanceNorm"])
@pytest.mark.parametrize("shape", [(4, 3, 24, 24), (1, 1, 40, 40), (1, 1, 12, 12, 12)])
def test_it_chooses_channels_last_and_gives_eager_modes_strides(shape, norm, saves):
    assert_same(network(shape[1], len(shape) - 2, norm), torch.randn(shape), save_memory=saves)
    assert "channels last: 4 convolutions from 0.0 to 3.0; ended by flatten" in str(
        tlb.backend_report()
    )


@pytest.mark.parametrize("shape", [(4, 3, 24, 24), (4, 1, 24, 24), (1, 1, 12, 12, 12)])
@pytest.mark.parametrize("setting", [None, True, False])
def test_the_convolutions_get_that_layout(setting, shape):
    class Layouts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution_backward.default:
                seen.append(args[1].stride(1) == 1)
            return op(*args, **kwargs or {})

    model, seen = network(shape[1], len(shape) - 2), []
    loss = compiled(model, channels_last=setting)(torch.randn(shape)).sum()
    with Layouts():
        loss.backward()
    assert seen == [setting is not False] * 4


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (network().double(), torch.randn(4, 3, 24, 24).double(), "float64"),
        (nn.Sequential(*(Stage(64, 64) for _ in range(8))), torch.randn(1, 64, 10, 10), "weights"),
        (Stage(16, 16), torch.randn(4, 16, 24, 24), "edges"),
    ],
)
def test_where_it_would_not_pay(model, x, reason):
    compiled(model)(x)
    (region,) = regions()
    assert reason in region.reason and not region.changed
    compiled(model, channels_last=True)(x)
    assert [region.changed for region in regions()] == [True]


def test_a_convolution_whose_weight_dwarfs_its_images_is_left_out():
    model = nn.Sequential(
        *network()[:4], nn.AdaptiveAvgPool2d(3), nn.Conv2d(16, 512, 1), Stage(512, 512)
    )
    assert_same(model, torch.randn(2, 3, 48, 48))
    assert [(region.convolutions, region.ended_by) for region in regions()] == [(5, ("conv2d",))]


def test_a_view_ends_one_region_and_the_next_convolution_starts_another():
    class Model(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[1](y.view(len(y), -1).softmax(1).view_as(y) + y)

    assert_same(Model(Stage(3, 8), Stage(8, 8)), torch.randn(2, 3, 6, 6), channels_last=True)
    assert [region.ended_by[0] for region in regions()] == ["view", "the graph's end"]


def test_a_model_that_is_channels_last_already_has_no_region():
    model = network().to(memory_format=torch.channels_last)
    assert_same(model, torch.randn(4, 3, 24, 24).contiguous(memory_format=torch.channels_last))
    assert regions() == ()


def test_torchs_instance_norm_gets_no_channels_last_gradient_at_batch_1():
    class Model(nn.Sequential):
        def forward(self, x):
            y = torch.instance_norm(x, None, None, None, None, True, 0.1, 1e-5, False)
            return self[0](y)

    assert_same(Model(Stage(4, 4)).double(), torch.randn(1, 4, 6, 6).double(), channels_last=True)
    assert regions()


def test_dynamic_shapes_compile_once():
    model = network()
    fast = compiled(model, dynamic=True)
    for shape in (4, 3, 24, 26), (5, 3, 30, 21), (6, 3, 33, 40):
        x = torch.randn(shape)
        assert_close(
            step(model, fast, x), step(model, model, x), check_stride=True, rtol=1e-3, atol=1e-4
        )
    assert [region.changed for region in regions()] == [True]


def test_a_gradient_penalty():
    model, x = network().double(), torch.randn(2, 3, 6, 6).double().requires_grad_()
    results = []
    for call in model, compiled(model, channels_last=True):
        (gradient,) = torch.autograd.grad(call(x).sin().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
    assert_close(*results, check_stride=True)


def test_no_weight_is_kept_twice():
    model = nn.Sequential(*(Stage(128, 128) for _ in range(6)))
    x, peaks = torch.randn(1, 128, 4, 4), []
    for setting in False, True:
        (fast := compiled(model, channels_last=setting))(x)
        peaks.append(peak_bytes(lambda fast=fast: fast(x)))
    assert peaks[1] < peaks[0] + 2 * model[0][0].weight.nbytes


def test_an_output_that_the_graph_goes_on_to_use_gets_its_whole_gradient():
    def function(x, weight):
        return (features := F.conv2d(x, weight).relu()), F.conv2d(features, weight).sum()

    inputs = torch.randn(2, 4, 7, 7), torch.randn(4, 4, 3, 3, requires_grad=True)
    calls = (function, compiled(function, channels_last=True))
    assert_close(*(torch.autograd.grad(*call(*inputs)[::-1]) for call in calls), check_stride=True)


@pytest.mark.parametrize(
    ("backend", "value", "message"),
    [
        ("torch_lrn_bn", "yes", "must be a bool"),
        ("torch_lrn_bn_inductor", True, "Inductor chooses"),
    ],
)
def test_a_bad_option(backend, value, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(network(), backend=backend, options={"channels_last": value})(
            torch.randn(2, 3, 4, 4)
        )


def without_gradients(change):
    def function(y):
        with torch.no_grad():
            y = change(y)
        return y

    return function


AFTER_A_CONVOLUTION = {
    "+= under no_grad": without_gradients(lambda y: y.add_(0.1)),
    "contiguous under no_grad": without_gradients(lambda y: y.contiguous()),
    "a cast under no_grad": without_gradients(lambda y: y.float()),
    "a factor that keeps the size": lambda y: F.interpolate(y, scale_factor=1.01),
    "a factor that doubles it": lambda y: F.interpolate(y, None, (2.01, 1)),
    "pooling over channels": lambda y: F.max_pool3d(y, (2, 1, 1)),
    "pooling bytes": lambda y: F.max_pool2d(y.sigmoid().mul(3).to(torch.uint8), 3, 1, 1) * y,
    "its own weight": lambda y: F.conv2d(y, y, padding=1) / 1e4,
}


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_calls_that_differ_in_channels_last(name):
    class Model(nn.Conv2d):
        def forward(self, x):
            return AFTER_A_CONVOLUTION[name](super().forward(x))

    assert_same(Model(2, 4, 1), torch.randn(2, 2, 72, 72), channels_last=True)
    assert regions()


def test_only_the_weights_are_channels_last():
    model = network(norm="InstanceNorm").to(memory_format=torch.channels_last)
    assert_same(model, torch.randn(4, 3, 24, 24))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(0.1, True), nn.ELU(0.5, True), nn.Sigmoid(), nn.Tanh()],
    ids=str,
)
def test_backward_sees_a_write_to_an_output_that_an_activation_keeps(norm, activation):
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), norm(4), activation).double()
    x, gradients = torch.randn(2, 4, 8, 8, dtype=torch.float64, requires_grad=True), []
    options = {"channels_last": True}
    for call in model, torch.compile(model, backend="torch_lrn_bn", options=options):
        (y := call(x)).data.sub_(0.3).neg_()
        gradients += torch.autograd.grad(y.sin().sum(), x)
    torch.testing.assert_close(*gradients)
    assert tlb.backend_report().regions
