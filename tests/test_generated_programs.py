"""Both routes on generated forwards. `make test-slow` runs 2,000 on each."""

import copy

import other_libraries  # noqa: F401  (registers the handler for the programs' frozen layer)
import programs
import pytest
import torch
from equivalence import convert

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def seeds(quick):
    slow = [
        pytest.param(range(first, first + 100), marks=pytest.mark.slow)
        for first in range(0, 2000, 100)
    ]
    return pytest.mark.parametrize("seeds", [range(quick), *slow], ids=str)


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


@seeds(120)
def test_save_memory_changes_no_bit(seeds):
    for seed in seeds:
        model, x = convert(programs.generate(seed)), torch.randn(3, 4, 3, 3).double()
        results = []
        for call in (plain := copy.deepcopy(model)), tlb.save_memory()(model):
            each = plain if call is plain else model
            results.append(programs.step(each, call, x, torch.enable_grad, None)[0])
        if results[0] is not None:
            torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=model.source)
