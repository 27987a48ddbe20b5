import math
import random

import pytest
import reference
import torch
from emulation import emulator
from kernel_cases import FLOAT_DTYPES, LAYOUTS, assert_matches, ops, randn, random_shape, scramble
from kernel_checks import check_lrn


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_strides_and_settings(device, dtype):
    rng = random.Random(1)
    for _ in range(40):
        shape, dim = random_shape(rng)
        x, dy = (scramble(randn(shape, dtype, device), rng) for _ in range(2))
        before = rng.choice([0, 1, 2, 2, 5, 6, 11, 40, 1000])
        after = rng.choice([None, None, 0, 1, 3, 30])
        bias, alpha = rng.choice([1.0, 2.0]), rng.choice([1e-4, 0.1, 1.0])
        beta = rng.choice([0.5, 0.75, 1.0, 0.6, 2.0, 0.0, -0.4])
        check_lrn(x, dy, before, bias, alpha, beta, dim, after)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "radius"),
    [((2, 9, 29, 31), 2), ((3, 96, 6, 6), 64), ((1, 700, 5, 7), 400), ((2, 2100, 1, 3), 3)],
)
def test_long_planes_deep_rows_and_wide_windows(device, layout, shape, radius):
    x, dy = (LAYOUTS[layout](randn(shape, torch.float32, device)) for _ in range(2))
    check_lrn(x, dy, radius, 2.0, 0.05, 0.75, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("beta", [0.5, 0.75, 1.0, 0.3, 1.5, 1.7, -0.9, -1.5])
def test_power_is_accurate_over_the_whole_range(device, dtype, beta):
    decades = 9 if dtype == torch.float32 else 80
    x = torch.logspace(-decades, decades, 3001, dtype=dtype, device=device).view(1, -1)
    expected = reference.lrn(x, 0, 0.0, 1.0, beta)
    assert_matches(ops.lrn(x, 0, 0.0, 1.0, beta), expected, expected.abs() / 4)


@pytest.mark.parametrize("beta", [0.5, 0.75, 1.0, 0.0, 2.0, 3.0, -1.0, 0.3, 70.0, math.inf])
@pytest.mark.parametrize("bias", [0.0, -4.0, 1e-40, 1.0, math.inf, math.nan])
def test_beta_has_the_meaning_of_pow(device, bias, beta):
    x = torch.tensor([[0.0, 1.0, 2.0, -2.0, 0.5, 0.0, 1.5]], device=device)
    expected = reference.lrn(x, 0, bias, 1.0, beta).float().double()
    assert_matches(ops.lrn(x, 0, bias, 1.0, beta), expected, expected.abs())


def test_known_values(device):
    x = torch.tensor([[1.0, 2.0, 3.0, 4.0]], device=device)
    for before, after, expected in [
        (1, 1, [1 / 6, 2 / 15, 1 / 10, 2 / 13]),
        (1, 0, [1 / 2, 1 / 3, 3 / 14, 2 / 13]),
        (0, 1, [1 / 6, 1 / 7, 3 / 26, 4 / 17]),
    ]:
        y = ops.lrn(x, before, 1.0, 1.0, 1.0, -1, after)
        assert_matches(y, torch.tensor([expected], dtype=torch.float64))


def test_float16_squares_do_not_overflow(device):
    x = torch.full((1, 8, 4), 300.0, dtype=torch.float16, device=device)
    y = ops.lrn(x, 2, 1.0, 1e-4 / 5, 0.75, 1)
    assert_matches(y[0, 2:6], torch.full((4, 4), 300 * 10**-0.75, dtype=torch.float64))


@pytest.mark.emulation
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("radius", [1, 7])
def test_cuda_gives_zeros_in_a_window_whose_squares_overflow(layout, radius):
    x = torch.ones(1, 32, 40)
    x[:, 0] = 1e20
    with emulator.emulate():
        y = ops.lrn(x := LAYOUTS[layout](x), radius, channel_dim=1)
        dx = ops.lrn_grad(torch.ones_like(x), x, None, radius, channel_dim=1)
    assert not y[:, : radius + 1].any() and y[:, radius + 1 :].all() and dx.isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_spike_does_not_erase_later_sums(device, layout):
    x = torch.ones(1, 512, 40, device=device)
    x[:, 0] = 1e4
    y = ops.lrn(LAYOUTS[layout](x), 1, channel_dim=1)
    assert_matches(y[:, 2:511], torch.full((1, 509, 40), 0.5, dtype=torch.float64))


@pytest.mark.parametrize("radius", [29, 30, 2**63 - 1])
def test_radius_past_the_depth_means_all_channels(device, radius):
    x = randn((3, 30), torch.float32, device)
    everything = x.cpu().double().square().sum(1, keepdim=True)
    assert_matches(ops.lrn(x, radius), x.cpu() / (1 + everything).sqrt())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("radius", [2, 20])
def test_a_bad_value_touches_only_its_windows(device, layout, poison, radius):
    clean, dy = (LAYOUTS[layout](randn((2, 100, 37), torch.float32, device)) for _ in range(2))
    x = clean.clone()
    x[0, 98, 5] = poison
    for reach, op in [
        (radius, lambda t: ops.lrn(t, radius, channel_dim=1)),
        (2 * radius, lambda t: ops.lrn_grad(dy, t, None, radius, channel_dim=1)),
    ]:
        changed = op(x) != op(clean)
        assert changed[0, 98 - radius :, 5].all()
        changed[0, 98 - reach :, 5] = False
        assert not changed.any()


def test_output_image_is_used_as_given(device):
    x, dy, y = (randn((3, 5, 12), torch.float64, device) for _ in range(3))
    assert_matches(ops.lrn_grad(dy, x, y, 2), reference.lrn_grad(dy, x, y, 2))


def test_expanded_gradient(device):
    x = randn((3, 5, 12), torch.float32, device)
    dy = torch.ones((), device=device).expand_as(x)
    assert_matches(ops.lrn_grad(dy, x, None, 2), reference.lrn_grad(dy, x, None, 2))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (2, 0, 3)])
def test_empty(device, shape):
    x = torch.empty(shape, device=device)
    assert ops.lrn(x).shape == ops.lrn_grad(x, x, x).shape == shape


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 70)])
@pytest.mark.parametrize("size", [1e-20, 1e-30, 1e25])
def test_squares_beyond_float32(device, shape, size):
    x = torch.tensor([size, 2 * size]).view(1, 2, *[1] * (len(shape) - 2)).expand(shape).to(device)
    y = ops.lrn(x, 1, 0.0, 1.0, 1.0, 1)
    assert y.flatten()[[0, -1]].tolist() == pytest.approx([0.2 / size, 0.4 / size], rel=1e-6, abs=0)
    dy = torch.full_like(x, size)
    assert_matches(
        ops.lrn_grad(dy, x, None, 1, 0.0, 1.0, 1.0, 1),
        reference.lrn_grad(dy, x, None, 1, 0.0, 1.0, 1.0, 1),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("beta", [0.75, 0.6, -1.0])
def test_zeros_nans_and_infinities_among_ordinary_values(device, layout, beta):
    x, dy = (LAYOUTS[layout](randn((3, 40, 50), torch.float32, device)) for _ in range(2))
    x.relu_()
    x[0, 7, ::9], x[1, 30, ::7] = math.nan, math.inf
    expected = reference.lrn(x, 2, 0.0, 1.0, beta, 1)
    assert_matches(ops.lrn(x, 2, 0.0, 1.0, beta, 1), expected, expected.abs())
    dx = ops.lrn_grad(dy, x, None, 2, 0.0, 1.0, beta, 1).cpu()
    assert torch.equal(
        dx.isfinite(), reference.lrn_grad(dy, x, None, 2, 0.0, 1.0, beta, 1).isfinite()
    )
