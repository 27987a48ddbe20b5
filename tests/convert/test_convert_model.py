"""Which layers convert() changes, and what it keeps of the model."""

import copy
import pickle

import networks
import pytest
import torch
from equivalence import (
    CHANNELS,
    assert_same,
    batch,
    convert,
    fused_calls,
    norm,
    pair,
    randomized,
    step,
)
from torch import nn
from torch.nn.utils import parametrize

from torch_lrn_bn import conversion_report, convert_sync_batchnorm, revert
from torch_lrn_bn import nn as ours


def test_identity_state_and_modes_are_kept():
    model = randomized(networks.resnet())
    model[1].eval().weight.requires_grad_(False)
    original = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9) for m in (original, model)]
    modules, tensors = list(model.modules()), model.state_dict(keep_vars=True)

    assert convert(model) is model
    assert list(model.modules()) == modules
    assert type(model[3]) is networks.Residual
    assert type(model[1]) is ours.BatchNorm2d
    assert [m.training for m in modules] == [m.training for m in original.modules()]
    assert list(model.state_dict()) == list(tensors)
    assert all(t is tensors[name] for name, t in model.state_dict(keep_vars=True).items())
    x = batch()
    for m, optimizer in zip((original, model), optimizers, strict=True):
        for _ in range(2):
            step(m, (x,), {})
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(CHANNELS, momentum=None), (6, CHANNELS)),
        (nn.BatchNorm1d(CHANNELS, affine=False), (3, CHANNELS, 5)),
        (nn.BatchNorm2d(CHANNELS, track_running_stats=False), (3, CHANNELS, 2, 5)),
        (nn.BatchNorm3d(CHANNELS, eps=0.1, momentum=0.5), (3, CHANNELS, 2, 3, 2)),
        (nn.SyncBatchNorm(CHANNELS), (3, CHANNELS, 5)),
        (nn.LocalResponseNorm(2, 0.5, 0.6, 2.0), (3, CHANNELS, 5)),
    ],
)
def test_each_layer_as_the_root_and_before_a_relu(layer, shape):
    original, converted = pair(nn.Sequential(layer, nn.ReLU()))
    assert len(fused_calls(converted, batch(shape))) == hasattr(layer, "eps")
    assert_same(original, converted, batch(shape))
    original, converted = pair(layer)
    assert type(converted) is getattr(ours, type(layer).__name__)
    assert_same(original, converted, batch(shape))
    assert type(revert(converted)) is type(layer)
    assert vars(converted).keys() == vars(original).keys()
    assert_same(original, converted, batch(shape))


class Transposed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(1, 2)).view(len(x), -1)


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_a_result_that_torch_makes_contiguous_can_be_viewed(cls):
    assert_same(*pair(Transposed(nn.Sequential(cls(CHANNELS), nn.ReLU()))), batch((3, 5, CHANNELS)))


def test_the_output_of_an_unfused_layer_can_be_overwritten():
    layers = nn.LocalResponseNorm(3), nn.ReLU(inplace=True), norm(), nn.LeakyReLU(inplace=True)
    assert_same(*pair(nn.Sequential(*layers)))


def test_converting_twice_and_without_fusion():
    original, converted = pair(networks.resnet())
    once = pickle.dumps(converted._forward_pre_hooks)
    assert pickle.dumps(convert(converted)._forward_pre_hooks) == once
    assert len(fused_calls(converted, batch())) == 5
    assert_same(original, converted)
    report = conversion_report(convert(converted, fuse=False))
    assert (len(report.converted), report.fused) == (6, [])
    assert fused_calls(converted, batch()) == []
    assert_same(original, converted)


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) - 1


class AlwaysFrozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class NegatedReLU(nn.ReLU):
    def forward(self, x):
        return -super().forward(x)


class Reversed(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def test_subclasses_keep_their_code():
    squashed = parametrize.register_parametrization(norm(), "weight", nn.Tanh())
    layers = [Shifted(CHANNELS), nn.ReLU(), AlwaysFrozen(CHANNELS), nn.ReLU(), squashed, nn.ReLU()]
    layers += [norm(), NegatedReLU(), Reversed(norm(), nn.ReLU()), nn.Tanh()]
    original, converted = pair(nn.Sequential(*layers))
    assert str(conversion_report(converted)).splitlines() == [
        "0    left: Shifted has its own forward",
        "2    left: it would lose its class, AlwaysFrozen",
        "4    left: it is parametrized",
        "6    fused with relu",
        "8.0  converted: its activation, Tanh, is not one that can be fused",
        "5 normalization layers: 2 converted, 1 of them fused",
    ]
    assert_same(original, converted)


def test_lazy_layers_are_converted_once_they_have_a_size():
    model = convert(nn.Sequential(nn.LazyConv2d(3, 1), nn.LazyBatchNorm2d(), nn.ReLU()))
    assert "lazy" in conversion_report(model).layers[0].reason
    model(batch().float())
    assert conversion_report(convert(model)).fused == ["1"]


@pytest.mark.parametrize("function", [convert, revert, conversion_report])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, but got OrderedDict"):
        function(norm().state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models(dtype):
    model, x = nn.Sequential(norm(), nn.ReLU()).to(dtype), batch().to(dtype)
    assert convert(model)[0].running_var.dtype == dtype
    y = model(x)
    assert revert(model)[0].running_var.dtype == dtype
    torch.testing.assert_close(model(x), y, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("first", [convert, convert_sync_batchnorm])
def test_either_order_with_convert_sync_batchnorm(first):
    original = randomized(networks.resnet())
    second = convert_sync_batchnorm if first is convert else convert
    model = second(first(copy.deepcopy(original)))
    assert type(model[1]) is ours.SyncBatchNorm
    assert len(fused_calls(model, batch())) == 5
    assert_same(original, model)
    assert type(revert(model)[1]) is nn.SyncBatchNorm
    assert_same(original, model)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        torch.fx.symbolic_trace,
        lambda model: nn.ModuleDict({"model": model}),
        pytest.param(
            lambda model: nn.Sequential(model, norm(), torch.jit.script(nn.Tanh()), nn.ReLU()),
            marks=pytest.mark.torchscript,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_models_inside_wrappers(wrap):
    assert len(conversion_report(convert(wrap(networks.resnet()))).fused) == 5
