"""Other libraries' layers."""

import copy
import pickle

import pytest
import torch
from equivalence import CHANNELS, assert_same, batch, conv, convert, fused_calls, pair
from other_libraries import FAMILIES, NormAct
from programs import Frozen
from torch import nn

import torch_lrn_bn as tlb


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_copied_and_reverted(family):
    make, patterns, _ = FAMILIES[family]
    original, converted = pair(nn.Sequential(conv(), make()))
    assert [row.fused for row in tlb.conversion_report(converted).layers if row.fused] == patterns
    for model in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert fused_calls(model, batch()) == patterns
        assert_same(copy.deepcopy(original), model)
    assert b"torch_lrn_bn" not in pickle.dumps(tlb.revert(converted))
    assert_same(original, converted)


def test_a_handled_layer_is_still_one_of_its_library(tmp_path):
    original, converted = pair(nn.Sequential(NormAct(nn.SiLU()), Frozen()))
    assert isinstance(converted[0], NormAct) and isinstance(converted[1], Frozen)
    assert list(converted.state_dict()) == list(original.state_dict())
    torch.save(converted, tmp_path / "model")
    copy.deepcopy(tlb.convert_sync_batchnorm(copy.deepcopy(converted)))  # a class of the same name
    with torch.serialization.safe_globals([type(module) for module in original.modules()]):
        assert_same(original, torch.load(tmp_path / "model", weights_only=True))


@pytest.mark.parametrize("first", [convert, tlb.convert_sync_batchnorm])
def test_it_synchronises_and_keeps_its_activation(first):
    original = pair(nn.Sequential(NormAct(nn.SiLU())))[0]
    model = convert(tlb.convert_sync_batchnorm(first(copy.deepcopy(original))))
    model = pickle.loads(pickle.dumps(model))
    assert isinstance(model[0], tlb.nn.SyncBatchNorm) and fused_calls(model, batch()) == ["silu"]
    assert_same(original, model)
    assert_same(original, nn.SyncBatchNorm.convert_sync_batchnorm(model))
    with pytest.warns(UserWarning, match="unsynchronised"):
        assert type(tlb.revert(model)[0]) is NormAct


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.act.register_forward_hook(lambda m, x, y: y - 1),
        lambda layer: setattr(layer, "act", nn.Mish()),
        lambda layer: setattr(layer, "drop", nn.Dropout(0.5)),
    ],
)
def test_children_that_change_after_converting(change):
    original, converted = pair(NormAct(nn.ReLU()))
    change(original)
    change(converted)
    assert_same(original, converted)


def kept_bytes(call, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() * (tensor.dim() == 4)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        call(x)
    return sum(size for size in storages.values() if size >= x.nbytes)


@pytest.mark.parametrize("route", ["convert", "backend"])
@pytest.mark.parametrize("kind", ["arithmetic", "torch.nn"])
def test_a_frozen_network_keeps_no_more_than_the_original(route, kind):
    model = nn.Sequential(conv(), FAMILIES["frozen resnet"][0](), conv(), Frozen()).double()
    if kind == "torch.nn":
        model[1].first[0] = model[1].second = model[3] = nn.BatchNorm2d(CHANNELS).double()
        model[3].eval().requires_grad_(False)
    x = batch((3, CHANNELS, 12, 12))
    expected = kept_bytes(model, x)
    call = convert(model) if route == "convert" else torch.compile(model, backend="torch_lrn_bn")
    call(x)
    assert kept_bytes(call, x) <= min(expected, 4 * x.nbytes)


def test_a_frozen_layer_promotes_and_lets_its_input_be_overwritten():
    class Overwriting(nn.Sequential):
        def forward(self, x):
            y = self[1](self[0](h := x * 2))
            return y, h.zero_()

    assert_same(*pair(Overwriting(Frozen(), nn.SiLU())))
    original, x = Frozen(), batch().bfloat16()
    torch.testing.assert_close(convert(copy.deepcopy(original))(x), original(x))


def test_a_bad_registration_is_refused():
    with pytest.raises(TypeError, match=r"subclass of a torch\.nn batch norm"):
        tlb.register_handler(nn.Linear, tlb.Handler())
    with pytest.raises(TypeError, match="must be a Handler"):
        tlb.register_handler(NormAct, "act")


@pytest.mark.parametrize("frozen", [False, True])
def test_another_librarys_converter_cannot_drop_an_activation(frozen):
    model = tlb.convert_sync_batchnorm(nn.Sequential(tlb.nn.FusedBatchNorm(4, activation="relu")))
    theirs = Frozen() if frozen else nn.SyncBatchNorm(4)
    theirs.running_mean.data = model[0].running_mean.data
    with pytest.raises(RuntimeError, match="would lose its activation='relu'"):
        model.add_module("0", theirs)
    assert model[0].activation == "relu"
    model.add_module("0", nn.BatchNorm2d(4))  # a new layer is no copy


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_matches_the_original_in_values_and_layout(family, mode):
    original, converted = (m.eval() for m in pair(nn.Sequential(conv(), FAMILIES[family][0]())))
    for x in batch(), batch().contiguous(memory_format=torch.channels_last), batch().mT:
        with mode():
            torch.testing.assert_close(converted(x), original(x), check_stride=True)


@torch.no_grad()
def test_inference_follows_changes_to_the_activation():
    models, x = [model.eval() for model in pair(NormAct(nn.LeakyReLU(0.1)))], batch()
    for change in (
        lambda model: None,
        lambda model: setattr(model.act, "negative_slope", 0.3),
        lambda model: model.act.register_forward_hook(lambda _, args, y: y + 1),
        lambda model: setattr(model, "act", nn.Tanh()),
    ):
        for model in models:
            change(model)
        torch.testing.assert_close(*(model(x) for model in models))


def test_without_fusion_a_layers_own_activation_runs_by_itself():
    original, converted = pair(NormAct(nn.SiLU()))
    model = pickle.loads(pickle.dumps(convert(converted, fuse=False)))
    assert fused_calls(model, batch()) == tlb.conversion_report(model).fused == []
    with torch.no_grad():
        assert fused_calls(model.eval(), batch()) == []
    assert_same(original, model)
    assert fused_calls(convert(model), batch()) == ["silu"]


def test_a_layer_that_is_only_synchronised_is_reported_as_it_runs():
    model = tlb.convert_sync_batchnorm(NormAct(nn.SiLU()).double())
    assert fused_calls(model, batch()) == [tlb.conversion_report(model).layers[0].fused] == ["silu"]


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.SiLU()])
def test_a_frozen_layer_may_load_a_state_dict_before_backward(activation):
    gradients, x, other = [], batch().requires_grad_(), Frozen().state_dict()
    for model in pair(nn.Sequential(Frozen(), activation)):
        y = model(x)
        model[0].load_state_dict(other)
        gradients.append(torch.autograd.grad(y.sin().sum(), x))
    torch.testing.assert_close(*gradients)
