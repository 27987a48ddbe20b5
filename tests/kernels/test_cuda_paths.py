"""Sizes chosen for the paths of the CUDA kernels. The sanitizers run those not called large."""

import pytest
import reference
import torch
from channel_norm_checks import check as check_channel_norm
from kernel_cases import FLOAT_DTYPES, assert_matches, ops, randn, statistics_dtype
from kernel_checks import check_group_step, check_lrn, check_step

pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("emulation", marks=pytest.mark.emulation),
        *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available(),
    ],
    indirect=True,
)
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=lambda dtype: str(dtype)[6:])


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


def view_at(offset, tensor):
    """A copy that ends where its storage does, and starts `offset` elements into it."""
    return tensor.new_empty(offset + tensor.numel())[offset:].view_as(tensor).copy_(tensor)


def operands(count, shape, dtype, device, offsets=(0, 0, 0)):
    return [view_at(offset, randn(shape, dtype, device)) for offset in offsets[:count]]


def check_batch_norm(shape, dtype, device, offsets, modes):
    x, dy, side = operands(3, shape, dtype, device, offsets)
    scale, offset, mean, variance = randn((4, shape[1]), statistics_dtype(dtype), device)
    given = {True: (None, None), False: (mean, variance.abs() + 0.5)}
    for training, with_side, activation in modes:
        check_step(
            x, dy, 1, 3 * scale, offset, given[training], side if with_side else None, activation
        )


# (outer, channels, inner)
BATCH_NORM_SHAPES = {
    "less-than-a-pack": (1, 1, 1),
    "three-channels-and-a-short-last-row": (1031, 3, 1),
    "odd-channels-in-several-tiles": (43, 65, 1),
    "several-blocks-a-tile": (301, 64, 1),
    "a-narrow-last-tile": (9, 296, 1),
    "7x7-by-columns": (67, 3, 49),
    "7x7-by-planes": (3, 5, 49),
    "odd-planes-and-several-blocks-a-channel": (23, 2, 729),
    "aligned-planes": (3, 3, 784),
    "one-long-plane": (1, 1, 20011),
    "one-launch-by-columns": (40, 24, 1),
    "one-launch-by-columns-in-several-tiles": (12, 520, 1),
    "one-launch-by-short-planes": (8, 3, 9),
    "one-launch-by-odd-planes": (8, 3, 301),
    "many-partial-sums-a-channel": (9000, 8, 1),
}


@each_dtype
@cases("shape", BATCH_NORM_SHAPES)
def test_batch_norm(device, dtype, shape):
    modes = [(True, True, "relu"), (True, False, "relu6"), (False, True, "relu6")]
    check_batch_norm(shape, dtype, device, (0, 0, 0), modes)


@each_dtype
@cases("shape", {"columns": (203, 24, 1), "planes": (5, 3, 301)})
def test_batch_norm_of_misaligned_views(device, dtype, shape):
    for offsets in [(1, 0, 0), (0, 3, 0), (0, 0, 1)]:
        check_batch_norm(shape, dtype, device, offsets, [(True, True, "relu")])


@cases(
    "shape",
    {
        "a-full-wave-of-splits": (135_200, 32, 1),
        "more-tiles-than-a-wave": (65, 900, 49),
        "many-steps-a-block": (9, 300, 1031),
    },
)
def test_large_batch_norm(device, shape):
    x, dy = operands(2, shape, torch.float32, device)
    y, _, _, *reserves = ops.fused_batch_norm(x, None, None, channel_dim=1)
    mean, variance = reference.moments(x, 1)
    assert_matches(reserves[0], mean, 1.0)
    assert_matches(reserves[1], variance)
    ones = torch.ones(shape[1])
    assert_matches(y, reference.batch_norm(x, ones, 0 * ones, dim=1))
    grads = ops.fused_batch_norm_grad(dy, x, None, *reserves, 1e-4, 1)
    expected = reference.batch_norm_grad(dy, x, ones, *reserves, dim=1)
    for actual, wanted in zip(grads, expected, strict=True):
        assert_matches(actual, wanted)


# The shape, the channels' axis and the number of groups
GROUP_NORM_CASES = {
    "aligned-planes": ((2, 6, 784), 1, 2),
    "odd-planes": ((3, 4, 301), 1, 4),
    "odd-planes-in-one-launch": ((2, 4, 301), 1, 4),
    "more-channels-in-a-group-than-warps": ((2, 44, 49), 1, 4),
    "several-warps-a-channel": ((1, 4, 4104), 1, 2),
    "many-groups-in-small-blocks": ((34, 64, 16), 1, 32),
    "short-planes": ((3, 40, 9), 1, 1),
    "a-long-plane": ((1, 2, 20011), 1, 1),
    "columns": ((2, 151, 40), -1, 4),
    "samples-that-start-within-a-pack": ((3, 67, 3), -1, 3),
}


@each_dtype
@cases("case", GROUP_NORM_CASES)
def test_group_norm(device, dtype, case):
    shape, dim, groups = case
    scale, offset, slopes = randn((3, shape[dim]), statistics_dtype(dtype), device)
    for offsets, tail in ((0, 0, 0), ("leaky_relu", slopes)), ((1, 0, 3), ("silu",)):
        x, dy, side = operands(3, shape, dtype, device, offsets)
        check_group_step(x, dy, dim, groups, scale, offset, side, *tail)


# (outer, channels, inner)
PIXEL_SHAPES = {
    "a-pack-for-each-pixel": (300, 8, 1),
    "three-packs-a-thread": (70, 96, 1),
    "members-with-fewer-packs": (40, 136, 1),
    "teams-of-several-warps": (5, 1544, 1),
    "rows-without-packs": (70, 13, 1),
    "planes-and-a-short-last-run": (3, 7, 101),
    "planes-with-teams-in-every-warp": (2, 203, 9),
    "rows-in-chunks": (3, 3080, 1),
    "planes-in-chunks": (1, 4099, 3),
}


@each_dtype
@cases("shape", PIXEL_SHAPES)
def test_layer_and_rms_norm(device, dtype, shape):
    vectors = randn((2, shape[1]), statistics_dtype(dtype), device)
    for kind, offsets in ("layer", (0, 0)), ("rms", (0, 0)), ("layer", (0, 1)):
        x, dy = operands(2, shape, dtype, device, offsets)
        check_channel_norm(kind, x, dy, *vectors, 1e-5, 1, "gelu")


RESPONSE_SHAPES = {
    "planes-shorter-than-a-pack": (2, 12, 3),
    "7x7-in-several-blocks": (4, 38, 49),
    "a-warp-for-each-plane": (2, 4, 1023),
    "small-planes-and-a-partial-last-pack": (1, 3, 49),
    "a-block-for-each-plane": (2, 3, 1028),
}


@each_dtype
@cases("shape", RESPONSE_SHAPES)
def test_response_norm(device, dtype, shape):
    vectors = randn((2, shape[1]), statistics_dtype(dtype), device)
    check_channel_norm("response", *operands(2, shape, dtype, device), *vectors, 1e-6, 1)


def test_no_three_outliers_become_the_shift(device):
    """Each channel has them at another three of the nine places that the kernel samples."""
    count, golden_ratio = 3000, (1 + 5**0.5) / 2
    places = [int(multiple * golden_ratio % 1 * count) for multiple in range(1, 10)]
    triples = torch.combinations(torch.tensor(places), 3).T
    x = torch.randn(count, triples.size(1)).scatter_(0, triples, 1e5).to(device)
    variance = reference.moments(x)[1]
    assert_matches(ops.fused_batch_norm(x, None, None)[4], variance, variance)


@pytest.mark.parametrize("shape", [(2048, 2400), (1, 300, 30000)], ids=["columns", "planes"])
def test_large_sparse_channels_whose_shift_is_an_outlier(device, shape):
    """Long runs of one value round the same way at every step."""
    x = (torch.rand(shape) < 0.1) * 3.3
    if len(shape) == 3:
        x[:, :, [int(multiple * (1 + 5**0.5) / 2 % 1 * shape[2]) for multiple in range(1, 10)]] = (
            3.3
        )
    variance = reference.moments(x, 1)[1]
    actual = ops.fused_batch_norm(x.to(device), None, None, channel_dim=1)[4]
    assert_matches(actual, variance, variance)


def test_a_large_set_of_sparse_channels_has_accurate_variances(device):
    x = (torch.rand(300, 6000) < 0.02) * (torch.rand(300, 6000) + 3)
    variance = reference.moments(x)[1]
    assert_matches(ops.fused_batch_norm(x.to(device), None, None)[4], variance, variance)


@cases("shape", {"columns": (99, 5, 1), "planes": (4, 5, 301)})
def test_a_nan_stays_in_its_channel(device, shape):
    x, dy = operands(2, shape, torch.bfloat16, device)
    x[:, 2] = dy[:, 2] = torch.nan
    results = ops.fused_batch_norm(x, None, None, channel_dim=1)
    for result in (*results, *ops.fused_batch_norm_grad(dy, x, None, *results[3:], 1e-4, 1)):
        by_channel = result.movedim(min(1, result.dim() - 1), 0).reshape(5, -1)
        assert by_channel.isnan().any(1).tolist() == [False, False, True, False, False]


def test_running_statistics_of_more_channels_than_threads(device):
    old, batch = randn((2, 2, 2500), torch.float32, device)
    running, counter = old.clone(), torch.tensor(3, device=device)
    ops._update_running_stats(running[0], running[1], counter, batch[0], batch[1], None)
    assert counter.item() == 4
    assert_matches(running, (0.75 * old.double() + 0.25 * batch.double()).cpu())


# (outer, channels, inner), and the window before and after
LRN_CASES = {
    "rows-of-whole-packs": ((91, 96, 1), 2, 2),
    "rows-of-odd-channels": ((131, 65, 1), 1, 2),
    "rows-shorter-than-a-pack": ((401, 3, 1), 2, 1),
    "rows-with-a-halo-of-several-packs": ((75, 16, 1), 5, 4),
    "odd-rows-with-a-halo-of-several-packs": ((75, 13, 1), 3, 5),
    "columns-of-packs-in-segments": ((3, 41, 184), 2, 1),
    "columns-of-odd-planes-in-segments": ((2, 67, 81), 2, 2),
    "columns-with-a-medium-window": ((2, 90, 72), 4, 5),
    "general-rows": ((70, 100, 1), 6, 1),
    "general-columns": ((3, 100, 13), 7, 9),
    "general-with-a-deep-tree": ((2, 900, 1), 500, 400),
    "general-rows-beyond-shared-memory": ((2, 6007, 1), 45, 50),
    "general-columns-beyond-shared-memory": ((1, 6007, 3), 6, 6),
}


@each_dtype
@cases("case", LRN_CASES)
def test_lrn(device, dtype, case):
    shape, before, after = case
    check_lrn(*operands(2, shape, dtype, device), before, 2.0, 0.1, 0.75, 1, after)


@each_dtype
@cases("shape", {"rows": (33, 24, 1), "columns": (2, 9, 40)})
def test_lrn_of_misaligned_views(device, dtype, shape):
    for offsets in [(1, 0), (0, 3)]:
        check_lrn(*operands(2, shape, dtype, device, offsets), 2, 1.0, 0.5, 0.6, 1)


def test_large_lrn_reuses_its_scratch(device):
    x = randn((320, 6200), torch.float64, device)
    assert_matches(ops.lrn(x, 1), reference.lrn(x, 1))


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.int8, torch.int16, torch.int64])
@pytest.mark.parametrize("offset", [0, 1])
def test_relu_across_blocks_with_a_partial_last_pack(device, dtype, offset):
    values = torch.randint(-9, 9, (2, 17_001), device=device).to(dtype)
    gradients, features = (view_at(offset, row) for row in values)
    assert torch.equal(ops.relu(features), features.clamp(min=0))
    assert torch.equal(ops.relu_grad(gradients, features), gradients * (features > 0))
