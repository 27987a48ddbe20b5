"""Public architectures with layer norm, RMS norm or GRN, and their libraries' classes."""

import copy
import importlib
import pickle
import re

import pytest
import torch
from equivalence import convert
from kernel_cases import LAYOUTS
from torch.overrides import TorchFunctionMode

import torch_lrn_bn as tlb
from benchmarks.architectures import OVER_CHANNELS, loss_of, tensors_in
from torch_lrn_bn.nn._channel_handlers import CHANNEL_HANDLERS

KERNELS = re.compile(r"torch_lrn_bn::(fused_(layer|rms)_norm|global_response_norm)")


class Census(TorchFunctionMode):
    """Each of these norms reduces its input just once by one of these calls."""

    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("layer_norm", "normalize", "norm", "linalg_vector_norm", "pow"):
            self.elements += args[0].numel()
        return func(*args, **(kwargs or {}))


def elements_on_the_kernels(call, x):
    with torch.profiler.profile(record_shapes=True) as profile:
        call(x)
    events = [event for event in profile.events() if KERNELS.fullmatch(event.name)]
    return sum(torch.Size(event.input_shapes[0]).numel() for event in events)


def randomized(model):
    """GRN and ConvNeXt's layer scale start at about 0."""
    for parameter in model.parameters():
        if parameter.squeeze().dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.train()


def step(model, call, x):
    torch.manual_seed(1)
    output = call(x)
    grads = torch.autograd.grad(loss_of(output), list(model.parameters()), allow_unused=True)
    return [*tensors_in(output)], torch.cat([grad.flatten() for grad in grads if grad is not None])


@pytest.mark.parametrize("name", OVER_CHANNELS)
def test_both_routes_match_the_original_and_cover_its_norms(name):
    build, shape = OVER_CHANNELS[name]
    # diffusers' RMS norm rounds float64 to float32, which the kernels do not.
    dtype, tolerance = (torch.float32, 1e-4) if "DC-AE" in name else (torch.float64, 1e-9)
    original, x = randomized(build().to(dtype)), torch.randn(shape, dtype=dtype)
    with Census() as census:
        original(x)
    outputs, grads = step(original, original, x)
    torch.compiler.reset()
    converted, shares = convert(copy.deepcopy(original)), []
    for model, call in (
        (original, torch.compile(original, backend="torch_lrn_bn")),
        (converted,) * 2,
    ):
        actual = step(model, call, x)
        torch.testing.assert_close(actual[0], outputs, rtol=tolerance, atol=tolerance)
        assert [y.stride() for y in actual[0]] == [y.stride() for y in outputs]
        assert (actual[1] - grads).norm() <= tolerance * grads.norm()
        shares.append(elements_on_the_kernels(call, x) / census.elements)
        with tlb.save_memory():
            torch.testing.assert_close(step(model, call, x), actual, rtol=0, atol=0)
    print(f"\n| {name} | {shares[0]:.1%} | {shares[1]:.1%} |", end="", flush=True)
    assert 0.95 <= shares[0] <= 1
    assert repr(tlb.revert(pickle.loads(pickle.dumps(converted)))) == repr(original)


def layers_of(path):
    module, _, name = path.rpartition(".")
    cls = getattr(importlib.import_module(module), name)
    if "transformers" in module and "LayerNorm" in name:
        return [cls(8, data_format=each) for each in ("channels_first", "channels_last")]
    if "RMS_norm" in name:
        return [cls(8), cls(8, channel_first=False, bias=True)]
    if name == "RMSNorm":
        return [cls(8, 1e-5, bias=True), cls(8, 1e-5, elementwise_affine=False)]
    return [cls(8), cls(8, channels_last=False)] if module.endswith("grn") else [cls(8)]


@pytest.mark.parametrize("path", CHANNEL_HANDLERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_handler_gives_its_classs_values_dtype_and_strides(path, layout, dtype):
    for original in map(randomized, layers_of(path)):
        layer, x = (
            convert(copy.deepcopy(original)),
            LAYOUTS[layout](torch.randn(2, 8, 8, 8, dtype=dtype)),
        )
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            y, expected = layer(x.requires_grad_()), original(x)
            assert elements_on_the_kernels(layer, x) == x.numel()
        assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
        tolerance = 16 * torch.finfo(dtype).eps
        torch.testing.assert_close(y, expected, rtol=tolerance, atol=tolerance)
        if dtype is torch.float32:
            grads = (
                torch.autograd.grad(t.sin().sum(), [x, *m.parameters()])
                for t, m in ((y, layer), (expected, original))
            )
            torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_a_handler_leaves_what_it_cannot_vouch_for():
    original = layers_of("diffusers.models.normalization.RMSNorm")[0]
    layer, queries = convert(copy.deepcopy(original)), torch.randn(1, 5, 8).expand(3, -1, -1)
    assert layer(queries).stride() == original(queries).stride()
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        torch.testing.assert_close(layer(x := torch.randn(3, 2, 8)), original(x))
    y = layer(x)
    with torch.no_grad():
        layer.weight.add_(1)
    torch.testing.assert_close(
        *(torch.autograd.grad(t.sum(), m.weight) for t, m in ((y, layer), (original(x), original)))
    )
