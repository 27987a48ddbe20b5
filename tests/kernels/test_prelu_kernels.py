"""PReLU after batch norm. Group norm's own tests take it in."""

import random

import pytest
import reference
import torch
import torch.nn.functional as F
from kernel_cases import FLOAT_DTYPES, assert_matches, ops, randn, random_shape, scramble
from kernel_checks import EPSILON, through_activation, widened

import torch_lrn_bn as tlb


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_strides_and_modes(device, dtype):
    rng = random.Random(4)
    for _ in range(25):
        shape, dim = rng.choice([random_shape(rng)] * 9 + [((9, 5, 61, 63), 1)])
        sizes = [shape[dim]] * 4 + [rng.choice([1, shape[dim]])]
        scale, offset, mean, variance, slopes = (
            scramble(randn((size,), rng.choice([dtype, torch.float32]), device), rng)
            for size in sizes
        )
        x, dy, side = (scramble(randn(shape, dtype, device), rng) for _ in range(3))
        side, training = rng.choice([None, side]), rng.random() < 0.7
        given = (None, None) if training else (mean, variance.abs() + 1)
        options = (EPSILON, dim, training)
        tail = (side, 3, 0.0, True, slopes)
        y, _, _, *reserves = ops.fused_batch_norm(x, scale, offset, *given, *options, 1.0, *tail)
        z = reference.batch_norm(x, scale, offset, *given, EPSILON, dim, side)
        size = max(slopes.abs().max().item(), 1)
        gain = scale.abs().max().item() / (reserves[1].min().item() + EPSILON) ** 0.5
        assert_matches(y, reference.prelu(z, slopes, dim), size * (z.abs().max() + 3 + gain))

        own_z = ops._fused_batch_norm_output(
            *widened(x, scale, offset, side), EPSILON, dim, 0, 0.0, *reserves
        )
        dz, leaks = through_activation(dy, own_z, None, slopes, dim)
        common = (dy, x, scale, *reserves, *options, offset, 3, 0.0, None, side, slopes)
        dx, dscale, doffset, dside, dslopes = ops._fused_batch_norm_grad(*common)
        expected = reference.batch_norm_grad(dz, x, scale, *reserves, *options)
        largest, count = dz.abs().max().item(), x.numel() // shape[dim]
        assert_matches(dx, expected[0], largest * gain)
        for actual, sums in zip((dscale, doffset), expected[1:], strict=True):
            assert_matches(actual, sums, largest * count**0.5 + sums.abs())
        sums = reference.parameter_grad(leaks, slopes, dim)
        assert_matches(
            dslopes, sums, leaks.abs().max() * (x.numel() / len(slopes)) ** 0.5 + sums.abs()
        )
        if side is not None:
            assert_matches(dside, dz)
        if training:  # in the two halves of synchronised training
            sums, *others = ops._fused_batch_norm_grad(*common, sums_only=True)
            assert all(map(torch.equal, others, (dscale, doffset, dside, dslopes)))
            totals = (sums[None], sums.new_tensor(count))
            halves = ops._batch_norm_grad_apply(
                *totals, dy, x, scale, *reserves, EPSILON, dim, offset, 3, 0.0, None, side, slopes
            )
            assert torch.equal(halves, dx)


def test_kinks_and_infinities_are_torchs(device):
    z = torch.tensor([[-3.0, -0.0, 0.0, 2.0, torch.inf, 1.0]], device=device, requires_grad=True)
    dy = torch.tensor([[1.0, 2.0, 3.0, torch.inf, 1.0, 1.0]], device=device)
    slopes, one = (
        torch.full((6,), -0.5, device=device, requires_grad=True),
        torch.ones(6, device=device),
    )
    options = {"is_training": False, "activation": "leaky_relu", "negative_slope": slopes}
    results = (
        tlb.fused_batch_norm(z, None, None, 0 * one, one, 0.0, **options).y,
        F.prelu(z, slopes),
    )
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, (z, slopes), dy)) for y in results])


@pytest.mark.parametrize("slope", [torch.tensor(0.25), torch.tensor([[0.25]], dtype=torch.float64)])
def test_a_tensor_of_one_value_is_taken_like_a_number(slope):
    x = torch.randn(5, 3)
    results = [
        tlb.fused_batch_norm(x, None, None, activation="leaky_relu", negative_slope=each).y
        for each in (slope, 0.25)
    ]
    assert torch.equal(*results)
