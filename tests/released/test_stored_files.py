"""Files that a release stored still load, and compute what they did then.

store.py wrote them under torch 2.13: format_1 at commit 1b1bff7, format_2 at commit e6d4879, and
format_3 at commit 9a87960.
"""

from pathlib import Path

import pytest
import torch
from stored_models import MODELS, step

from torch_lrn_bn import conversion_report, revert, save_memory

FILES = Path(__file__).parent
STORED = {1: list(MODELS)[:2], 2: list(MODELS)[:4], 3: list(MODELS)}
NAMES = [f"format_{number}/{name}" for number, names in STORED.items() for name in names]
every_model = pytest.mark.parametrize("name", NAMES)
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
    model = MODELS[Path(name).name]().double().train(mode == "train")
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


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("format_1/converted", ["0", "3.bn"]),
        ("format_2/converted", ["0", "3.bn"]),
        ("format_2/handled", ["0", "1", "2", "4"]),
        ("format_3/saving", ["0", "3", "4.bn", "5"]),
    ],
)
@pytest.mark.filterwarnings("ignore:revert.. leaves")
def test_a_pickled_model_is_still_fused_and_can_be_reverted(name, fused):
    model = unpickle(name)
    assert conversion_report(model).fused == fused
    with torch.profiler.profile() as profile:
        assert_computes_as_stored(model, name, "train")
    activations = {"relu_", "hardtanh", "silu", "hardswish", "leaky_relu", "gelu", "prelu"}
    assert not activations & {event.name.removeprefix("aten::") for event in profile.events()}
    reverted = revert(unpickle(name))
    assert not any(module._forward_hooks for module in reverted.modules())
    assert_computes_as_stored(reverted, name, "train")


@pytest.mark.parametrize("name", STORED[3])
def test_a_pickled_report_is_that_of_the_pickled_model(name):
    report = torch.load(FILES / f"format_3/{name}.report.pt", weights_only=False)
    assert report.fused == conversion_report(unpickle(f"format_3/{name}")).fused
    assert report.summary in str(report)


def test_a_pickled_model_still_saves_memory():
    def outputs_computed_again(call):
        loss = call(x).sum()
        with torch.profiler.profile() as profile:
            loss.backward()
        return sum(event.name.endswith("norm_output") for event in profile.events())

    model, x = unpickle("format_3/saving"), torch.load(FILES / "format_3/saving.results.pt")["x"]
    assert (
        outputs_computed_again(model) == outputs_computed_again(save_memory()(model.__call__)) > 0
    )
