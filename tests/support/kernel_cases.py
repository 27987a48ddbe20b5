"""Random tensors in awkward layouts, and the error that each dtype is allowed."""

import random

import torch

import torch_lrn_bn  # noqa: F401 (registers the ops)

ops = torch.ops.torch_lrn_bn
FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CHANNEL_COUNTS = [1, 2, 3, 5, 8, 16, 17, 24, 33, 64, 65, 130]


def statistics_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def assert_matches(actual, expected, magnitude=None):
    """Allows one rounding to the result's dtype on top of a few dozen in the compute type.

    The latter are relative to `magnitude`, the size of the terms that the result was added up
    from; by default that is the largest expected value.
    """
    assert actual.shape == expected.shape
    if magnitude is None:
        magnitude = expected.nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0.0
    result, compute = torch.finfo(actual.dtype), torch.finfo(statistics_dtype(actual.dtype))
    allowed = result.eps / 2 * (expected.abs() + result.tiny) + 32 * compute.eps * magnitude
    actual = actual.to("cpu", torch.float64)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wrong = ~(same | (expected.isfinite() & ((actual - expected).abs() <= allowed)))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}: "
        f"got {actual[wrong][0].item()!r}, expected {expected[wrong][0].item()!r}"
    )


def random_shape(rng: random.Random):
    """A shape of rank 2 to 5, and its channel axis."""
    spatial = [rng.choice([1, 2, 3, 5, 7]) for _ in range(rng.randrange(4))]
    if len(spatial) == 1:
        spatial = [rng.choice([1, 4, 15, 16, 31, 32, 49, 100])]
    batch, channels = rng.choice([1, 2, 3, 9]), rng.choice(CHANNEL_COUNTS)
    if rng.random() < 0.5:
        return (batch, channels, *spatial), 1
    return (batch, *spatial, channels), -1


def scramble(tensor, rng: random.Random):
    """The same values with a random axis order and storage offset, and sometimes with gaps."""
    order = list(range(tensor.dim()))
    if rng.random() < 0.6:
        rng.shuffle(order)
    strides, extent = [0] * tensor.dim(), 1
    gapped_axis = rng.choice(order) if order and rng.random() < 0.25 else None
    for axis in reversed(order):
        strides[axis] = extent * (2 if axis == gapped_axis else 1)
        extent = strides[axis] * tensor.size(axis)
    offset = rng.choice([0, 0, 1, 3])
    filler = float("nan") if tensor.is_floating_point() else 99
    storage = torch.full((offset + extent,), filler, dtype=tensor.dtype, device=tensor.device)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def randn(shape, dtype, device, mean=0.0, std=1.0):
    return (torch.randn(shape, dtype=torch.float64) * std + mean).to(device, dtype)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = {"channels_first": torch.Tensor.contiguous, "channels_last": channels_last}
