"""The four phase ops in one process, with a stack of rows in place of each collective."""

import random

import pytest
import reference
import torch

import torch_lrn_bn  # noqa: F401  (defines the ops)

ops = torch.ops.torch_lrn_bn
EPSILON = 1e-3
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def run_phases(x, dy, side, scale, offset, sizes, dim, activation):
    """Each rank's forward results, then the whole batch's gradients."""
    xs, dys = x.split(sizes), dy.split(sizes)
    sides = [None] * len(sizes) if side is None else side.split(sizes)
    code = reference.ACTIVATION_CODES[activation]
    moments = torch.stack([ops._batch_norm_moments(part, dim) for part in xs])
    forwards = []
    for part, side_part in zip(xs, sides, strict=True):
        merged = ops._batch_norm_merge(part, dim, moments)
        options = (EPSILON, dim, code, 0.0, *merged[2:4])
        y = ops._fused_batch_norm_output(part, scale, offset, side_part, *options)
        forwards.append((y, *merged))
    *_, mean, variance, count = forwards[0]
    saved = (scale, mean, variance, EPSILON, dim)
    masks_by_y = code and side is not None
    sums, dscales, doffsets, masked, _ = zip(
        *(
            ops._fused_batch_norm_grad(
                g,
                part,
                *saved,
                True,
                offset,
                code,
                0.0,
                y=forward[0] if masks_by_y else None,
                sums_only=True,
            )
            for g, part, forward in zip(dys, xs, forwards, strict=True)
        ),
        strict=True,
    )
    if masks_by_y:
        dys, code = masked, 0
    dxs = [
        ops._batch_norm_grad_apply(torch.stack(sums), count, g, part, *saved, offset, code, 0.0)
        for g, part in zip(dys, xs, strict=True)
    ]
    return forwards, (torch.cat(dxs), sum(dscales), sum(doffsets), torch.cat(dys))


def assert_near(actual, expected, tolerance):
    atol = tolerance * max(1, expected.abs().max().item())
    torch.testing.assert_close(actual.cpu().double(), expected.detach(), rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(24))
def test_phases_equal_the_formula_on_the_whole_batch(device, seed):
    choose = random.Random(seed).choice
    dtype = list(TOLERANCES)[seed % 4]
    activation, with_side = [None, "relu", "relu6"][seed % 3], seed >= 12
    sizes = choose([[4, 4], [5, 0, 2], [0, 6], [1, 1, 1], [1, 7, 0], [9]])
    channels, plane, dim = choose([1, 3, 16, 37]), choose([(), (5,), (9, 8)]), choose([1, -1])
    shape = (sum(sizes), channels, *plane) if dim == 1 else (sum(sizes), *plane, channels)
    x, dy, side = torch.randn(3, *shape).to(dtype)
    scale, offset = 3 * torch.randn(2, channels, dtype=torch.promote_types(dtype, torch.float32))
    inputs = [x, dy, side if with_side else None, scale, offset]
    on_device = [None if tensor is None else tensor.to(device) for tensor in inputs]
    forwards, grads = run_phases(*on_device, sizes, dim, activation)

    leaves = [tensor.double().requires_grad_() for tensor in (x, scale, offset, side)]
    z = reference.batch_norm(
        *leaves[:3], epsilon=EPSILON, dim=dim, side=leaves[3] if with_side else None
    )
    y = torch.cat([forward[0] for forward in forwards])
    assert_near(y, reference.activate(z, activation), TOLERANCES[dtype])
    # With a side input the mask is that of the rounded output, as after a separate ReLU6.
    masked_by = z + (y.cpu().double() - z).detach() if with_side else z
    loss = (reference.activate(masked_by, activation) * dy.double()).sum()
    expected = torch.autograd.grad(loss, leaves if with_side else leaves[:3])
    for grad, expected_grad in zip(grads, expected, strict=False):
        assert_near(grad, expected_grad, TOLERANCES[grad.dtype])

    count = x.numel() // channels
    mean, variance = reference.moments(x, dim)
    statistics = (
        mean,
        variance * count / (count - 1),
        mean,
        variance,
        torch.tensor(count).double(),
    )
    for actual, expected_statistic in zip(forwards[0][1:], statistics, strict=True):
        assert_near(actual, expected_statistic, TOLERANCES[scale.dtype])
    for forward in forwards:
        assert all(map(torch.equal, forward[1:], forwards[0][1:]))


def test_a_large_mean_costs_no_accuracy(device):
    x = (torch.randn(9, 4, 32, 32) + 1000).to(device)
    ones = torch.ones(4, device=device)
    forwards, _ = run_phases(x, x, None, ones, 0 * ones, [2, 0, 7], 1, None)
    y = torch.cat([forward[0] for forward in forwards])
    expected = reference.batch_norm(x, ones, 0 * ones, epsilon=EPSILON, dim=1)
    assert (y.cpu() - expected).abs().max() < 1e-4


def test_a_constant_channel_gives_exactly_the_offset(device):
    x = torch.full((7, 3, 10), 12345.678, device=device)
    offset = torch.tensor([0.5, -1.0, 3.0], device=device)
    forwards, _ = run_phases(x, x, None, offset, offset, [3, 4], 1, None)
    for y, *_ in forwards:
        assert torch.equal(y, offset[:, None].expand_as(y))


def test_all_ranks_empty(device):
    x, ones = torch.empty(0, 3, 2, device=device), torch.ones(3, device=device)
    forwards, (dx, dscale, doffset, _) = run_phases(x, x, x, ones, ones, [0, 0], 1, "relu")
    assert forwards[0][5].item() == 0
    assert dx.shape == x.shape
    assert dscale.tolist() == doffset.tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("affine", [True, False])
def test_fake_kernels_match(dtype, affine):
    x = torch.randn(2, 4, 5, 3).to(dtype).permute(0, 3, 1, 2)
    scale = torch.rand(3).to(dtype) if affine else None
    moments = ops._batch_norm_moments(x, 1)[None]
    *_, mean, variance, count = ops._batch_norm_merge(x, 1, moments)
    call = (x.contiguous(), x, scale, mean, variance, EPSILON, 1)
    backward = (*call, True, scale, 1, 0.0, None, None, None)
    sums = ops._fused_batch_norm_grad(*backward, sums_only=True)[0][None]
    for op, args in (
        (ops._batch_norm_moments, (x, 1)),
        (ops._batch_norm_merge, (x, 1, moments)),
        (ops._fused_batch_norm_grad, (*backward, x.relu(), True, True, True)),
        (ops._fused_batch_norm_grad, (*backward, None, True, True, True)),
        (ops._batch_norm_grad_apply, (sums, count, *call, scale, 1, 0.0)),
    ):
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}
