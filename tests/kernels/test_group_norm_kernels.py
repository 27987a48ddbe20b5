import random

import pytest
import reference
import torch
from kernel_cases import FLOAT_DTYPES, LAYOUTS, assert_matches, ops, randn, random_shape, scramble
from kernel_checks import check_group_step

import torch_lrn_bn as tlb

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_strides_groups_and_tails(device, dtype):
    rng = random.Random(3)
    for _ in range(40):
        shape, dim = random_shape(rng)
        channels = shape[dim]

        def vector(*more, sizes=((channels,), (shape[0], channels))):
            size = rng.choice([*sizes, *more])
            kind = rng.choice([dtype, torch.float32])
            return size and scramble(randn(size, kind, device, std=2), rng)

        groups = rng.choice([g for g in range(1, channels + 1) if channels % g == 0])
        x = scramble(randn(shape, dtype, device, mean=rng.choice([0, 5]), std=2), rng)
        dy, side = (scramble(randn(shape, dtype, device), rng) for _ in range(2))
        activation = rng.choice([*reference.NAMES, "leaky_relu", "leaky_relu"])
        slopes = vector((1,), None) if activation == "leaky_relu" else None
        tail = (rng.choice([None, side]), activation, slopes)
        check_group_step(x, dy, dim, groups, vector(None), vector(None), *tail)


@each_layout
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 2, 300, 301), 1),
        ((2, 64, 48, 48), 32),
        ((3, 35, 37, 41), 5),
        ((37, 24, 7, 7), 24),
        ((5, 300, 4, 4), 3),
        ((2, 2100, 3, 3), 30),
        ((300, 130), 2),
    ],
)
def test_shapes_that_span_many_pieces_and_tiles(device, layout, shape, groups):
    x, dy, side = (LAYOUTS[layout](randn(shape, torch.float32, device, mean=1)) for _ in range(3))
    scale, offset, slopes = (randn(shape[1:2], torch.float32, device) for _ in range(3))
    tail = (side, "relu") if shape[0] % 2 else (None, "leaky_relu", slopes)
    check_group_step(x, dy, 1, groups, scale, offset, *tail)


@each_layout
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("epsilon", [1e-5, 1e-90])
def test_a_constant_group_gives_exactly_the_offset(device, layout, dtype, epsilon):
    x = randn((2, 6, 9, 11), dtype, device)
    x[1, 3:] = 1234.567
    scale, offset = (randn((6,), dtype, device, std=3) for _ in range(2))
    y = tlb.fused_group_norm(LAYOUTS[layout](x), 2, scale, offset, epsilon, "NCHW")
    assert torch.equal(y[1, 3:], offset[3:, None, None].expand(3, 9, 11))


@each_layout
@pytest.mark.parametrize(("mean", "std"), [(1e4, 1), (-1e6, 1), (1e15, 1e10), (1e-10, 1e-14)])
def test_a_large_mean_costs_no_accuracy(device, layout, mean, std):
    x = LAYOUTS[layout](randn((2, 6, 30, 31), torch.float32, device, mean, std)).requires_grad_()
    scale, dy = randn((6,), torch.float32, device).requires_grad_(), torch.randn_like(x)
    y = tlb.fused_group_norm(x, 3, scale, None, 0.0, "NCHW")
    exact = [t.detach().cpu().double().requires_grad_() for t in (x, scale)]
    expected = reference.group_norm(exact[0], 3, exact[1], None, 0.0, 1)
    assert_matches(y.detach(), expected.detach())
    wanted = torch.autograd.grad(expected, exact, dy.cpu().double())
    for actual, gradient in zip(torch.autograd.grad(y, (x, scale), dy), wanted, strict=True):
        assert_matches(actual, gradient)


@each_layout
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("shape", [(3, 12, 7, 9), (3, 12, 2, 1)])
def test_a_nan_spoils_only_its_own_group(device, layout, bad, shape):
    x, dy = (LAYOUTS[layout](randn(shape, torch.float32, device)) for _ in range(2))

    def results(x):
        y = tlb.fused_group_norm(x.requires_grad_(), 4, None, None, 1e-5, "NCHW", activation="silu")
        return y.detach(), *torch.autograd.grad(y, x, dy)

    expected, x = results(x.clone()), x.clone()
    x[1, 4, 1, 0] = bad
    for actual, clean in zip(results(x), expected, strict=True):
        clean[1, 3:6] = torch.nan
        torch.testing.assert_close(actual, clean, rtol=0, atol=0, equal_nan=True)


def test_scales_of_zero_within_a_group(device):
    x, dy = (randn((2, 4, 50), torch.float64, device) for _ in range(2))
    scale = torch.tensor([0.0, -2.0, 0.0, 0.0], dtype=torch.float64, device=device)
    check_group_step(x, dy, 1, 2, scale, scale + 0.25, activation="relu")


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
def test_empty_tensors(device, shape):
    x, scale = (torch.ones(s, device=device, requires_grad=True) for s in (shape, shape[1]))
    slope = torch.ones(1, device=device, requires_grad=True)
    options = {"activation": "leaky_relu", "negative_slope": slope}
    y = tlb.fused_group_norm(x, 2, scale, None, data_format="NCHW", **options)
    grads = torch.autograd.grad(y.sum(), (x, scale, slope))
    assert y.shape == shape
    torch.testing.assert_close(grads, [torch.zeros_like(t) for t in (x, scale, slope)])


@each_layout
def test_neither_layout_is_copied(layout):
    x = LAYOUTS[layout](torch.randn(2, 6, 4, 5))
    with torch.profiler.profile() as profile:
        _, *statistics = ops.fused_group_norm(x, 3, None, None, 1e-5, 1)
        ops.fused_group_norm_grad(x, x, 3, None, *statistics, 1e-5, 1)
    assert not [event for event in profile.events() if "copy" in event.name]


BAD_CALLS = {
    "num_groups must be positive and divide the 6 channels": lambda x, v: (x, 4, v, v),
    "num_groups must be positive": lambda x, v: (x, 0, v, v),
    "but got -2": lambda x, v: (x, -2, v, v),
    "scale must have shape": lambda x, v: (x, 2, v.expand(3, 6), v),
    "offset must have shape": lambda x, v: (x, 2, v, v[None, None]),
    "data_format": lambda x, v: (x.transpose(1, 2), 2, v, v),
    "offset must have dtype": lambda x, v: (x, 2, v, v.double()),
    "at least 2 dimensions": lambda x, v: (v, 2, None, None),
    "epsilon": lambda x, v: (x, 2, v, v, -1.0),
    "is the batch": lambda x, v: (x, 2, None, None, 1e-5, 0),
    "side_input": lambda x, v: (x, 2, v, v, 1e-5, -1, x[:1]),
    "needs the activation leaky_relu": lambda x, v: (x, 2, v, v, 1e-5, -1, None, 1, 0.0, v),
    "negative_slope must have shape": lambda x, v: (x, 2, v, v, 1e-5, -1, None, 3, 0.0, v[:2]),
}


BAD_NUMBERS = ("epsilon", "needs the activation leaky_relu")  # which only the kernels look at


@pytest.mark.parametrize(
    ("message", "where"),
    [(m, "cpu") for m in BAD_CALLS] + [(m, "meta") for m in BAD_CALLS if m not in BAD_NUMBERS],
)
def test_bad_input_is_named(message, where):
    x, vector = torch.ones(2, 4, 6, device=where), torch.ones(6, device=where)
    with pytest.raises(RuntimeError, match=message):
        ops.fused_group_norm(*BAD_CALLS[message](x, vector))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(8))
def test_a_call_that_widens_gives_the_bits_of_one_on_a_float32_copy(seed, dtype, device):
    rng = random.Random(seed)
    shape = rng.choice([(3, 6, 5, 7), (2, 8, 16, 16), (2, 16, 33), (1, 4, 40, 41), (5, 8)])
    layout = rng.choice([*LAYOUTS.values()])
    x = layout(randn(shape, dtype, device))
    x = x if seed % 2 else scramble(x, rng)
    dy, side = (layout(randn(shape, torch.float32, device)) for _ in range(2))
    scale, offset = randn((2, shape[1]), torch.float32, device)
    tail = (side if seed % 3 else None, rng.choice([0, 1, 4]))

    def step(x, widens):
        y, *moments = ops.fused_group_norm(x, 2, scale, offset, 1e-3, 1, *tail, widens=widens)
        settings = (dy, x, 2, scale, *moments, 1e-3, 1, offset, *tail)
        return y, *moments, *ops.fused_group_norm_grad(*settings, widens=widens)

    expected = list(step(x.float(), False))
    expected[3] = expected[3].to(dtype)
    for actual, wanted in zip(step(x, True), expected, strict=True):
        assert not wanted.numel() or (actual.dtype == wanted.dtype and torch.equal(actual, wanted))
