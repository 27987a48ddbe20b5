"""Both routes on generated forwards. `make test-slow` runs 2,000 on each."""

import copy

import other_libraries  # noqa: F401  (registers the handler for the programs' frozen layer)
import programs
import pytest
import torch
from equivalence import convert
from peaks import peak_bytes
from torch.utils._pytree import tree_leaves

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OVERWRITTEN = "modified by an inplace operation"


def seeds(quick, *others):
    slow = [
        pytest.param(range(first, first + 100), marks=pytest.mark.slow)
        for first in range(0, 2000, 100)
    ]
    return pytest.mark.parametrize("seeds", [range(quick), *others, *slow], ids=str)


@seeds(100)
def test_convert(seeds):
    fused = []

    def rewrite(model):
        fused.append(tlb.conversion_report(convert(model)).fused)
        return model

    cases = [(seed, False) for seed in seeds] + [(seed, True) for seed in seeds[::2]]
    steps = [
        programs.compare(seed, rewrite, is_unbroken=is_unbroken) for seed, is_unbroken in cases
    ]
    assert sum(steps) > 3 * len(cases)
    always = {"shortcut.1", "block.0"}
    assert sum(bool(set(names) - always) for names in fused) > len(cases) / 3


# These write to an activation's output as it leaves a region in channels last.
@seeds(60, (880, 1860, 1972))
def test_backend(seeds):
    tlb.backend_report(clear=True)
    assert sum(programs.compare(seed, compiled) for seed in seeds) > 3 * len(seeds)
    assert len(tlb.backend_report().fused) > len(seeds)


def compiled(model):
    """In channels last wherever that is safe, which the default would not choose at this size."""
    torch.compiler.reset()
    return torch.compile(model, backend="torch_lrn_bn", options={"channels_last": True})


@seeds(80)
def test_the_choice_of_a_layout_cannot_be_seen(seeds):
    tlb.backend_report(clear=True)
    assert sum(programs.compare_layouts(seed, compiled) for seed in seeds) > len(seeds) / 2
    assert sum(region.convolutions for region in tlb.backend_report().regions) > len(seeds)


@seeds(24)
@pytest.mark.parametrize("route", [convert, compiled])
def test_under_autocast(route, seeds):
    assert sum(programs.compare_under_autocast(seed, route) for seed in seeds) > len(seeds) / 2


def peak_and_results(model, call, *step):
    state, results = copy.deepcopy(model.state_dict()), []
    switches = (model.steps, model.bn.training)
    peak = peak_bytes(lambda: results.append(programs.step(model, call, *step)[0]))
    model.load_state_dict(state)
    model.steps, model.bn.training = switches
    return peak, results[0]


def check_saving(seed, route):
    """Returns the bytes that were saved."""
    dtype, mode = (
        (torch.float32, programs.autocast) if seed % 3 == 2 else (torch.float64, torch.enable_grad)
    )
    model, tallies = programs.generate(seed).to(dtype), []
    call, layout = route(model), programs.LAYOUTS[seed // 3 % len(programs.LAYOUTS)]
    step = (torch.randn(3, 4, 32, 32, dtype=dtype), mode, None, layout)

    def saving(*arguments):
        with tlb.save_memory() as saved:
            tallies.append(saved)
            return call(*arguments)

    programs.SWITCHES.on = len(model.source) % 2 == 0
    peak_and_results(model, call, *step)  # compiles
    peak, expected = peak_and_results(model, call, *step)
    if expected is None:
        return 0
    saving_peak, actual = peak_and_results(model, saving, *step)
    note = f"seed {seed}:\n{model.source}"
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=note)
    assert saving_peak <= 1.02 * peak, note
    return tallies[0].bytes


# In the first of these, a norm's output is the input of a recipe that nothing uses.
@seeds(60, range(1650, 1680))
def test_save_memory_changes_no_bit_and_raises_no_peak(seeds):
    assert sum(check_saving(seed, convert) > 0 for seed in seeds) > len(seeds) / 12


# These have branches that lead nowhere, a pooled tensor that is needed only in passing, a side
# input that both the plan and a norm's recipe could hold, and a sum that is dear to compute again.
@seeds(30, (669, 903, 1741), (147, 597), (902, 1003), (904, 1042, 1092, 1114, 1221))
def test_nor_does_it_through_the_backend(seeds):
    assert sum(check_saving(seed, compiled) > 0 for seed in seeds) >= len(seeds) // 6


class Unseen(torch.autograd.Function):
    """A loss that takes no memory but that of its gradient."""

    @staticmethod
    def forward(ctx, y):
        ctx.y = torch.empty_like(y, device="meta")
        return y.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return torch.ones_like(ctx.y, device="cpu")


def check_budget(seed):
    """Returns whether the least budget has saved anything."""
    mode = programs.autocast if seed % 3 == 2 else torch.enable_grad
    original, programs.SWITCHES.on = (
        programs.generate(seed, of_layouts=seed % 4 == 3).float(),
        False,
    )
    x = programs.LAYOUTS[seed // 3 % len(programs.LAYOUTS)](torch.randn(3, 4, 48, 48))
    note, results = f"seed {seed}:\n{original.source}", []
    for budget in None, "least":
        torch.compiler.reset()
        tlb.backend_report(clear=True)
        options = {"channels_last": seed % 2 == 0, "memory_budget": budget}
        call = torch.compile(
            model := copy.deepcopy(original), backend="torch_lrn_bn", options=options
        )
        results.append([programs.step(model, call, x, mode, None)[0] for _ in range(3)])
        if not all(each and "gradients" in each for each in results[0]):
            return False
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=note)

    def bare_step(model, call, argument):
        with mode():
            outputs = call(argument, None)
        # A budget holds where the loss has every output, and those include what the model stores.
        outputs = dict.fromkeys([*tree_leaves(outputs), *model.seen, model.kept])
        outputs = [y for y in outputs if y is not None and y.requires_grad and y is not argument]
        sum(map(Unseen.apply, outputs), torch.zeros((), requires_grad=True)).backward()

    def peak_of_a_step(model, call):
        model.zero_grad()
        model.kept, model.seen, argument = None, [], x.clone().requires_grad_().clone()
        tlb.backend_report(clear=True)
        return peak_bytes(lambda: bare_step(model, call, argument))

    try:
        for _ in range(3):
            peak = peak_of_a_step(model, call)
    except RuntimeError as error:  # allowed only where stock refuses this larger loss too
        assert OVERWRITTEN in str(error), note
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            peak_of_a_step(original, original)
        return False
    report = tlb.backend_report()
    if not report.plans or report.layers:  # Dynamo compiles it at each call, so each is a first
        return False
    assert peak <= report.plans[-1].peak, note
    return report.plans[-1].saved > 0


# Three of these write to a tensor between two graphs, 848 adds one to itself in place, and the last
# two overwrite what the gradient of a stored tensor needs.
@seeds(30, (96, 558, 990, 848, 1735, 1835))
def test_a_budget_holds_and_changes_no_bit(seeds):
    assert sum(map(check_budget, seeds)) >= len(seeds) // 4
