"""Both routes on generated forwards. `make test-slow` runs 2,000 on each."""

import copy

import other_libraries  # noqa: F401  (registers the handler for the programs' frozen layer)
import programs
import pytest
import torch
from equivalence import convert
from peaks import peak_bytes

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def seeds(quick, *others):
    slow = [
        pytest.param(range(first, first + 100), marks=pytest.mark.slow)
        for first in range(0, 2000, 100)
    ]
    return pytest.mark.parametrize("seeds", [range(quick), *others, *slow], ids=str)


@seeds(240)
def test_convert(seeds):
    fused = []

    def rewrite(model):
        fused.append(tlb.conversion_report(convert(model)).fused)
        return model

    assert sum(programs.compare(seed, rewrite) for seed in seeds) > 3 * len(seeds)
    always = {"shortcut.1", "block.0"}
    assert sum(bool(set(names) - always) for names in fused) > len(seeds) / 3


@seeds(60)
def test_backend(seeds):
    def rewrite(model):
        torch.compiler.reset()
        return torch.compile(model, backend="torch_lrn_bn")

    tlb.backend_report(clear=True)
    assert sum(programs.compare(seed, rewrite) for seed in seeds) > 3 * len(seeds)
    assert len(tlb.backend_report().fused) > len(seeds)


def peak_and_results(model, call, x):
    state, results = copy.deepcopy(model.state_dict()), []
    switches = (model.steps, model.bn.training)
    peak = peak_bytes(
        lambda: results.append(programs.step(model, call, x, torch.enable_grad, None)[0])
    )
    model.load_state_dict(state)
    model.steps, model.bn.training = switches
    return peak, results[0]


def check_saving(model, call):
    x = torch.randn(3, 4, 32, 32).double()
    programs.SWITCHES.on = len(model.source) % 2 == 0
    peak_and_results(model, call, x)  # compiles
    peak, expected = peak_and_results(model, call, x)
    if expected is not None:
        saving_peak, actual = peak_and_results(model, tlb.save_memory()(call), x)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=model.source
        )
        assert saving_peak <= 1.02 * peak, model.source


@seeds(120)
def test_save_memory_changes_no_bit_and_raises_no_peak(seeds):
    for seed in seeds:
        model = convert(programs.generate(seed))
        check_saving(model, model.__call__)


# These have branches that lead nowhere, and a pooled tensor that is needed only in passing.
@seeds(60, (669, 903, 1741), (147, 597))
def test_nor_does_it_through_the_backend(seeds):
    for seed in seeds:
        torch.compiler.reset()
        model = programs.generate(seed)
        check_saving(model, torch.compile(model, backend="torch_lrn_bn").__call__)
