"""Over 2^31 elements: two bfloat16 tensors at a time, about 9 GB."""

import pytest
import reference
import torch
from kernel_cases import LAYOUTS, assert_matches, ops

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=LAYOUTS)
def tensors(request):
    """A small batch, and the huge one that repeats it and so has the same statistics."""
    torch.manual_seed(0)
    small = LAYOUTS[request.param](torch.randn(3, 24, 31, 31).bfloat16())
    copies = 2**31 // small.numel() + 2
    huge = torch.empty_strided((3 * copies, *small.shape[1:]), small.stride(), dtype=small.dtype)
    huge.unflatten(0, (copies, 3)).copy_(small)
    return small, huge


def assert_ends_match(huge, expected):
    assert huge.numel() > 2**31
    assert_matches(huge[:3], expected)
    assert_matches(huge[-3:], expected)


def test_lrn(tensors):
    small, huge = tensors
    settings = (2, 1.0, 0.1, 0.75, 1)
    assert_ends_match(ops.lrn(huge, *settings), reference.lrn(small, *settings))
    expected = reference.lrn_grad(small, small, small, *settings)
    assert_ends_match(ops.lrn_grad(huge, huge, huge, *settings), expected)


def test_batch_norm(tensors):
    small, huge = tensors
    scale, offset = torch.randn(24), torch.randn(24)
    y, _, _, mean, variance = ops.fused_batch_norm(huge, scale, offset, channel_dim=1)
    assert_ends_match(y, reference.batch_norm(small, scale, offset, dim=1))
    assert_matches(variance, reference.moments(small, 1)[1])
    del y

    # With true reserves and dy = x, dx would be all zeros.
    reserves = mean + 0.5, variance * 3
    dx, dscale, _ = ops.fused_batch_norm_grad(huge, huge, scale, *reserves, channel_dim=1)
    expected = reference.batch_norm_grad(small, small, scale, *reserves, dim=1)
    assert_ends_match(dx, expected[0])
    assert_matches(dscale, expected[1] * (len(huge) // 3))


def test_relu(tensors):
    small, huge = tensors
    assert_ends_match(ops.relu(huge), small.double().relu())
    assert_ends_match(ops.relu_grad(huge, huge), small.double().relu())
