"""SyncBatchNorm with no process group, and the conversions to it."""

import copy
import pickle
import subprocess
import sys

import pytest
import reference
import torch
from torch.nn.utils.parametrize import register_parametrization

from torch_lrn_bn import convert_sync_batchnorm, nn


def stock_convert(model):
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)


@pytest.mark.parametrize("options", [(), (1e-3, None, False), (1e-3, 0.5, True, False, None)])
def test_alone_it_is_a_drop_in(device, options):
    ours, stock = (
        layer(3, *options, device=device, dtype=torch.float64)
        for layer in (nn.SyncBatchNorm, torch.nn.SyncBatchNorm)
    )
    assert isinstance(ours, torch.nn.SyncBatchNorm)
    ours.load_state_dict(stock.state_dict())
    for training in (True, True, False):
        x = torch.randn(4, 3, 5, dtype=torch.float64, device=device)
        torch.testing.assert_close(ours.train(training)(input=x), stock.train(training)(input=x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_transposed_input_gives_torchs_layout():
    x = torch.randn(2, 5, 3).transpose(1, 2)
    assert nn.SyncBatchNorm(3)(x).stride() == torch.nn.SyncBatchNorm(3)(x).stride()


def test_without_a_bias():
    layer = nn.SyncBatchNorm(3, bias=False)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    torch.testing.assert_close(layer(torch.randn(8, 3) + 5).mean(0), torch.zeros(3))


def test_refusals():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        nn.SyncBatchNorm(3, data_format="NHWC")(torch.randn(1, 1, 3))
    with pytest.raises(ValueError, match="activation"):
        nn.SyncBatchNorm(3, activation="mish")
    with pytest.raises(ValueError, match="data_format"):
        nn.SyncBatchNorm(3, data_format="CHWN")
    with pytest.raises(ValueError, match="eps"):
        nn.SyncBatchNorm(3, eps=-1.0)


@pytest.mark.parametrize(
    "convert", [stock_convert, nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
)
@pytest.mark.parametrize("layer_class", [nn.FusedBatchNorm, nn.SyncBatchNorm])
@pytest.mark.parametrize("nested", [False, True])
def test_no_converter_drops_the_activation_side_input_or_format(convert, layer_class, nested):
    layer = layer_class(3, data_format="NHWC", activation="relu")
    layer = convert(torch.nn.Sequential(layer))[0] if nested else convert(layer)
    x, side = torch.randn(2, 4, 5, 3)
    expected = reference.batch_norm(x, layer.weight, layer.bias, None, None, 1e-5, -1, side, "relu")
    torch.testing.assert_close(layer(x, side), expected.float())
    assert layer.eval()(-torch.ones(1, 3)).tolist() == [[0, 0, 0]]


def test_torchs_converter_still_converts_its_own_layers():
    model = torch.nn.Sequential(nn.SyncBatchNorm(3), torch.nn.BatchNorm2d(3))
    group = object()
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
    assert [type(layer) for layer in model] == [nn.SyncBatchNorm, torch.nn.SyncBatchNorm]
    assert all(layer.process_group is group for layer in model)


def test_importing_the_package_leaves_torch_alone():
    script = (
        "import torch; classes = torch.nn.SyncBatchNorm, torch.nn.parallel.DistributedDataParallel;"
        "before = [dict(vars(c)) for c in classes]; import torch_lrn_bn;"
        "assert before == [dict(vars(c)) for c in classes]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


class PlainSubclass(torch.nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, eps=0.5)


@pytest.mark.parametrize(
    "layer_class",
    [
        torch.nn.BatchNorm2d,
        torch.nn.SyncBatchNorm,
        PlainSubclass,
        nn.BatchNorm2d,
        nn.FusedBatchNorm,
        nn.SyncBatchNorm,
    ],
)
def test_conversion_keeps_everything_about_a_layer(layer_class):
    layer, x, group = layer_class(3), torch.randn(4, 3, 2, 2), object()
    layer(x)
    layer.bias.requires_grad_(False)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    model = torch.nn.Sequential(layer, torch.nn.InstanceNorm2d(3), layer).eval()
    state, expected = model.state_dict(keep_vars=True), model(x)

    assert convert_sync_batchnorm(model, group) is model
    assert model[0] is model[2]
    assert [type(model[0]), type(model[1])] == [nn.SyncBatchNorm, torch.nn.InstanceNorm2d]
    assert model[0].process_group is group
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state)
    assert all(after[key] is state[key] for key in state)
    torch.testing.assert_close(model(x), expected)


def test_conversion_keeps_a_layer_frozen_and_changes_no_dtype():
    model = torch.nn.Sequential(nn.BatchNorm1d(3).freeze(), torch.nn.BatchNorm1d(3)).half()
    convert_sync_batchnorm(model).train()(torch.randn(4, 3).half())
    assert [layer.num_batches_tracked for layer in model] == [0, 1]
    assert model[1].running_var.dtype == torch.float16


class OwnForward(torch.nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class NeverTrains(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def with_forward_replaced():
    layer = torch.nn.BatchNorm1d(3)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OwnForward(3), "its own forward"),
        (with_forward_replaced, "its own forward"),
        (lambda: NeverTrains(3), "its own train"),
        (torch.nn.LazyBatchNorm1d, "lazy"),
        (
            lambda: register_parametrization(torch.nn.BatchNorm1d(3), "weight", torch.nn.Tanh()),
            "parametrized",
        ),
    ],
)
def test_a_layer_that_would_lose_code_is_left_with_a_warning(make, reason):
    model = torch.nn.ModuleDict({"odd": make(), "usual": torch.nn.BatchNorm1d(3)})
    odd_class = type(model.odd)
    with pytest.warns(UserWarning, match=f"left odd .*{reason}"):
        convert_sync_batchnorm(model)
    assert [type(model.odd), type(model.usual)] == [odd_class, nn.SyncBatchNorm]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_converted_layer_can_be_copied(duplicate):
    layer, x = convert_sync_batchnorm(nn.FusedBatchNorm(3, activation="relu6")), torch.randn(4, 3)
    assert torch.equal(duplicate(layer)(x), layer(x))
    assert b"torch_lrn_bn.nn._" not in pickle.dumps(layer)  # Private modules may be renamed.
