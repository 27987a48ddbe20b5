"""Each fused activation against its float64 formula, and against torch's at the kinks."""

import pytest
import reference
import torch
import torch.nn.functional as F
from kernel_cases import FLOAT_DTYPES, LAYOUTS, assert_matches, randn, statistics_dtype

import torch_lrn_bn as tlb

each_activation = pytest.mark.parametrize("activation", reference.NAMES[1:])
TORCHS = {
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "leaky_relu": F.leaky_relu,
}


def activated(z, activation, slope=0.01):
    """Through a batch norm that changes nothing."""
    z, one = z.clone().requires_grad_(), torch.ones(1, device=z.device)
    options = {"is_training": False, "activation": activation}
    options |= reference.slope_option(activation, slope)
    y = tlb.fused_batch_norm(z[:, None], None, None, 0 * one, one, 0.0, **options).y[:, 0]
    return y.detach(), *torch.autograd.grad(y, z, torch.ones_like(y))


@each_activation
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_values_and_slopes_out_to_ten_thousand(device, dtype, activation):
    sizes = torch.cat([torch.logspace(-6, 4, 1500), torch.linspace(0.01, 12, 1500)])
    z = torch.cat([sizes, -sizes]).to(dtype)
    y, slope = activated(z.to(device), activation, -0.2)
    expected = reference.activate(z.double(), activation, -0.2)
    assert_matches(y, expected, z.double().abs().clamp(max=1) + expected.abs())
    assert_matches(slope, reference.activation_slope(z.double(), activation, -0.2), 1.0)


@each_activation
@pytest.mark.parametrize("slope", [0.0, -2.0, 0.3])
def test_kinks_are_torchs(device, activation, slope):
    z = torch.tensor([-3.0, -0.0, 0.0, 3.0, 6.0], requires_grad=True)
    expected = TORCHS.get(activation, lambda z, _: getattr(F, activation)(z))(z, slope)
    actual = [tensor.cpu() for tensor in activated(z.detach().to(device), activation, slope)]
    torch.testing.assert_close(actual, [expected, *torch.autograd.grad(expected.sum(), z)])


@each_activation
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_no_finite_input_gives_nan_and_nan_does(device, dtype, activation):
    largest = torch.finfo(dtype).max
    z = torch.tensor([largest, largest**0.5, -(largest**0.5), -largest, torch.nan], dtype=dtype)
    y, slope = (tensor.cpu() for tensor in activated(z.to(device), activation, 0.0))
    assert y[-1].isnan()
    assert torch.equal(
        y[:-1], reference.activate(z[:-1], "relu6" if activation == "relu6" else "relu")
    )
    assert slope[:-1].tolist() == [activation != "relu6"] * 2 + [0, 0]


@pytest.mark.parametrize("activation", reference.NAMES[3:])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_in_every_mode(device, layout, dtype, activation):
    wide = statistics_dtype(dtype)
    for mode, has_side in ("train", False), ("train", True), ("eval", True), ("freeze", False):
        slope = reference.slope_option(activation, 0.2)
        layer = tlb.nn.FusedBatchNorm(5, activation=activation, dtype=wide, **slope)
        for vector in layer.weight, layer.bias, layer.running_mean:
            torch.nn.init.normal_(vector)
        getattr(layer.to(device), mode)()
        x, side, dy = (LAYOUTS[layout](randn((6, 5, 37), dtype, device)) for _ in range(3))
        inputs = [tensor.requires_grad_() for tensor in (x, side)[: 1 + has_side]]
        leaves = inputs + [p for p in layer.parameters() if p.requires_grad]
        given = (None, None) if mode == "train" else (layer.running_mean, layer.running_var)
        exact = {
            id(t): t.detach().cpu().double().requires_grad_()
            for t in (x, side, *layer.parameters())
        }
        x64, side64, scale, offset = exact.values()
        expected = reference.batch_norm(
            x64, scale, offset, *given, 1e-5, 1, side64 if has_side else None, activation, 0.2
        )
        y = layer(*inputs)
        assert_matches(y.detach(), expected.detach())
        wanted = torch.autograd.grad(expected, [exact[id(t)] for t in leaves], dy.cpu().double())
        for actual, gradient in zip(torch.autograd.grad(y, leaves, dy), wanted, strict=True):
            assert_matches(actual, gradient)


@pytest.mark.parametrize("activation", reference.NAMES[3:])
def test_the_value_before_the_activation_is_not_kept(activation):
    x, side = (torch.randn(4, 3, 5, requires_grad=True) for _ in range(2))
    for inputs in [x], [x, side]:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            tlb.nn.FusedBatchNorm(3, activation=activation)(*inputs)
        assert {t.data_ptr() for t in saved if t.dim() > 1} == {t.data_ptr() for t in inputs}


@pytest.mark.parametrize("activation", reference.NAMES[3:])
@pytest.mark.parametrize("has_side", [False, True])
def test_two_orders_of_derivative_far_out(device, activation, has_side):
    def function(x, side):
        offset = torch.tensor([-1e4, -30, 30, 1e4], dtype=torch.float64, device=device)
        side = side if has_side else None
        return tlb.fused_batch_norm(x, None, offset, side_input=side, activation=activation).y

    inputs = [randn((3, 4), torch.float64, device).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
