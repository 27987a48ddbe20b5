"""`compare` and its command. Speed is not asserted: made-up times test what is made of it."""

import copy
import dataclasses
import gc
import random
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from peaks import peak_bytes
from torch import nn

import torch_lrn_bn as tlb
from torch_lrn_bn._compare.timing import speed_and_spread

NAMES = ["stock", "stock, channels last", "checkpointed", "convert", "convert + save_memory"]
NAMES += ["backend", "backend + save_memory", "backend + budget"]


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr("torch_lrn_bn._compare.timing._MOST_ROUNDS", 2)


class Network(nn.Sequential):
    def __init__(self, *more):
        norms = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8)
        blocks = [layer for norm in norms for layer in (nn.Conv2d(8, 8, 1), norm, nn.SiLU())]
        super().__init__(*blocks, nn.Dropout(0.3), *more, nn.Conv2d(8, 2, 1))

    def forward(self, x):
        return super().forward(x)


def images():
    return torch.randn(4, 8, 64, 64)


def test_a_training_step(capsys):
    model, x = Network(nn.LocalResponseNorm(3)), images()
    result = tlb.compare(model, (x,))
    assert list(result.rows) == NAMES and not result.notes
    assert [row.covered for row in result.rows.values()] == [0] * 3 + [1] * 5
    assert all(0 < row.error < 1e-5 and row.first_call > 0 for row in result.rows.values())
    assert result.rows["stock"].speed == result.rows["stock"].peak == 1
    by_hand = peak_bytes(lambda: model(x).sum().backward())
    assert result.rows["stock"].peak_bytes == pytest.approx(by_hand, rel=0.05)
    assert result.rows["backend + save_memory"].peak < result.rows["backend"].peak < 1
    assert result.rows["backend + budget"].peak < result.rows["checkpointed"].peak < 1
    *_, advice, code = str(result).splitlines()
    assert str(result).startswith("torch_lrn_bn:") and '{"memory_budget": "least"}' in code
    assert re.fullmatch(
        r"For memory, at [\d.]+ times stock's speed and 0\.\d+ of its peak:", advice
    )
    assert "backend: first call" in capsys.readouterr().err


def test_it_leaves_everything_as_it_was():
    torch.compiler.reset()
    model, x, graphs = Network(), images().requires_grad_(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled(x).sum().backward()
    tlb.backend_report(clear=True)
    gc.freeze()  # as programs do before they fork

    def state():
        gradients = [x.grad, *(p.grad for p in model.parameters())]
        numbers = (torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1].tolist())
        return copy.deepcopy((model.state_dict(), x.detach(), gradients, numbers))

    before, layers = state(), [type(layer) for layer in model]
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        assert not any(row.failure for row in tlb.compare(compiled, (x,)).rows.values())
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        compiled(x)
        assert len(graphs) == 1 and [type(layer) for layer in model] == layers
        compiled.eval()(x)  # there is still room for it
    assert len(graphs) == 2 and not tlb.backend_report().layers


@dataclasses.dataclass
class Output:
    scores: torch.Tensor
    labels: torch.Tensor


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Network()

    def forward(self, images, *, scale):
        images.append(images.pop().mul_(scale))
        scores = self.body(torch.stack(images))
        return {"all": [Output(scores + torch.randn_like(scores), scores.argmax(1))]}


@pytest.mark.parametrize("training", [True, False])
def test_lists_keywords_and_objects(training):
    inputs = list(images())
    before = copy.deepcopy(inputs)
    result = tlb.compare(Detector().train(training), (inputs,), {"scale": 2.0}, progress=False)
    assert list(result.rows) == (NAMES if training else [*NAMES[:2], "convert", "backend"])
    assert all(row.error < 1e-5 for row in result.rows.values()) and not result.notes
    torch.testing.assert_close(inputs, before)


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x)


def test_covered_counts_elements_and_a_converted_model_is_held_against_its_original():
    model = tlb.convert(Network(nn.MaxPool2d(2), OwnForward(8)), save_memory=True)
    rows = tlb.compare(model, (images(),), loss=lambda y: y.square().mean()).rows
    assert [rows[name].covered for name in ("stock", "convert", "backend")] == [0, 3 / 3.25, 1]


def test_a_route_that_raises_and_a_model_that_refuses_float64(monkeypatch):
    monkeypatch.setattr("torch_lrn_bn._compare.routes.convert", lambda model, **_: 1 / 0)
    result = tlb.compare(
        Network(nn.Identity()), (images(),), loss=lambda y: y.view(-1) @ torch.ones(y.numel())
    )
    assert "ZeroDivisionError" in result.rows["convert"].failure
    assert result.rows["convert + save_memory"].speed is None and result.rows["backend"].speed
    assert "against stock" in result.notes[0] and "failed: ZeroDiv" in str(result)


def test_a_model_without_norms_and_a_budget_that_is_too_small():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
    result = tlb.compare(model, (images(),))
    assert result.fastest is None and not str(result.leanest).startswith("convert")
    assert re.search(r"^convert, convert \+ save_memory: .*converted nothing", str(result), re.M)
    rows = tlb.compare(model, (images(),), seconds=1e-3).rows
    assert rows["stock"].speed == 1 and "time budget" in rows["backend"].failure


def made_up(**ratios):
    rows = {"stock": tlb.ComparisonRow(1, (1, 1), 1, 0, 0, 1e-6, times=(1.0,) * 9)}
    for name, speeds in ratios.items():
        times = tuple(1 / speed for speed in speeds)
        speed, spread = speed_and_spread([1.0] * len(times), times)
        rows[name] = tlb.ComparisonRow(speed, spread, 1, 0, 1, 1e-6, times=times, code=name)
    return tlb.Comparison(rows)


def test_noise_is_no_gain():
    noisy, steady = [0.9, 0.95, 1.1, 1.2, 1.2, 1.2, 1.3, 1.3, 1.4], [1.1, 1.12, 1.14] * 3
    assert str(made_up(convert=noisy)).endswith("None of the routes helps this model here.")
    assert made_up(convert=noisy, backend=steady).fastest == "backend"
    assert made_up(convert=steady, backend=[1.11, 1.13, 1.15] * 3).fastest == "convert"
    assert made_up(convert=[1.5] * 4).fastest is None
    rng = random.Random(0)
    draws = ([rng.lognormvariate(0, 0.1) for _ in range(12)] for _ in range(400))
    assert sum(made_up(convert=speeds).fastest is not None for speeds in draws) <= 16


def test_what_a_user_would_do_anyway_can_win_but_a_wrong_row_cannot():
    rows = made_up(
        **{"stock, channels last": [1.3] * 9, "checkpointed": [0.7] * 9, "backend": [2] * 9}
    ).rows
    rows["stock, channels last"] = dataclasses.replace(rows["stock, channels last"], covered=0)
    rows["checkpointed"] = dataclasses.replace(
        rows["checkpointed"], covered=0, peak=0.5, peak_bytes=5
    )
    rows["backend"] = dataclasses.replace(rows["backend"], error=0.1, peak=0.2, peak_bytes=2)
    result = tlb.Comparison(rows)
    assert (result.fastest, result.leanest) == ("stock, channels last", "checkpointed")
    assert "For memory, at 0.70 times stock's speed" in str(result) and "not use backend" in str(
        result
    )


@pytest.mark.parametrize("training", [True, False])
def test_training_says_which_step_and_changes_no_mode(training):
    model = Network().train(not training)
    result = tlb.compare(model, (images(),), training=training, memory_budget=0.9, blocks=nn.Conv2d)
    assert ("A training step" in result.task, model.training) == (training, not training)
    assert not any(row.failure for row in result.rows.values())
    if training:
        assert result.rows["checkpointed"].code.endswith("(model, [Conv2d])")
        assert result.rows["backend + budget"].peak <= 0.9


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"training": "no"}, "must be a bool"),
        ({"blocks": "Bottleneck"}, "classes of modules"),
        ({"blocks": [nn.Linear]}, "no such module"),
        ({"memory_budget": "lots"}, "6 GiB"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        tlb.compare(Network(), (images(),), **options)


@pytest.mark.parametrize("samples", [1, 2, 8])
def test_a_large_step_has_a_lean_reference(samples, monkeypatch):
    monkeypatch.setattr("torch_lrn_bn._compare.trial._SMALL_PEAK", 0)
    monkeypatch.setattr("torch_lrn_bn._compare.reference._MOST_COLUMNS", 0)
    model, x = Network(nn.Conv2d(8, 8, 3, padding=1)), torch.randn(samples, 8, 32, 32)
    labels = torch.randint(2, (samples, 32, 32))
    result = tlb.compare(model, (x,), loss=lambda y: nn.functional.cross_entropy(y, labels))
    wrong = [name for name, row in result.rows.items() if not 0 < row.error < 1e-5]
    assert wrong in ([], ["stock, channels last"] * (samples == 1))  # torch's instance norm
    note = (
        f"the first {max(samples // 4, 1)} of the batch's {samples} samples, with the default loss"
    )
    assert [note in text for text in result.notes] == [True] * (samples > 1)


UNDER_A_CAP = """
import resource, torch, torch_lrn_bn
from torch import nn
block = lambda: [nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()]
model = nn.Sequential(*(layer for _ in range(10) for layer in block()), nn.Conv2d(8, 1, 1))
torch_lrn_bn.compare(model, (torch.randn(2, 8, 8, 8),), seconds=5)  # loads all that it needs
used = int(next(s for s in open("/proc/self/status") if s.startswith("VmData")).split()[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (450 << 20),) * 2)
torch_lrn_bn._compare.timing._MOST_ROUNDS = 1
result = torch_lrn_bn.compare(model, (torch.randn(8, 8, 256, 256),), progress=False)
stock, row = result.rows["stock"], result.rows[result.fastest]
assert "out of memory" in stock.failure and stock.peak_bytes is None
assert row.peak is row.speed is None and 0 < row.peak_bytes < 450 << 20 and row.error < 1e-4
print(result)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_where_stock_does_not_fit_it_names_a_route_that_does():
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"The fastest route that fits is .* ms and .* MiB:\n    \S", done.stdout)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torch_lrn_bn", *arguments])
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")
    runpy.run_module("torch_lrn_bn", run_name="__main__")


def test_the_command(monkeypatch, capsys):
    command(monkeypatch)
    head = capsys.readouterr().out
    options = ("--input", "2,8,9,9", "--eval", "--channels-last", "--autocast", "bfloat16")
    command(monkeypatch, "compare", f"{__name__}:Network", *options)
    table = capsys.readouterr().out
    assert [line[:16] for line in table.splitlines()[:7]] == [
        line[:16] for line in head.splitlines()
    ]
    assert "Inference of Network on 2x8x9x9" in table and "failed" not in table


def test_the_command_hands_arguments_to_the_constructor(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "torch_lrn_bn._compare.command.compare", lambda *a, **k: calls.append((a, k))
    )
    given = ["3", " 4", "kernel_size=3,1", "bias = FALSE", "padding=same", "--input", "2,3,9,9"]
    command(
        monkeypatch,
        "compare",
        "torch.nn:Conv2d",
        *given,
        "--blocks",
        "conv2D",
        "--memory-budget",
        ".5",
    )
    (((model, _), options),) = calls
    assert repr(model) == repr(nn.Conv2d(3, 4, (3, 1), bias=False, padding="same"))
    assert (options["blocks"], options["memory_budget"]) == ([nn.Conv2d], 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("no_such_module:model --input 2,8", "cannot find"),
        ("torch.nn:Nothing --input 2,8", "cannot find"),
        ("torch.nn:Linear --input 2,8", "with no arguments"),
        ("torch.nn:Linear 8 width=2 --input 2,8", "with 8, width=2: TypeError"),
        ("torch.nn:Linear 8 2 --input 2,8 --blocks Stage", "classes are Linear"),
        ("torch.nn:Linear 8 2 --input 2,8 --memory-budget 6G", "6 GiB"),
        ("builtins:dict --input 2,8", "no torch.nn.Module"),
        (f"{__name__}:Network --input 2,eight", "positive sizes"),
        (f"{__name__}:Network --input 2,3,9,9", "does not take --input 2,3,9,9"),
        (f"{__name__}:Network --input 2,8,9,9 --device cuda:99", "cannot use the device"),
        (f"{__name__}:Network --input 2,8,9,9 --device gpu", "cannot use the device"),
    ],
)
def test_a_bad_argument_gets_one_line(monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, "compare", *arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_model_that_compiles_again_at_its_second_call():
    class Lazy(nn.Sequential):
        has_run = False

        def forward(self, x):
            gain, self.has_run = 1 + self.has_run, True
            return super().forward(x * gain)

    model, x = Lazy(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), torch.randn(2, 3, 8, 8)
    assert tlb.compare(model, (x,), seconds=60, progress=False).rows["backend"].covered == 1


def test_convert_fuses_as_much_after_something_has_been_compiled():
    class Nested(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    blocks = [Nested(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(4)]
    model, x = Nested(*blocks), torch.randn(4, 8, 64, 64)
    peaks = [
        peak_bytes(lambda m=m: m(x).sum().backward())
        for m in (model, tlb.convert(copy.deepcopy(model)))
    ]
    torch.compile(nn.Conv2d(8, 8, 1), backend="eager")(x)
    for _ in range(2):
        rows = tlb.compare(model, (x,), seconds=60, progress=False).rows
        assert rows["convert"].peak == pytest.approx(peaks[1] / peaks[0], abs=0.02)
        assert rows["convert"].peak < 0.9


class Closes(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Network()
        self.step = lambda x, scale=2: scale * self.inner(x)

    def forward(self, x):
        return self.step(x)


def test_a_lambda_that_refers_to_the_model_and_modules_inside_the_loss():
    model, critic, x = Closes(), nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), images()
    critic[0].bias.grad = torch.ones(2)
    before = copy.deepcopy([model.state_dict(), critic.state_dict()])
    decayed = model.inner[0].weight
    result = tlb.compare(model, (x,), loss=lambda y: critic(y).sin().sum() + decayed.square().sum())
    torch.testing.assert_close([model.state_dict(), critic.state_dict()], before, rtol=0, atol=0)
    assert critic[0].bias.grad.tolist() == [1, 1]
    assert sum(p.grad is not None for p in (*model.parameters(), *critic.parameters())) == 1
    assert result.rows["convert"].covered > 0.9


def test_a_loss_is_differentiated_in_eval_too():
    model = Network().eval()
    result = tlb.compare(model, (images(),), loss=lambda y: y.square().mean())
    assert list(result.rows) == NAMES and "A training step" in result.task and not model.training


@pytest.mark.parametrize("in_float64", [True, False])
def test_torchs_wrong_gradient_is_not_held_against_the_routes(in_float64, monkeypatch):
    if not in_float64:
        monkeypatch.setattr("torch_lrn_bn._compare.trial._FLOAT64_COSTS", 1e9)
    model = Network().to(memory_format=torch.channels_last)
    result = tlb.compare(model, (images()[:1].contiguous(memory_format=torch.channels_last),))
    assert "Do not use convert" not in str(result) and "Do not use backend" not in str(result)
    assert result.rows["convert"].error < 1e-4 and result.rows["backend"].error < 1e-4


def test_a_value_that_rounds_across_a_kink_is_not_held_against_a_route():
    class AtTheKink(nn.Module):
        """Every value is just at the kink, in float32 and in float64, until a weight moves."""

        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.ones(64)) for _ in range(2))
            self.norm = nn.BatchNorm1d(64)

        def forward(self, x):
            bias = 1e-9 * isinstance(self.norm, tlb.nn.BatchNorm1d)  # a route's own rounding
            return self.norm(x) + 0.01 * torch.relu(self.first - self.second + bias)

    result = tlb.compare(AtTheKink(), (torch.randn(8, 64),), seconds=8, progress=False)
    assert result.rows["convert"].error > 1e-4
    assert "Do not use" not in str(result) and "moved by a few roundings" in str(result)
