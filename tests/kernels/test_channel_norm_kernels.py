"""Layer norm, RMS norm and GRN against float64."""

import itertools
import random

import pytest
import reference
import torch
from channel_norm_checks import OPS, check, step
from kernel_cases import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches,
    ops,
    randn,
    random_shape,
    scramble,
    statistics_dtype,
)

each_kind = pytest.mark.parametrize("kind", OPS)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Those with a kink could be taken on its other side.
SMOOTH = [None, "silu", "gelu", "gelu_tanh"]


@each_kind
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_strides_and_activations(kind, dtype, device):
    rng = random.Random(5)
    for _ in range(15):
        shape, dim = random_shape(rng)
        wide = rng.choice([dtype, statistics_dtype(dtype)])
        x, dy = (scramble(randn(shape, each, device), rng) for each in (dtype, wide))
        scale, offset = (
            rng.choice(
                [None, scramble(randn(shape[dim], rng.choice([dtype, torch.float32]), device), rng)]
            )
            for _ in range(2)
        )
        check(kind, x, dy, scale, offset, rng.choice([1e-5, 0.8]), dim, rng.choice(SMOOTH))


@each_kind
@each_layout
@pytest.mark.parametrize(
    "shape", [(2, 1, 70), (2, 96, 150), (1, 1000, 5), (1, 4096, 3), (1, 4100, 2)]
)
def test_few_and_many_channels(kind, layout, shape, device):
    x, dy = (LAYOUTS[layout](randn(shape, torch.float32, device)) for _ in range(2))
    check(kind, x, dy, *randn((2, shape[1]), torch.float32, device), 1e-5, 1, "silu")


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hardswish"])
def test_activations_with_kinks(activation, device):
    x, dy = randn((2, 3, 12, 9), torch.float64, device)
    check("layer", x, dy, *randn((2, 12), torch.float64, device, std=3), 1e-5, 1, activation)


def _outlier(x, channel):
    x[:, channel] = 1e5
    return x


HARD = {
    "a large offset": lambda x: x + 1e6,
    "an offset at the last digit": lambda x: x + 1e7,
    "constant": lambda x: x[:, :1].expand_as(x) * 12345.678,
    "zero": lambda x: x * 0,
    "an outlier first": lambda x: _outlier(x, 0),
    "an outlier last": lambda x: _outlier(x, -1),
    "squares overflow": lambda x: x * 1e30,
    "some squares overflow": lambda x: x * torch.tensor([1, 1e25, 1e-25, 1, 1]).to(x),
    "squares underflow": lambda x: x * 1e-30,
}


@each_kind
@each_layout
@pytest.mark.parametrize("name", HARD)
def test_hard_values(kind, layout, name, device):
    for channels in 3, 700:
        x, dy = randn((2, 2, channels, 5), torch.float32, device)
        epsilon = 0.0 if name == "squares underflow" else 1e-6
        vectors = randn((2, channels), torch.float32, device)
        check(kind, LAYOUTS[layout](HARD[name](x)), dy, *vectors, epsilon, 1)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_ends_of_the_range(kind, layout, dtype, device):
    """With no epsilon, a power of two changes nothing."""
    x = LAYOUTS[layout](torch.randint(-15, 16, (2, 40, 3)).to(device, dtype))
    expected = reference.pixel_norm(kind, x, None, None, 0, 1)
    info = torch.finfo(dtype)
    for factor in 2 / info.tiny / 8, info.tiny / 16:
        assert_matches(getattr(ops, OPS[kind])(x * factor, None, None, 0.0, 1), expected)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_extreme_pixel_is_found_in_any_lane(kind, layout, dtype, device):
    x = torch.randint(-15, 16, (1, 7, 61)).to(device, dtype)
    expected = reference.pixel_norm(kind, x, None, None, 0, 1)
    info = torch.finfo(dtype)
    for pixel in range(61):
        scaled = x.clone()
        scaled[..., pixel] *= info.tiny / 16 if pixel % 2 else 2 / info.tiny / 8
        y = getattr(ops, OPS[kind])(LAYOUTS[layout](scaled), None, None, 0.0, 1)
        assert_matches(y, expected)


def _pairs(x):
    """Each channel adds up to exactly 0, with 0 as its median."""
    return x[..., :1] * torch.tensor([1, 0, 0, 0, -1] * 8).to(x)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pattern", [torch.clone, torch.abs, _pairs])
@pytest.mark.parametrize("powers", [(123,), (-130,), (-70,), (62,), (123, 0, -130, 70, -60)])
def test_grn_at_the_ends_of_the_range(layout, dtype, pattern, powers, device):
    """Each channel takes one of the powers of two. A tiny one still passes on a whole gradient."""
    factors = 2.0 ** torch.tensor(powers * 40, dtype=torch.float64)[:40, None]
    x = pattern(torch.randint(-15, 16, (2, 40, 40)).double()) * factors
    x[:, 7] = 0
    x, dy = LAYOUTS[layout](x.to(device, dtype)), randn(x.shape, dtype, device, std=0.01)
    scale = randn(40, torch.float32, device, std=0.01)
    y, dx, dscale, _ = step("response", x, dy, scale, None, 0.0, 1)

    x, scale = (t.cpu().double().requires_grad_() for t in (x, scale))
    expected = reference.response_norm(x, scale, None, 0, 1)
    grads = torch.autograd.grad(expected, (x, scale), dy.cpu().double())
    assert_matches(y, expected.detach(), x.detach().abs() + torch.finfo(dtype).tiny)
    assert_matches(dx, grads[0], 0.01)
    assert_matches(dscale, grads[1], x.detach().abs().amax((0, 2)) + torch.finfo(dtype).tiny)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grn_of_gradients_far_from_one(layout, dtype, device):
    x, dy = (LAYOUTS[layout](randn((2, 9, 40), torch.float32, device)) for _ in range(2))
    # These have sums of exactly 0, as the gradients of a dropped sample do.
    signs = torch.ones_like(dy)
    signs[..., ::2] = -1
    for of_x, of_dy in itertools.product([1e-31, 1e-13, 1, 1e18, 1e33], [1e-31, 1e-18, 1e21, 1e33]):
        large, scale = (x * of_x).to(dtype), torch.ones(9, device=device)
        for gradient in (dy * of_dy).to(dtype), (signs * of_dy).to(dtype):
            dx = step("response", large, gradient, scale, None, 0.0, 1)[1]
            wide = large.cpu().double().requires_grad_()
            y = reference.response_norm(wide, scale.cpu().double(), None, 0.0, 1)
            assert_matches(dx, torch.autograd.grad(y, wide, gradient.cpu().double())[0], 4 * of_dy)
        if 1e-36 < of_x * of_dy < 1e36:  # or the scale's gradient has no float32
            check("response", large, gradient, None, None, 0.0, 1)


def test_an_infinity_in_grn_spoils_only_its_channels_output(device):
    x = randn((1, 3, 40), torch.float32, device)
    x[0, 1, 5] = torch.inf
    assert torch.equal(ops.global_response_norm(x, None, None, 1e-6, 1)[:, ::2], x[:, ::2])


@each_layout
def test_a_constant_pixel_gives_exactly_the_offset(layout, device):
    x = LAYOUTS[layout](randn((2, 1, 9), torch.float32, device, std=1e20).expand(2, 777, 9))
    scale, offset = randn((2, 777), torch.float32, device)
    y = ops.fused_layer_norm(x, scale, offset, 1e-5, 1)
    assert torch.equal(y, offset[:, None].expand_as(y))


@each_kind
@each_layout
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_what_it_is_normalised_with(
    kind, layout, bad, device
):
    x, dy = (LAYOUTS[layout](t) for t in randn((2, 3, 10, 37), torch.float32, device))
    clean = step(kind, x, dy, None, None, 1e-5, 1)[:2]
    x[1, 4, 36] = bad
    for actual, expected in zip(step(kind, x, dy, None, None, 1e-5, 1), clean, strict=False):
        assert not actual[1, 4, 36].isfinite()
        for tensor in actual, expected:
            tensor[1, :, slice(None) if kind == "response" else 36] = 0
        assert torch.equal(actual, expected)


@each_kind
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0), (2, 0, 4)])
def test_empty_tensors(kind, shape, device):
    x = torch.empty(shape, device=device)
    y, dx, *grads = step(kind, x, x, None, None, 1e-5, 1)
    assert y.shape == dx.shape == shape
    assert all(torch.equal(grad, x.new_zeros(shape[1])) for grad in grads)


@each_kind
@each_layout
def test_the_bits_do_not_depend_on_the_threads(kind, layout):
    x, dy = (LAYOUTS[layout](t) for t in torch.randn(2, 5, 48, 33, 35))
    vectors, threads, results = torch.randn(2, 48), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(step(kind, x, dy, *vectors, 1e-5, 1, "gelu"))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))
    check(kind, x, dy, *vectors, 1e-5, 1, "gelu")


@pytest.mark.emulation
@each_layout
@pytest.mark.parametrize("channels", [24, 600, 4100])
def test_a_block_that_takes_several_tiles(layout, channels):
    from emulation import emulator

    x, dy = (LAYOUTS[layout](t) for t in torch.randn(2, 3, channels, 2 + 9000 // channels))
    with emulator.emulate(multiprocessors=1):
        check("layer", x, dy, *torch.randn(2, channels), 1e-5, 1, "silu")


@each_kind
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": torch.ones(4)}, r"scale must have shape \(3,\).*did you mean"),
        ({"offset": torch.ones(3).double()}, "offset must have dtype"),
        ({"epsilon": -1.0}, "epsilon must be finite"),
        ({"dim": 3}, "channel_dim must be in"),
        ({"x": torch.ones(2, 3, 4).long()}, "x must have dtype"),
        ({"dy": torch.ones(2, 3, 5)}, "y_backprop must have the shape"),
    ],
)
def test_bad_input_names_its_cause(kind, change, message):
    x = torch.ones(2, 3, 4)
    good = {"x": x, "dy": x, "scale": None, "offset": None, "epsilon": 1e-5, "dim": 1}
    with pytest.raises(RuntimeError, match=message):
        step(kind, **good | change)
