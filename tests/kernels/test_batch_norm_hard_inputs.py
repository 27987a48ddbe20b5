import math

import pytest
import reference
import torch
from kernel_cases import FLOAT_DTYPES, LAYOUTS, assert_matches, ops, randn

import torch_lrn_bn


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("epsilon", [1e-5, 1e-100])
def test_a_constant_channel_gives_exactly_the_offset(device, layout, dtype, epsilon):
    x = LAYOUTS[layout](torch.full((4, 3, 10, 10), 12345.678, dtype=dtype, device=device))
    offset = torch.tensor([0.5, -1.25, 0.0], device=device)
    y, mean, variance, *_ = ops.fused_batch_norm(x, None, offset, None, None, epsilon, 1)
    assert torch.equal(y, offset.to(dtype).view(3, 1, 1).expand_as(y))
    assert (mean == x.flatten()[0]).all()
    assert (variance == 0).all()


def test_a_large_mean_costs_no_accuracy(device):
    x = LAYOUTS["channels_last"](torch.randn(16, 4, 256, 256) + 1000)
    y = ops.fused_batch_norm(x.to(device), None, None, None, None, 1e-5, 1)[0]
    expected = reference.batch_norm(x, torch.ones(4), torch.zeros(4), epsilon=1e-5, dim=1)
    assert (y.cpu() - expected).abs().max() < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outliers_anywhere_cost_no_accuracy(device, layout):
    """Channel c has its outliers at places c and c + 1 of every plane, whichever are sampled."""
    x = torch.randn(3, 400, 400)
    x[:, torch.arange(400), torch.arange(400)] = 1e4
    x[:, torch.arange(400), torch.arange(400).mul(3).remainder(400)] = 1e4
    statistics = ops.fused_batch_norm(LAYOUTS[layout](x).to(device), None, None, channel_dim=1)[3:]
    mean, variance = reference.moments(x, 1)
    assert_matches(statistics[0], mean, variance.sqrt())
    assert_matches(statistics[1], variance, variance)


def test_one_value_a_channel(device):
    x, offset = randn((1, 5), torch.float32, device), randn((5,), torch.float32, device)
    y, mean, variance, *_ = ops.fused_batch_norm(x, None, offset)
    assert torch.equal(y[0], offset)
    assert torch.equal(mean, x[0])
    assert (variance == 0).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_stays_in_its_channel_and_shows_through_relu(device, layout, poison):
    clean = LAYOUTS[layout](randn((5, 6, 7, 7), torch.float32, device))
    x = clean.clone()
    x[2, 4, 0, 0] = poison
    y, expected = (
        ops.fused_batch_norm(t, None, None, channel_dim=1, activation=1)[0] for t in (x, clean)
    )
    assert y[:, 4].isnan().all()
    y[:, 4] = expected[:, 4]
    assert torch.equal(y, expected)


@pytest.mark.parametrize("activation", [1, 2])
def test_a_masked_infinite_gradient_gives_zero(device, activation):
    x = torch.tensor([[-1.0], [1.0]], device=device)
    dy = torch.tensor([[math.inf], [2.0]], device=device)
    mean, variance = torch.zeros(1, device=device), torch.ones(1, device=device)
    grads = ops.fused_batch_norm_grad(dy, x, None, mean, variance, 0.0, 1, False, None, activation)
    assert [grad.flatten().tolist() for grad in grads] == [[0, 2], [2], [2]]


@pytest.mark.parametrize("unread", [None, torch.empty(0), torch.full((3,), math.nan)])
def test_training_does_not_read_the_old_statistics(device, unread):
    x = randn((8, 3), torch.float32, device)
    unread = unread if unread is None else unread.to(device)
    results = ops.fused_batch_norm(x, None, None, unread, unread)
    assert all(map(torch.equal, results, ops.fused_batch_norm(x, None, None)))


@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 3, 5, 5)])
def test_an_empty_batch(device, shape):
    x, old = torch.empty(shape, device=device), torch.tensor([1.0, 2.0, 3.0], device=device)
    y, *statistics = ops.fused_batch_norm(x, old, old, channel_dim=1)
    assert y.shape == shape
    assert all(tensor.isnan().all() for tensor in statistics)
    for training in (True, False):
        kept = ops.fused_batch_norm(x, old, old, old, old, 1e-4, 1, training, 0.1)
        assert kept[1].tolist() == kept[2].tolist() == [1, 2, 3]
        dx, dscale, doffset = ops.fused_batch_norm_grad(x, x, old, *kept[3:], 1e-4, 1, training)
        assert dx.shape == shape
        assert dscale.tolist() == doffset.tolist() == [0, 0, 0]


def test_no_channels(device):
    x, none = torch.empty(4, 0, device=device), torch.empty(0, device=device)
    assert [t.shape for t in ops.fused_batch_norm(x, none, none)] == [(4, 0), *[(0,)] * 4]
    assert [t.shape for t in ops.fused_batch_norm_grad(x, x, none, none, none)] == [
        (4, 0),
        (0,),
        (0,),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_results_are_rounded_once_to_nearest_even(device, dtype):
    """Every value of the dtype, scaled onto and between ties, against torch's cast."""
    x = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype).view(-1, 1).repeat(1, 3)
    half_unit = torch.finfo(dtype).eps / 2
    scale = torch.tensor([1.0, 1 + half_unit, 1.5])
    statistics = torch.zeros(3, device=device), torch.ones(3, device=device)
    y = ops.fused_batch_norm(x.to(device), scale.to(device), None, *statistics, 0.0, 1, False)[0]
    torch.testing.assert_close(
        y.cpu(), (x.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_running_statistics_skip_channels_that_are_not_finite(device, dtype):
    mean, variance = (torch.ones(3, dtype=dtype, device=device) for _ in range(2))
    batches = torch.tensor(3, device=device)
    batch_mean = torch.tensor([5.0, math.nan, 5.0], device=device)
    batch_variance = torch.tensor([9.0, 9.0, math.inf], device=device)
    ops._update_running_stats(mean, variance, batches, batch_mean, batch_variance, None)
    assert (mean.tolist(), variance.tolist(), batches.item()) == ([2, 1, 1], [3, 1, 1], 4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "epsilon"), [(1e20, 1e-5), (1e30, 1e-5), (1e-25, 0.0)])
def test_squares_beyond_float32_are_right_or_show(device, layout, size, epsilon):
    x = LAYOUTS[layout](torch.randn(8, 3, 40) * size).to(device).requires_grad_()
    dy = torch.randn(8, 3, 40, device=device)
    y = ops.fused_batch_norm(x, None, None, None, None, epsilon, 1)[0]
    if device == "cuda" or torch_lrn_bn.get_instruction_set() == "emulation":
        assert not y.isfinite().all(0).all(1).any()  # in every channel
        return
    wide = x.detach().double().requires_grad_()
    expected = reference.batch_norm(wide, torch.ones(3), torch.zeros(3), None, None, epsilon, 1)
    assert_matches(y.detach(), expected.detach())
    assert_matches(
        *torch.autograd.grad(y, x, dy), *torch.autograd.grad(expected, wide, dy.double())
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("route", ["layer", "function"])
def test_a_mean_of_a_million_costs_no_accuracy(device, layout, activation, route):
    x = LAYOUTS[layout](torch.randn(16, 3, 20, 20) + 1e6).to(device).requires_grad_()
    dy = torch.randn(x.shape) + 1
    layer = torch_lrn_bn.nn.FusedBatchNorm(3, activation=activation, device=device)
    leaves = (x, layer.weight, layer.bias)
    if route == "layer":
        y = layer(x)
    else:
        options = {"epsilon": 1e-5, "data_format": "NCHW", "activation": activation}
        y = torch_lrn_bn.fused_batch_norm(*leaves, **options).y
    wide = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    expected = reference.batch_norm(*wide, None, None, 1e-5, 1, None, activation)
    assert_matches(y.detach(), expected.detach())
    grads = torch.autograd.grad(y, leaves, dy.to(device))
    for actual, wanted in zip(grads, torch.autograd.grad(expected, wide, dy.double()), strict=True):
        assert (actual.cpu() - wanted).abs().max() < 1e-4 * wanted.abs().max()
