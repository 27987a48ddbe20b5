"""The backend finds layer norm, RMS norm and GRN however they are written, and no look-alike."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import LAYOUTS
from torch import nn
from torch.testing import assert_close

import torch_lrn_bn as tlb
from torch_lrn_bn import backend_report

pytestmark = pytest.mark.filterwarnings("ignore:the torch_lrn_bn backend has left")
C, EPS = 6, 0.05  # large enough to tell where it is added


def mean(x, dim=1):
    return x.mean(dim, keepdim=True)


def sams(x, w, b):
    u = mean(x)
    s = mean((x - u).pow(2))
    return w * ((x - u) / torch.sqrt(s + EPS)) + b


def efficient_vits(x, w, b):
    out = x - torch.mean(x, dim=1, keepdim=True)
    return b + out / torch.sqrt(EPS + torch.square(out).mean(dim=-3, keepdim=True)) * w


def by_var_mean(x, w, b):
    s, u = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
    return (x - u) * torch.rsqrt(s + EPS) * w + b


def permuted(x, w, b):
    return F.layer_norm(x.permute(0, 2, 3, 1), (C,), w.flatten(), b.flatten(), EPS).permute(
        0, 3, 1, 2
    )


def moved(x, w, b):
    h = x.movedim(1, -1)
    return (
        h * torch.rsqrt(mean(h.to(torch.float64).pow(2), -1) + EPS).to(x.dtype) * w.flatten()
    ).movedim(-1, 1)


def response(x, eps=EPS, axes=(2, 3)):
    g = torch.norm(x, p=2, dim=axes, keepdim=True)
    return g / (mean(g) + eps)


def timms_response(x, w, b):
    g = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
    return x + torch.addcmul(b, w, x * (g / (mean(g) + EPS)))


def iterated(function, y, times):
    for _ in range(times):
        y = function(y)
    return y


NORMS = {
    "SAM": sams,
    "EfficientViT": efficient_vits,
    "var_mean": by_var_mean,
    "Restormer": lambda x, w, b: (
        (x - mean(x)) / (x.var(1, keepdim=True, correction=0) + EPS).sqrt() * w + b
    ),
    "permuted": permuted,
    "F.rms_norm": lambda x, w, b: F.rms_norm(x.transpose(1, 3), [C], w.flatten()).transpose(3, 1),
    "DC-AE": moved,
    "LTX": lambda x, w, b: x / torch.sqrt(mean(x**2) + EPS),
    "Gemma": lambda x, w, b: (1 + w) * (x * (mean(x * x) + EPS) ** -0.5),
    "Wan": lambda x, w, b: F.normalize(x, dim=1) * C**0.5 * w + 0.0,
    "a clamp that holds": lambda x, w, b: F.normalize(x, eps=1.5) * w + b,
    "normalize alone": lambda x, w, b: x / x.norm(dim=1, keepdim=True).clamp_min(1.5),
    "GRN": lambda x, w, b: w * (x * response(x)) + b + x,
    "timm's GRN": timms_response,
}
LOOK_ALIKES = {
    "unbiased": lambda x, w, b: (x - mean(x)) / torch.sqrt(x.var(1, keepdim=True) + EPS) * w,
    "without taking off": lambda x, w, b: x / torch.sqrt(x.var(1, False, True) + EPS) * w,
    "outside the square root": lambda x, w, b: x / (mean(x * x).sqrt() + EPS),
    "arithmetic is not": lambda x, w, b: x / (mean(x * x) + EPS),
    "second user": lambda x, w, b: (x * (r := (mean(x * x) + EPS).rsqrt())).sin() + r,
    "these arguments": lambda x, w, b: F.layer_norm(x, x.shape[-2:]),
}
OTHERS = {
    "L1": lambda x, w, b: F.normalize(x, p=1),
    "two axes": lambda x, w, b: x * (mean(x * x, (1, 2)) + EPS).rsqrt(),
    "another axis's mean": lambda x, w, b: (x - mean(x, 2)) * (x.var(1, False, True) + EPS).rsqrt(),
    "GRN without x": lambda x, w, b: w * x * response(x) + b,
    "GRN over one axis": lambda x, w, b: w * x * response(x, axes=(2,)) + b + x,
    "GRN with x twice": lambda x, w, b: x + w * x * response(x) + x,
    "a vector along the width": lambda x, w, b: F.normalize(x) * w.flatten(),
    "two vectors": lambda x, w, b: F.normalize(x) * w * b,
    "a squared vector": lambda x, w, b: F.normalize(x) * w * w,
    "a number added": lambda x, w, b: F.normalize(x) * w + 2,
    "an offset taken off": lambda x, w, b: F.normalize(x) / 3 - b,
    "scaled in place": lambda x, w, b: F.normalize(x).mul(2).mul_(w.detach()),
    "rounded on the way": lambda x, w, b: x * (mean(x.half().double() ** 2) + EPS).rsqrt(),
    "a number that overflows": lambda x, w, b: x * ((mean(x) * 1e200) ** 2).isinf(),
    "a branching chain": lambda x, w, b: iterated(lambda y: y + 0.1 * (x - y) * y, x, 25) - mean(x),
    "a long chain": lambda x, w, b: iterated(lambda y: y * 0.99 + 0.01, x, 200) - mean(x),
    "detached": lambda x, w, b: x * (mean(x * x).detach() + EPS).rsqrt(),
    "x overwritten afterwards": lambda x, w, b: sams(x, w, b) * x.add_(1),
    "x overwritten within": lambda x, w, b: (
        (x - mean(x)) * (x.add_(1).var(1, False, True) + EPS).rsqrt()
    ),
}


class Model(nn.Module):
    def __init__(self, norm, activation=F.silu):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, C, 1), nn.Conv2d(C, 2, 1)
        self.w, self.b = (nn.Parameter(torch.randn(C, 1, 1)) for _ in range(2))
        self.norm, self.activation = norm, activation

    def forward(self, x):
        return self.last(self.activation(self.norm(self.first(x), self.w, self.b)))


def step(model, call, x):
    y = call(x := x.clone().requires_grad_())
    leaves = [x, *model.parameters()]
    return y, *torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True, materialize_grads=True)


def check(model, x, dynamic=None, tolerance=1e-10, **options):
    """Returns the report's rows."""
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    compiled = torch.compile(
        model, backend="torch_lrn_bn", fullgraph=True, dynamic=dynamic, options=options
    )
    actual, expected = step(model, compiled, x), step(model, model, x)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert actual[0].stride() == expected[0].stride()
    return tlb.backend_report().layers


def images():
    return torch.randn(2, 3, 5, C, dtype=torch.float64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NORMS)
def test_a_spelling_is_found(name, layout):
    dynamic = layout == "channels_last" or None
    (row,) = check(Model(NORMS[name]).double(), LAYOUTS[layout](images()), dynamic)
    assert row.converted
    assert row.fused == (None if "GRN" in name else "silu")


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_a_look_alike_stays_and_the_report_says_why(reason):
    (row,) = check(Model(LOOK_ALIKES[reason]).double(), images(), tolerance=0)
    assert not row.converted and reason in row.reason


@pytest.mark.parametrize("name", OTHERS)
def test_other_arithmetic_keeps_its_results(name):
    check(Model(OTHERS[name]).double(), images())


@pytest.mark.parametrize("name", ["SAM", "permuted", "Wan", "GRN"])
def test_autocast_keeps_the_dtype_and_a_budget_the_bits(name):
    model, x = Model(NORMS[name], torch.relu), torch.randn(2, 3, 40, 40)
    model.last = nn.Tanh()
    with torch.autocast("cpu"):
        torch.compiler.reset()
        expected = model(x)
        results = [
            step(model, torch.compile(model, backend="torch_lrn_bn", options=options), x)
            for options in ({}, {"memory_budget": "least"})
        ]
    assert results[0][0].dtype == expected.dtype
    assert (results[0][0] - expected).abs().mean() < 0.01
    assert_close(*results, rtol=0, atol=0)


def test_a_write_that_autograd_does_not_see_gives_stocks_gradient():
    def rounded(y):
        y = torch.relu(y)
        y.data.round_()
        return y

    model, x = Model(sams, rounded).double(), images()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="torch_lrn_bn")
    assert_close(step(model, compiled, x), step(model, model, x))


@pytest.mark.parametrize(("tokens", "is_taken"), [(8, False), (16384, False), (32768, True)])
def test_a_transformers_layer_norm_is_taken_only_where_it_is_large(tokens, is_taken):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 2)).double()
    (row,) = check(model, torch.randn(2, tokens, 64).double())
    assert (row.name, row.converted) == ("0", is_taken)


@pytest.mark.parametrize(("tokens", "is_taken"), [(4096, False), (8192, True)])
def test_in_16_bits_it_is_taken_sooner(tokens, is_taken):
    model = nn.Sequential(nn.LayerNorm(64), nn.BatchNorm1d(tokens)).bfloat16()
    backend_report(clear=True)
    torch.compile(model, backend="torch_lrn_bn")(torch.randn(2, tokens, 64).bfloat16())
    assert backend_report().layers[0].converted == is_taken


class Modulated(nn.Module):
    def __init__(self, combine, affine=True):
        super().__init__()
        self.norm, self.embedding = nn.GroupNorm(2, C, affine=affine), nn.Linear(C, 2 * C)
        self.combine = combine
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        h = self.norm(x * 2)
        scale, shift = self.embedding(x.mean((2, 3)))[:, :, None, None].chunk(2, 1)
        return F.silu(self.combine(h, scale, shift)) * 2


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    ("combine", "fused"),
    [
        (lambda h, scale, shift: h * (1 + scale) + shift, "scale-shift + silu"),
        (lambda h, scale, shift: shift + scale * h, "scale-shift + silu"),
        (lambda h, scale, shift: torch.addcmul(shift, h, scale + 1), "scale-shift + silu"),
        (lambda h, scale, shift: h * scale, "scale-shift + silu"),
        (lambda h, scale, shift: h * scale + h, None),
        (lambda h, scale, shift: torch.addcmul(h, scale, shift), None),
        (lambda h, scale, shift: h * scale + shift.transpose(1, 3), "scale-shift"),
    ],
)
def test_a_scale_and_a_shift_for_each_sample(combine, fused, affine):
    (row,) = check(Modulated(combine, affine).double(), torch.randn(2, C, 3, C).double())
    assert (row.converted, row.fused) == (True, fused)


def compiled_and_eager(function):
    torch.compiler.reset()
    return torch.compile(function, backend="torch_lrn_bn", fullgraph=True), function


def test_a_fixed_scale_and_shift_that_look_like_a_frozen_batch_norm():
    operands = torch.randn(1, C, 3, 4), torch.randn(1, C, 1, 1), torch.randn(C, 1, 1)
    calls = compiled_and_eager(lambda x, scale, shift: F.group_norm(x, 2) * scale + shift)
    assert_close(*(call(*operands) for call in calls))


def frozen_and_modulated(x, scale):
    h = x * 1
    h += F.silu(F.group_norm(h, 2) * (1 + scale) + scale)
    return h


def scale_overwritten(x, scale):
    k = scale[0].flatten() * 1
    y = F.layer_norm(x, (C,)) * k
    return y * k.mul_(2)


@pytest.mark.parametrize("function", [frozen_and_modulated, scale_overwritten])
def test_what_stock_does_not_keep_may_be_overwritten(function):
    x, scale = torch.randn(2, C, 3, C), torch.randn(2, C, 1, 1, requires_grad=True)
    calls = compiled_and_eager(function)
    assert_close(
        *(torch.autograd.grad(call(x, scale).sin().sum(), scale) for call in calls),
        rtol=1e-4,
        atol=1e-4,
    )


def test_a_permutation_that_is_returned_gets_its_gradient():
    def function(x):
        h = (x * 2).permute(0, 2, 3, 1)
        return F.layer_norm(h, (3,)).permute(0, 3, 1, 2), h

    y, h = compiled_and_eager(function)[0](images().requires_grad_())
    expected = torch.autograd.grad(F.layer_norm(h, (3,)).sin().sum(), h)
    assert_close(torch.autograd.grad(y.sin().sum(), h), expected)
