"""Copying, pickling and reverting a converted model."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import networks
import pytest
import torch
from equivalence import (
    CHANNELS,
    assert_same,
    batch,
    conv,
    convert,
    fused_calls,
    norm,
    pair,
    randomized,
)
from torch import nn
from torch.nn.utils import parametrize

import torch_lrn_bn
from torch_lrn_bn import conversion_report, revert
from torch_lrn_bn import nn as ours


def test_copies_are_fused_and_independent():
    original, converted = pair(networks.resnet())
    for duplicate in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert len(fused_calls(duplicate, batch())) == 5
        assert_same(copy.deepcopy(original), duplicate)
    assert converted[1].num_batches_tracked == 0


def names_in_pickle(model):
    opcodes = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {name for name in names if "torch_lrn_bn" in name}


def test_pickles_capture_only_names_that_are_kept_for_good():
    assert names_in_pickle(pair(networks.resnet())[1]) == {"torch_lrn_bn.nn BatchNorm2d"}


def test_a_whole_model_loads_with_weights_only(tmp_path):
    original, converted = pair(networks.resnet())
    torch.save(converted, tmp_path / "model")
    with torch.serialization.safe_globals([type(module) for module in converted.modules()]):
        loaded = torch.load(tmp_path / "model", weights_only=True)
    assert len(fused_calls(loaded, batch())) == 5
    assert_same(original, loaded)


def test_a_plan_does_not_hold_on_to_a_class_that_cannot_be_pickled():
    model = networks.Residual(project=True)
    nn.utils.parametrizations.weight_norm(model.projection[0])
    assert conversion_report(convert(model)).fused == ["bn1", "bn2"]
    parametrize.remove_parametrizations(model.projection[0], "weight")
    model.projection[0]._load_state_dict_pre_hooks.clear()  # torch leaves a local function there
    assert names_in_pickle(model)


LOAD_IN_A_FRESH_PROCESS = """
import sys, torch
sys.modules["torch_lrn_bn"] = None
model, x, y = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(x), y)

del sys.modules["torch_lrn_bn"]
model, x, y = torch.load(sys.argv[2], weights_only=False)
model.register_forward_hook(lambda *args: None)
torch.testing.assert_close(model(x), y)
assert sys.modules["torch_lrn_bn"].conversion_report(model).fused == ["1", "3"]
"""


def test_a_fresh_process_loads_a_converted_model_and_a_reverted_one_without_the_package(tmp_path):
    extras = ours.FusedBatchNorm(5, data_format="NHWC", activation="relu6"), ours.LRN.from_onnx(2)
    model = convert(randomized(nn.Sequential(conv(), norm(), nn.ReLU(), *extras)))
    x = batch()
    y = model(x).detach()
    files = tmp_path / "reverted", tmp_path / "converted"
    torch.save((model, x, y), files[1])
    torch.save((revert(model), x, y), files[0])
    command = [sys.executable, "-c", LOAD_IN_A_FRESH_PROCESS, *files]
    subprocess.run(command, check=True, cwd=Path(torch_lrn_bn.__file__).parents[1])


@pytest.mark.parametrize("make", [networks.resnet, networks.Inception, networks.NestedResidual])
def test_revert_restores_the_original(make):
    original, converted = pair(make())
    assert revert(converted) is converted
    assert repr(converted) == repr(original)
    assert names_in_pickle(converted) == set()
    assert_same(original, converted)


@pytest.mark.parametrize(
    ("layer", "shape", "inputs"),
    [
        (ours.FusedBatchNorm(4), (6, 4), 1),
        (ours.FusedBatchNorm(4, momentum=None, activation="relu"), (3, 4, 2, 5), 2),
        (ours.FusedBatchNorm(4, data_format="NHWC", activation="relu6"), (3, 2, 2, 5, 4), 2),
        (ours.SyncBatchNorm(4, activation="relu"), (3, 4, 5), 1),
        (ours.LRN(2, 2.0, 0.3, 0.75), (3, 7, 2, 5), 1),
        (ours.LRN(9, data_format="NHWC"), (3, 7), 1),
        (ours.LRN.from_onnx(4, alpha=0.5), (3, 7, 2), 1),
        (ours.ReLU(), (3, 4), 1),
    ],
)
def test_revert_of_layers_that_torch_lacks(layer, shape, inputs):
    layer = randomized(layer)
    reverted = revert(copy.deepcopy(layer))
    assert names_in_pickle(reverted) == set()
    reverted = pickle.loads(pickle.dumps(reverted))
    assert_same(layer, reverted, *(batch(shape) for _ in range(inputs)))
    if inputs == 2:
        assert_same(layer, reverted, batch(shape))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.torchscript
def test_a_reverted_model_can_be_scripted():
    original, converted = pair(networks.resnet())
    assert_same(original, torch.jit.script(revert(converted)))


def test_revert_moves_hooks_to_a_shared_layers_one_replacement():
    layer = ours.FusedBatchNorm(CHANNELS, activation="relu")
    layer.register_forward_hook(lambda module, args, output: -output)
    model = randomized(nn.Sequential(layer, conv(), layer))
    reverted = revert(copy.deepcopy(model))
    assert reverted[0] is reverted[2]
    assert_same(model, reverted)


def test_revert_of_a_layer_parametrized_since():
    original, converted = pair(nn.Sequential(norm(), nn.ReLU()))
    for model in (original, converted):
        parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    assert_same(original, converted)
    assert not isinstance(revert(converted)[0], ours.BatchNorm2d)
    assert_same(original, converted)


def test_revert_warns_of_what_it_cannot_replace():
    class Custom(ours.FusedBatchNorm):
        pass

    with pytest.warns(UserWarning, match="left a Custom"):
        revert(nn.Sequential(Custom(3)))
