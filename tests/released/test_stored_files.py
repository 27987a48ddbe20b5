"""Files that a release stored still load, and compute what they did then.

format_1 was written by store.py at commit 1b1bff7, under torch 2.13.
"""

from pathlib import Path

import pytest
import torch
from stored_models import MODELS, step

from torch_lrn_bn import conversion_report, revert

FILES = Path(__file__).parent / "format_1"
every_model = pytest.mark.parametrize("name", MODELS)
every_mode = pytest.mark.parametrize("mode", ["train", "eval"])


def assert_computes_as_stored(model, name, mode):
    results = torch.load(FILES / f"{name}.results.pt")
    torch.testing.assert_close(step(model, results["x"]), results[mode], rtol=1e-10, atol=1e-10)


def unpickle(name):
    return torch.load(FILES / f"{name}.pickle.pt", weights_only=False)


@every_model
@every_mode
def test_pickle(name, mode):
    assert_computes_as_stored(unpickle(name).train(mode == "train"), name, mode)


@every_model
@every_mode
def test_state_dict(name, mode):
    model = MODELS[name]().double().train(mode == "train")
    model.load_state_dict(torch.load(FILES / f"{name}.state.pt"))
    assert_computes_as_stored(model, name, mode)


@every_model
@every_mode
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no newer program")
def test_exported_program(name, mode):
    assert_computes_as_stored(torch.export.load(FILES / f"{name}.{mode}.pt2").module(), name, mode)


@every_model
@every_mode
@pytest.mark.torchscript
def test_trace(name, mode):
    assert_computes_as_stored(torch.jit.load(FILES / f"{name}.{mode}.trace.pt"), name, mode)


def test_a_pickled_model_is_still_fused_and_can_be_reverted():
    model = unpickle("converted")
    assert conversion_report(model).fused == ["0", "3.bn"]
    with torch.profiler.profile() as profile:
        assert_computes_as_stored(model, "converted", "train")
    assert not {"aten::relu_", "aten::hardtanh"} & {event.name for event in profile.events()}
    reverted = revert(unpickle("converted"))
    assert not any(module._forward_hooks for module in reverted.modules())
    assert_computes_as_stored(reverted, "converted", "train")
