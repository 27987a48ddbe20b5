"""Every call that the layout pass admits gives float64's values in channels last."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_lrn_bn as tlb
from torch_lrn_bn._backend import layout_ops
from torch_lrn_bn._backend.convolutions import axis_is_safe, channels_are_safe

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


def last(x):
    return x.clone(memory_format={4: torch.channels_last, 5: torch.channels_last_3d}[x.dim()])


def results(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    signs = torch.randint(2, y.shape, generator=torch.Generator().manual_seed(0))
    return y, *torch.autograd.grad(y, leaves, torch.empty_like(y).copy_(2 * signs - 1))


def error_in_channels_last(function, x, *others):
    expected = results(function, x.double(), *(other.double() for other in others))
    pairs = zip(results(function, last(x), *others), expected, strict=True)
    return max(((a - e).abs().max() / (e.abs().max() + 1)).nan_to_num(1).item() for a, e in pairs)


def spatial(name, *args, **kwargs):
    return lambda x: getattr(F, f"{name}{x.dim() - 2}d")(x, *args, **kwargs)


def interpolate(mode, **options):
    return lambda x: F.interpolate(
        x, mode=mode.replace("bil", "tril" if x.dim() == 5 else "bil"), **options
    )


def broadcast(function):
    return lambda x: function(x, x[:, :, :1].abs() + 1)


def pad(mode):
    return lambda x: F.pad(x, (1, 2) * (x.dim() - 2), mode)


UNARY = "relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid softplus"
CALLS = {
    **{name: [getattr(F, name)] for name in UNARY.split()},
    **{name: [getattr(torch, name)] for name in ("sigmoid", "tanh", "neg")},
    **{name: [broadcast(getattr(torch, name))] for name in ("add", "sub", "mul", "div")},
    "prelu": [lambda x: F.prelu(x, x.new_ones(x.shape[1]) / 4)],
    "clamp": [lambda x: x.clamp(-1, 1)],
    "cat": [lambda x, dim=dim: torch.cat([x, 2 * x], dim) for dim in (0, 1, 2, -1)],
    "mean": [
        partial(torch.mean, dim=dim, keepdim=keeps)
        for dim in (0, 1, (2, 3))
        for keeps in (True, False)
    ],
    "pad": [pad(mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "interpolate": [
        interpolate(mode, scale_factor=factor)
        for mode in ("nearest", "nearest-exact", "bilinear", "area")
        for factor in (0.5, 0.99, 1, 2, 3)
    ]
    + [interpolate("bilinear", scale_factor=2, align_corners=True)],
    "pixel_shuffle": [lambda x: F.pixel_shuffle(x if x.dim() == 4 else x[:, :, 0], 2)],
    "avg_pool": [
        spatial("avg_pool", 2),
        spatial("avg_pool", 3, 2, 1, ceil_mode=True, count_include_pad=False),
    ],
    # After a ReLU there are ties, whose gradient must go to the same place.
    "max_pool": [
        lambda x, a=a: spatial("max_pool", *a)(x.relu())
        for a in ((2,), (3, 2, 1), (3, 1, 1, 2, True))
    ],
    "adaptive_avg_pool": [spatial("adaptive_avg_pool", size) for size in (1, 3, 11)],
}


def test_every_listed_call_is_here():
    listed = (layout_ops._ELEMENTWISE | layout_ops._FRESH) - layout_ops.CONVOLUTIONS
    operators = {"iadd", "isub", "imul", "itruediv", "truediv"}
    assert {name.removesuffix("2d").removesuffix("3d") for name in listed - operators} == set(CALLS)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 4, 5, 6), (3, 20, 8, 7), (1, 4, 4, 5, 6), (2, 12, 8, 4, 5)])
@pytest.mark.parametrize("name", CALLS)
def test_a_listed_call(name, shape, dtype):
    x = torch.randn(shape).to(dtype)
    if name == "avg_pool" and x.dim() == 5:
        x = x.float()  # torch has no 16-bit kernel
    for function in CALLS[name]:
        assert error_in_channels_last(function, x) < TOLERANCES[x.dtype]


def random_convolution(rng):
    """One that is admitted, and often only just; or None."""
    axes, is_transposed, dtype = rng.choice([2, 3]), rng.random() < 0.25, rng.choice([*TOLERANCES])
    width = rng.choice([1, 3, 8, 16, 24, 32, 64, 144])
    groups, inputs, outputs = rng.choice(
        [(width, width, width), (width, width, 2 * width), (2, 2 * width, 8)]
        + [(1, width, outputs) for outputs in (1, 24)]
    )

    def axis():
        kernel = rng.choice([1, 2, 3, 3, 3, 4, 5, 7] + [9, 13, 31] * (axes == 2))
        stride, dilation = rng.choice([1, 1, 2, 2, 3, 4]), rng.choice([1, 1, 1, 1, 2, 3, 4])
        span = (kernel - 1) * dilation + 1
        padding = rng.choice([(span - 1) // 2] * 3 + [0, rng.randrange(span)])
        larger = span * (axes - 1) + rng.choice([-1, 0, 0, 1, 2, 3, 5, 11, 25])
        smaller, extra = divmod(larger + 2 * padding - span + stride, stride)
        is_safe = larger > 0 and axis_is_safe(
            larger, smaller, kernel, stride, dilation, padding, axes, dtype
        )
        size = smaller if is_transposed else larger
        return (size, kernel, stride, padding, dilation, extra) if is_safe else axis()

    sizes, kernels, *settings = zip(
        *[axis()] * axes if rng.random() < 0.6 else [axis() for _ in range(axes)], strict=True
    )
    if math.prod((*sizes, *kernels, inputs, max(outputs // groups, 8))) > 3e7:
        return None
    names = ("stride", "padding", "dilation", "output_padding")[: 3 + is_transposed]
    function = getattr(F, f"conv{'_transpose' * is_transposed}{axes}d")
    channels = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    if not channels_are_safe((*channels, *kernels), settings[0]):
        return None
    shapes = ((rng.choice([1, 2, 3]), inputs, *sizes), (*channels, *kernels), (outputs,))
    options = dict(zip(names, settings, strict=False), groups=groups)
    return partial(function, **options), [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    "seeds",
    [
        range(300),
        *(
            pytest.param(range(n, n + 3000), marks=pytest.mark.slow)
            for n in (300, 3300, 6300, 9300)
        ),
    ],
    ids=str,
)
def test_the_convolutions_that_are_admitted(seeds):
    cases = ((seed, random_convolution(random.Random(seed))) for seed in seeds)
    errors = {
        (seed, str(case[0].keywords), str([x.shape for x in case[1]])): error_in_channels_last(
            case[0], *case[1]
        )
        / TOLERANCES[case[1][0].dtype]
        for seed, case in cases
        if case
    }
    assert len(errors) > len(seeds) / 2
    assert not {case: error for case, error in errors.items() if error > 1}


def check_convolution(function, *inputs):
    """Returns whether the backend has changed the layout."""
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    compiled = torch.compile(
        lambda *a: function(*a), backend="torch_lrn_bn", options={"channels_last": True}
    )
    expected = results(function, *(x.double() for x in inputs))
    torch.testing.assert_close(
        results(compiled, *inputs), expected, rtol=0, atol=1e-3, check_dtype=False
    )
    return bool(tlb.backend_report().regions)


@pytest.mark.parametrize(("size", "is_changed"), [(7, False), (14, True)])
def test_the_depthwise_convolution_whose_weight_gradient_torch_gets_wrong(size, is_changed):
    function = partial(F.conv3d, stride=2, padding=3, groups=32)
    inputs = torch.randn(2, 32, size, size, size), torch.randn(32, 1, 7, 7, 7)
    assert check_convolution(function, *inputs) == is_changed


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "is_changed"),
    [
        ((3, 8, 26, 26), (1, 1), 2, False),  # it writes out of bounds
        ((3, 15, 26, 26), (1, 1), (1, 2), False),
        ((3, 16, 26, 26), (1, 1), 2, True),
        ((3, 8, 26, 26), (1, 1), 1, True),
        ((3, 2, 10, 8, 1), (4, 3, 1), (2, 1, 3), False),  # it reads what nothing wrote
    ],
)
def test_strided_kernels_of_one_value(shape, kernel, stride, is_changed):
    function = partial(F.conv2d if len(kernel) == 2 else F.conv3d, stride=stride)
    inputs = torch.randn(shape), torch.randn(24, shape[1], *kernel)
    assert check_convolution(function, *inputs) == is_changed
