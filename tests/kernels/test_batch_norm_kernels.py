import random

import pytest
import reference
import torch
from kernel_cases import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches,
    ops,
    randn,
    random_shape,
    scramble,
)
from kernel_checks import check_step


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_strides_and_modes(device, dtype):
    rng = random.Random(2)
    for _ in range(50):
        shape, dim = random_shape(rng)

        def vector(channels=shape[dim]):
            values = randn((channels,), rng.choice([dtype, torch.float32]), device, std=3)
            return scramble(values, rng)

        x = scramble(randn(shape, dtype, device, mean=rng.choice([0, 5]), std=2), rng)
        dy, side = (scramble(randn(shape, dtype, device), rng) for _ in range(2))
        given = (None, None) if rng.random() < 0.6 else (vector(), vector().abs() + 1)
        activation = rng.choice([None, "relu", "relu6"])
        check_step(x, dy, dim, vector(), vector(), given, rng.choice([None, side]), activation)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        (2, 65, 96, 96),
        (65536, 1, 1, 1),
        (1, 2, 300, 301),
        (7, 3, 101, 67),
        (70, 150, 4, 4),
        (41, 24, 7, 7),
        (31, 150, 4, 4),
        (20, 40, 7, 7),
        (130, 1100, 1, 1),
        (67, 200, 3, 3),
    ],
)
def test_shapes_that_span_many_tiles(device, layout, shape):
    x, dy, side = (LAYOUTS[layout](randn(shape, torch.float32, device, mean=1)) for _ in range(3))
    scale, offset = (randn(shape[1:2], torch.float32, device) for _ in range(2))
    check_step(x, dy, 1, scale, offset, side=side if shape[0] % 2 else None, activation="relu")


def test_scales_of_either_sign_and_zero_with_relu(device):
    x, dy = (randn((50, 3), torch.float64, device) for _ in range(2))
    scale = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, device=device)
    for offset in (-0.25, 0.0, 0.25):
        check_step(x, dy, 1, scale, torch.full_like(scale, offset), activation="relu")


def test_missing_scale_and_offset_are_one_and_zero(device):
    x, dy = (randn((6, 5, 20), torch.float32, device) for _ in range(2))
    one, zero = torch.ones(5, device=device), torch.zeros(5, device=device)
    results = ops.fused_batch_norm(x, None, None, channel_dim=1)
    assert all(map(torch.equal, results, ops.fused_batch_norm(x, one, zero, channel_dim=1)))
    grads = (ops.fused_batch_norm_grad(dy, x, s, *results[3:], 1e-4, 1) for s in (None, one))
    assert all(map(torch.equal, *grads))


def test_exponential_average(device):
    x = randn((9, 4), torch.float64, device)
    old_mean, old_variance = (randn((4,), torch.float64, device).abs() for _ in range(2))
    results = ops.fused_batch_norm(x, None, None, old_mean, old_variance, 1e-4, -1, True, 0.3)
    mean, variance = reference.moments(x)
    assert_matches(results[1], 0.7 * old_mean.cpu() + 0.3 * mean)
    assert_matches(results[2], 0.7 * old_variance.cpu() + 0.3 * variance * 9 / 8)
    assert_matches(results[4], variance)


def test_reserves_are_trusted_as_given(device):
    x, dy = (randn((9, 4), torch.float64, device) for _ in range(2))
    vectors = [randn((4,), torch.float64, device).abs() for _ in range(3)]
    for actual, expected in zip(
        ops.fused_batch_norm_grad(dy, x, *vectors),
        reference.batch_norm_grad(dy, x, *vectors),
        strict=True,
    ):
        assert_matches(actual, expected)
