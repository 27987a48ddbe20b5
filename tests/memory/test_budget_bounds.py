"""memory_budget: what belongs to a compiled call, and what makes it a new one to plan for."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from peaks import peak_bytes
from torch import nn

import torch_lrn_bn as tlb
from torch_lrn_bn._backend.memory import planner

pytestmark = pytest.mark.filterwarnings("ignore:the torch_lrn_bn backend")
SHAPE = (4, 8, 32, 32)


def layers(count):
    kinds = (partial(nn.Conv2d, 8, 8, 3, padding=1), partial(nn.BatchNorm2d, 8), nn.ReLU)
    return nn.Sequential(*(kind() for _ in range(count) for kind in kinds))


def block(parts, x):
    return x + parts(x)


def compiled(function, budget="least"):
    torch.compiler.reset()
    return torch.compile(function, backend="torch_lrn_bn", options={"memory_budget": budget})


def planned_peak():
    return tlb.backend_report(clear=True).plans[-1].peak


@pytest.mark.parametrize("order", ["UBB", "BUB"], ids=["before the graphs", "between them"])
def test_all_that_uncompiled_layers_save_is_counted(order):
    parts = nn.ModuleList(layers(5 if letter == "U" else 3) for letter in order)

    @partial(torch.compiler.disable, recursive=False)
    def go(x):
        for letter, part in zip(order, parts, strict=True):
            x = part(x) if letter == "U" else block(part, x)
        return x

    call, x = compiled(lambda x: go(x)), torch.randn(SHAPE)
    for _ in range(2):
        parts.zero_grad()
        peak = peak_bytes(lambda: call(x).sum().backward())
    assert peak <= planned_peak() <= 1.25 * peak


@dataclass
class Features:
    x: torch.Tensor


@pytest.mark.parametrize("wrap", [lambda x: x, Features], ids=["a tensor", "in an object"])
def test_what_made_the_arguments_is_not_counted(wrap):
    encoder, parts, x = layers(6), layers(2), torch.randn(SHAPE)

    def decode(features):
        y = block(parts, getattr(features, "x", features))
        torch._dynamo.graph_break()
        return block(parts, y)

    peaks = []
    for depth in 1, len(encoder):
        compiled(decode)(wrap(encoder[:depth](x))).sum().backward()
        peaks.append(planned_peak())
    assert peaks[0] == peaks[1]


def test_nor_is_what_made_the_state_that_an_earlier_call_left():
    parts, x, state = layers(2), torch.randn(SHAPE), [torch.zeros(SHAPE, requires_grad=True)]

    @torch.compiler.disable
    def recall(x):
        return x + state[0]

    def cell(x):
        state[0] = block(parts, recall(x))
        return state[0]

    peaks = []
    for earlier in 1, 5:
        state[0], call = state[0].detach().requires_grad_(), compiled(cell)
        for _ in range(earlier):
            call(x)
        call(x).sum().backward()
        peaks.append(planned_peak())
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize(("sets_a_size", "count"), [(False, 1), (True, 3)])
def test_a_number_is_planned_for_only_if_it_sets_a_size(sets_a_size, count, monkeypatch):
    parts, x, plans, plan_within = layers(2), torch.randn(SHAPE), [], planner.plan_within
    call = compiled(lambda x, n: parts(x.repeat(n, 1, 1, 1) if sets_a_size else x) * (n + 1))
    call(x, 2).sum().backward()  # after which Dynamo takes the number for a variable
    monkeypatch.setattr(planner, "plan_within", lambda *a: plans.append(a) or plan_within(*a))
    for n in 3, 4, 5, 3:
        call(x, n).sum().backward()
    assert len(plans) == count
