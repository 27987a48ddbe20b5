"""One call of each op, forward and backward, against the float64 formulas."""

import reference
import torch
from kernel_cases import assert_matches, ops, statistics_dtype

EPSILON = 1e-2


def check_forward(x, dim, scale, offset, given, side, activation):
    """Returns y and the reserves. `given` is inference's mean and variance, or two Nones."""
    training, code = given[0] is None, reference.ACTIVATION_CODES[activation]
    y, *statistics = ops.fused_batch_norm(
        x, scale, offset, *given, EPSILON, dim, training, 1.0, side, code
    )
    assert y.dtype == x.dtype
    assert y.stride() == torch.empty_like(x).stride()
    assert {tensor.dtype for tensor in statistics} == {statistics_dtype(x.dtype)}

    mean, variance = reference.moments(x, dim) if training else (t.cpu().double() for t in given)
    count = x.numel() // x.size(dim)
    unbiased = variance * count / max(count - 1, 1) if training else variance
    spread = mean.abs() + variance.sqrt()
    for actual, expected, magnitude in zip(
        statistics, (mean, unbiased, mean, variance), (spread, unbiased) * 2, strict=True
    ):
        assert_matches(actual, expected, magnitude)

    reserves = statistics[2:]
    z = reference.batch_norm(x, scale, offset, *reserves, EPSILON, dim, side)
    assert_matches(y, reference.activate(z, activation), z.abs().max() + offset.abs().max().item())
    return y, reserves


def check_backward(dy, x, dim, scale, offset, reserves, training, side, activation, y):
    code = reference.ACTIVATION_CODES[activation]
    common = (dy, x, scale, *reserves, EPSILON, dim, training, offset, code)
    masks_by_y = side is not None and activation is not None
    if side is not None and not masks_by_y:
        side = None
    choices = (*common, 0.01, None, None, None, y if masks_by_y else None)
    *grads, dz, _ = ops._fused_batch_norm_grad(*choices)

    # The mask comes from the kernel's own forward pass, as a z at the edge may round either way.
    if not masks_by_y:
        wide = x.to(statistics_dtype(x.dtype))
        widened = (t.to(wide.dtype) for t in (scale, offset))
        y = ops.fused_batch_norm(wide, *widened, *reserves, EPSILON, dim, False)[0]
    passes = (y > 0) & (y < (6 if activation == "relu6" else torch.inf))
    masked = dy if activation is None else torch.where(passes, dy, 0)
    if masks_by_y:
        assert torch.equal(dz, masked)
    else:
        assert all(map(torch.equal, grads, ops.fused_batch_norm_grad(*common)))

    expected = reference.batch_norm_grad(masked, x, scale, *reserves, EPSILON, dim, training)
    gain = scale.cpu().double().abs() / (reserves[1].cpu().double() + EPSILON).sqrt()
    largest, count = dy.abs().max().item(), x.numel() // x.size(dim)
    assert grads[0].stride() == torch.empty_like(x).stride()
    assert [grad.dtype for grad in grads] == [x.dtype, scale.dtype, offset.dtype]
    assert_matches(grads[0], expected[0], largest * gain.max())
    for actual, sums in zip(grads[1:], expected[1:], strict=True):
        assert_matches(actual, sums, largest * count**0.5 + sums.abs())
    if not training:
        frozen = ops._fused_batch_norm_grad(*choices, parameter_grads=False)
        assert torch.equal(frozen[0], grads[0])
        assert torch.equal(frozen[3], dz)


def check_step(x, dy, dim, scale, offset, given=(None, None), side=None, activation=None):
    inputs = [t for t in (x, dy, scale, offset, *given, side) if t is not None]
    originals = [t.clone() for t in inputs]
    y, reserves = check_forward(x, dim, scale, offset, given, side, activation)
    check_backward(dy, x, dim, scale, offset, reserves, given[0] is None, side, activation, y)
    assert all(map(torch.equal, inputs, originals))


def check_lrn(x, dy, *settings):
    y = ops.lrn(x, *settings)
    assert y.dtype == x.dtype
    assert y.stride() == torch.empty_like(x).stride()
    expected = reference.lrn(x, *settings)
    assert_matches(y, expected, expected.abs())
    for given in (y, None):
        dx = ops.lrn_grad(dy, x, given, *settings)
        assert dx.stride() == y.stride()
        assert_matches(dx, reference.lrn_grad(dy, x, given, *settings))


def through_activation(dy, z, activation, slopes, dim):
    """dz and the terms of the slopes' gradient, at the kernels' own z."""
    dy, z = dy.cpu().double(), z.cpu().double()
    if slopes is None:
        return dy * reference.activation_slope(z, activation, 0.2), None
    leak = -reference.prelu(-torch.ones_like(z), slopes, dim)
    return torch.where(z > 0, dy, dy * leak), dy * z.clamp(max=0)


def widened(*tensors):
    return [t if t is None else t.to(statistics_dtype(tensors[0].dtype)) for t in tensors]


def check_group_step(x, dy, dim, groups, scale, offset, side=None, activation=None, slopes=None):
    code = reference.ACTIVATION_CODES[activation]
    inputs = [t for t in (x, dy, scale, offset, side, slopes) if t is not None]
    originals, tail = [t.clone() for t in inputs], (side, code, 0.2, slopes)
    y, *statistics = ops.fused_group_norm(x, groups, scale, offset, EPSILON, dim, *tail)
    assert (y.dtype, y.stride()) == (x.dtype, torch.empty_like(x).stride())
    mean, variance = reference.group_moments(x, groups, dim)
    rounded = [t.to(statistics_dtype(x.dtype)) for t in statistics]
    assert_matches(rounded[0], mean, mean.abs() + variance.sqrt())
    assert_matches(rounded[1], variance, variance)
    again = ops._fused_group_norm_output(x, groups, scale, offset, EPSILON, dim, *tail, *statistics)
    assert torch.equal(again, y)

    def largest(tensor):
        return 1.0 if tensor is None else max(tensor.abs().max().item(), 1.0)

    z = reference.group_norm(x, groups, scale, offset, EPSILON, dim, side, statistics)
    gain = largest(scale) * (variance.min().item() + EPSILON) ** -0.5
    expected = (
        reference.activate(z, activation, 0.2)
        if slopes is None
        else reference.prelu(z, slopes, dim)
    )
    assert_matches(y, expected, (largest(z) + largest(offset) + gain) * largest(slopes))

    wide_x, *vectors, wide_side = widened(x, scale, offset, side)
    own_z = ops._fused_group_norm_output(
        wide_x, groups, *vectors, EPSILON, dim, wide_side, 0, 0.0, None, *statistics
    )
    dz, leaks = through_activation(dy, own_z, activation, slopes, dim)
    common = (dy, x, groups, scale, *statistics, EPSILON, dim, offset)
    dx, dscale, doffset, dside, dslopes = ops.fused_group_norm_grad(*common, *tail)
    assert dx.stride() == y.stride()
    expected = reference.group_norm_grad(dz, x, groups, scale, offset, statistics, EPSILON, dim)
    size, count = max(largest(dz), largest(dy)), x.numel() // x.size(dim)
    assert_matches(dx, expected[0], size * gain)
    for actual, sums in zip((dscale, doffset), expected[1:], strict=True):
        assert_matches(actual, sums, size * count**0.5 + sums.abs())
    if side is not None:
        assert_matches(dside, dz, size)
    if slopes is not None:
        sums = reference.parameter_grad(leaks, slopes, dim)
        assert_matches(
            dslopes, sums, largest(leaks) * (x.numel() / slopes.numel()) ** 0.5 + sums.abs()
        )
    if side is not None and activation == "relu" and x.itemsize > 2:
        by_y = ops.fused_group_norm_grad(*common, None, code, 0.2, None, y)
        assert all(map(torch.equal, by_y, (dx, dscale, doffset, dside, dslopes)))
    assert all(map(torch.equal, inputs, originals))
