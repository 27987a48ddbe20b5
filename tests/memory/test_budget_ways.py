"""memory_budget, where uncompiled code sends the calls of one model different ways."""

import contextlib
import gc
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peaks import peak_bytes
from torch import nn

import torch_lrn_bn as tlb
from torch_lrn_bn._backend.memory import planner, stops

pytestmark = pytest.mark.filterwarnings("ignore:the torch_lrn_bn backend")
SHAPE, MIB = (4, 8, 32, 32), 2**20


# Each of these four is a graph.
def plain(conv, x):
    return conv(x).tanh()


def residual(conv, x):
    return x + F.dropout(conv(conv(x).tanh()), 0.1)


def two(conv, x):
    return (y := conv(x).tanh()), conv(y).sin()


def join(conv, x, skip):
    return conv(x + skip).sin()


@partial(torch.compiler.disable, recursive=False)
def go(convs, x, way):
    """Each letter is a step on the way. A capital runs a graph."""
    skips, returned = [], []
    for letter, conv in zip(way, convs, strict=False):
        if letter in "PR":
            x = (plain if letter == "P" else residual)(conv, x)
        elif letter == "T":
            skips.append(None)
            skips[-1], x = two(conv, x)
        elif letter == "J" and skips:
            x = join(conv, x, skips.pop())
        elif letter == "s":
            skips.append(x)
        elif letter == "r":
            returned.append(x)
        elif letter == "u":
            x = x * 2
        elif letter == "b":
            x = x.repeat(16, 1, 1, 1)
        elif letter == "g":
            torch.autograd.grad(x.sum(), x)
        elif letter == "w":
            x.data[0].neg_()
        elif letter == "v":
            skips[-1].data[0].neg_()
    return x, *returned


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(24))

    def forward(self, x, way):
        return go(self.convs, x, way)


class Trainer:
    def __init__(self, budget):
        torch.compiler.reset()
        self.model, self.x = Model(), torch.randn(SHAPE)
        options = {"memory_budget": budget}
        self.call = torch.compile(self.model, backend="torch_lrn_bn", options=options)

    def step(self, way):
        """Its peak, and its gradients."""
        torch.manual_seed(1)
        self.model.zero_grad()
        peak = peak_bytes(lambda: sum(y.sum() for y in self.call(self.x, way)).backward())
        return peak, [p.grad for p in self.model.parameters()]


@contextlib.contextmanager
def no_planning():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "plan_within", lambda *_: pytest.fail("it plans again"))
        yield


def check(ways, budget="least", rounds=3):
    stock = Trainer(None)
    expected = {way: stock.step(way)[1] for way in ways}
    trainer = Trainer(budget)
    for way in ways * rounds:
        torch.testing.assert_close(trainer.step(way)[1], expected[way], rtol=0, atol=0)
    for way in ways:
        with no_planning():
            peak, gradients = trainer.step(way)
        torch.testing.assert_close(gradients, expected[way], rtol=0, atol=0)
        yield peak, tlb.backend_report(clear=True).plans[-1].peak


@pytest.mark.parametrize(
    "ways",
    [
        pytest.param(["P" * 9, "P" * 10], id="one more graph"),
        pytest.param(["P" * 10, "P" * 6], id="an early exit"),
        pytest.param(["P" * 8, "Pu" * 7 + "P"], id="the same graphs with code between"),
        pytest.param(["P" * 8, "Pr" * 7 + "P"], id="more is returned"),
        pytest.param(["PPTPPRJP", "PPTPPJ", "PPT"], id="a skip across a fork"),
    ],
)
def test_each_way_keeps_to_the_plan(ways):
    measured = list(check(ways))
    assert max(peak for peak, _ in measured) <= max(planned for _, planned in measured)


def test_a_budget_that_each_way_can_keep_is_not_refused():
    assert all(peak <= 2 * MIB for peak, _ in check(["P" * 9, "P" * 10], 2 * MIB))


def test_a_write_after_a_backward_pass_within_the_call():
    ((peak, planned),) = check(["PPPsPPPgvPPP"], rounds=6)
    assert peak <= planned


def test_a_way_that_is_refused_leaves_the_others_as_they_were():
    trainer, way = Trainer(2 * MIB), "Ps" * 6 + "J" * 6
    trainer.step(way)
    with pytest.raises(RuntimeError, match="out of reach"):
        trainer.step("Ps" * 6 + "bP")
    with no_planning():
        assert trainer.step(way)[0] <= 2 * MIB


def test_a_third_way_that_changes_a_shared_plan_has_the_others_planned_again():
    trainer, first, second, third = Trainer(2 * MIB), "RRRRR", "RRRRP", "RRRR" + "Ps" * 7 + "J" * 6
    for way in first, second, first:
        trainer.step(way)
    before = tlb.backend_report(clear=True).plans[-1]
    for way in third, first, first:
        peak, _ = trainer.step(way)
    after = tlb.backend_report(clear=True).plans[-1]
    assert peak <= after.peak and after.saved > before.saved


def test_one_way_may_overwrite_what_another_saves():
    conv = partial(nn.Conv2d, out_channels=8, kernel_size=3, padding=1)
    stem, side = nn.Sequential(conv(8), nn.BatchNorm2d(8)), conv(16)
    body = nn.Sequential(*(m for _ in range(8) for m in (conv(8), nn.BatchNorm2d(8), nn.ReLU())))

    def loss(x, is_shifted):
        y = stem(x)
        beside = side(torch.cat([x, y], 1)).mean()  # stock saves the concatenation, and not y
        if is_shifted:
            y += 1
        return body(y).mean() + beside + y.square().mean()

    x, gradients = torch.randn(SHAPE), []
    for budget in None, "least":
        torch.compiler.reset()
        call = torch.compile(loss, backend="torch_lrn_bn", options={"memory_budget": budget})
        losses = (call(x, torch.tensor(each)) for each in (False, False, True, False, True))
        gradients.append([torch.autograd.grad(y, (side.weight, stem[0].weight)) for y in losses])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_ways_without_end_are_forgotten(monkeypatch):
    monkeypatch.setattr(stops, "MOST_PLANS", 3)
    trainer, rng = Trainer(1.0), random.Random(0)
    ways = ["P" + "".join(rng.choices("PR", k=6)) for _ in range(14)]

    def count():
        gc.collect()
        return sum(type(each) is stops.Stop for each in gc.get_objects())

    before = count()
    for way in ways:
        trainer.call(trainer.x, way)[0].sum().backward()
    assert count() - before <= 4 * len(way)
    expected = trainer.step(ways[0])[1]
    torch.testing.assert_close(Trainer(None).step(ways[0])[1], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_generated_ways(seed):
    rng = random.Random(seed)

    def letters(count):
        return "".join(rng.choices("PPRTTsJJwu", k=count))

    first = "P" + letters(rng.randint(5, 9)) + "P"
    at, other = rng.randrange(1, len(first)), rng.randrange(1, len(first))
    ways = [first, first[:at] + letters(rng.choice([0, 2])) + first[at + 1 :], first[:other]]
    rng.shuffle(ways)
    measured = list(check(ways, rounds=4))
    assert max(peak for peak, _ in measured) <= max(planned for _, planned in measured), ways
