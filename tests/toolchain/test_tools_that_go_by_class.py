"""Tools that find layers by their class. The survey has real Opacus, Captum and mmengine."""

import copy
import importlib
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from equivalence import CHANNELS, assert_same, batch, conv, convert, norm, pair, randomized
from other_libraries import GroupNormAct, NormAct
from torch import nn
from torch.ao import quantization
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.optim import swa_utils
from torch.testing import assert_close

import torch_lrn_bn as tlb
from torch_lrn_bn._convert.after_import import after_import

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
KERAS = ({"momentum": 0.99, "epsilon": 1e-3}, [[1.0] * CHANNELS] * 4)
FUSED = {
    "fused": lambda: tlb.nn.FusedBatchNorm(CHANNELS, activation="relu"),
    "keras": lambda: tlb.nn.FusedBatchNorm.from_keras(*KERAS),
    "handled": lambda: convert(NormAct(nn.SiLU())),
}


@pytest.mark.parametrize("name", FUSED)
def test_weight_averaging_takes_new_statistics(name):
    layer, batches = FUSED[name]().double(), [batch() + 5 for _ in range(3)]
    swa_utils.update_bn(batches, nn.Sequential(layer))
    assert_close(layer.running_mean, torch.cat(batches).mean((0, 2, 3)))


def test_but_not_of_a_frozen_layer():
    layer = randomized(FUSED["fused"]()).freeze()
    before = copy.deepcopy(layer.state_dict())
    swa_utils.update_bn([batch()], nn.Sequential(layer))
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("make", [*FUSED.values(), lambda: tlb.nn.BatchNorm2d(CHANNELS).freeze()])
def test_torchs_converter_synchronises_and_loses_nothing(make):
    original = randomized(nn.Sequential(make()))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(original), group := object())
    assert isinstance(model[0], tlb.nn.SyncBatchNorm) and model[0].process_group is group
    assert_same(original, model)


def test_or_names_our_converter():
    class Own(tlb.nn.FusedBatchNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(RuntimeError, match=r"torch_lrn_bn\.convert_sync_batchnorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(Own(CHANNELS)))


def test_an_average_that_was_made_before_convert():
    model = nn.Sequential(conv(), norm(), nn.ReLU()).bfloat16()
    step = swa_utils.get_ema_multi_avg_fn(0.5)
    average = swa_utils.AveragedModel(model, multi_avg_fn=step, use_buffers=True)
    dtypes = [value.dtype for value in model.state_dict().values()]
    convert(model).cpu().load_state_dict(model.state_dict())
    for _ in range(2):
        model(batch().bfloat16())
        average.update_parameters(model)
    assert [value.dtype for value in model.state_dict().values()] == dtypes
    assert average.module[1].running_mean.any()


LAYERS = {
    "batch": (norm, "batch_norm"),
    "group": (lambda: nn.GroupNorm(2, CHANNELS), "group_norm"),
    "instance": (lambda: nn.InstanceNorm2d(CHANNELS, affine=True), "instance_norm"),
    "lrn": (lambda: nn.LocalResponseNorm(3), "local_response_norm"),
    "handled": (lambda: NormAct(nn.ReLU()), "batch_norm"),
    "handled group": (GroupNormAct, "group_norm"),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("target", ["forward", "function"])
def test_a_patch_of_stocks_code_after_convert(name, target, monkeypatch):
    make, function = LAYERS[name]
    original, converted = pair(nn.Sequential(make(), nn.ReLU()))
    owner, attribute = (type(original[0]), "forward") if target == "forward" else (F, function)
    unpatched = getattr(owner, attribute)
    monkeypatch.setattr(owner, attribute, lambda *args, **kwargs: 1 - unpatched(*args, **kwargs))
    assert_same(original, converted)


@pytest.mark.parametrize("make", [norm, lambda: nn.SyncBatchNorm(4), LAYERS["instance"][0]])
def test_stocks_direct_bases_are_the_drop_ins_too(make):
    for layer in make(), NormAct(nn.ReLU()):
        bases = set(type(layer).__bases__)
        assert bases < set(type(convert(layer)).__bases__)


@pytest.mark.parametrize("name", ["group", "instance"])
def test_per_sample_gradients(name):
    models, x = pair(nn.Sequential(LAYERS[name][0](), nn.ReLU())), batch()
    for model in models:
        call_for_per_sample_grads(model)(x).sin().sum().backward()
    assert_close(*([p.grad_sample for p in model.parameters()] for model in models))


@pytest.mark.parametrize("is_qat", [False, True])
def test_fuse_modules_folds_a_converted_layer(is_qat):
    models, x = pair(nn.Sequential(conv(), norm(), nn.ReLU()).train(is_qat)), batch()
    fuse = quantization.fuse_modules_qat if is_qat else quantization.fuse_modules
    expected, actual = (fuse(model, ["0", "1", "2"]) for model in models)
    assert [*map(type, actual.modules())] == [*map(type, expected.modules())]
    assert_close(actual(x), expected(x))


def test_eager_quantization_swaps_a_converted_batch_norm():
    model = convert(nn.Sequential(quantization.QuantStub(), norm()).eval())
    model.qconfig = quantization.default_qconfig
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (prepared := quantization.prepare(model))(batch().float())
        assert type(quantization.convert(prepared)[1]) is torch.ao.nn.quantized.BatchNorm2d


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fx_quantization_names_revert():
    from torch.ao.quantization.quantize_fx import prepare_fx

    model = convert(nn.Sequential(conv(), norm()).eval())
    with pytest.raises(Exception, match="revert"):
        prepare_fx(model, quantization.get_default_qconfig_mapping(), (batch().float(),))


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_tool_is_told_of_the_layers_whenever_it_is_imported(is_imported, tmp_path, monkeypatch):
    (tmp_path / "some_tool.py").write_text("TABLE = []")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if is_imported:
        importlib.import_module("some_tool")
    after_import("some_tool", lambda tool: tool.TABLE.append("entry"))
    assert importlib.util.find_spec("some_tool") and ("some_tool" in sys.modules) == is_imported
    assert importlib.import_module("some_tool").TABLE == ["entry"]
    del sys.modules["some_tool"]
