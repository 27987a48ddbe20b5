"""Looking at a model changes nothing of the user's, and wrappers hide nothing from the plan."""

import collections
import dataclasses
import functools
import io
import itertools
import queue
import random
import types

import networks
import numpy as np
import pytest
import torch
from equivalence import FusedCalls, batch, conv, convert, norm
from torch import nn

import torch_lrn_bn as tlb


def stateful(statement):
    """A model whose forward runs the statement, and a function that describes all shared state."""
    source = f"""
calls, seen, log = 0, set(), collections.deque([[]])
settings, counter, array = types.SimpleNamespace(steps=0), torch.zeros(()), np.zeros(2)

def helper(x, history=[]):
    history.append(x)

def make():
    count = 0

    class Model(nn.Module):
        cache, total = {{}}, 0

        def __init__(self):
            super().__init__()
            self.norm = norm()

        def forward(self, x):
            global calls, fresh
            nonlocal count
            {statement}
            return self.norm(x).relu()

    def state():
        of_class = {{k: v for k, v in vars(Model).items() if not callable(v)}}
        of_module = calls, seen, log, settings, counter, array, "fresh" in globals()
        return repr((of_class, of_module, count, helper.__defaults__))

    return Model().double(), state
"""
    names = {"__name__": "user", "collections": collections, "types": types, "np": np}
    exec(source, names := names | {"torch": torch, "nn": nn, "norm": norm})
    return names["make"]()


@pytest.mark.parametrize(
    "statement",
    [
        "calls += 1",
        "fresh = x",
        "count += 1",
        "seen.add(len(seen))",
        "log[0].append(x)",
        "settings.steps += 1",
        "counter.add_(1)",
        "array[0] += 1",
        "helper(x)",
        "type(self).total += 1",
        "Model.mask = getattr(Model, 'mask', x * 0)",
        "x = x + self.cache.setdefault('grid', x * 0)",
        "self.cache.setdefault('plain', 1)",
    ],
)
def test_shared_state(statement):
    model, state = stateful(statement)
    before = state()
    assert tlb.conversion_report(convert(model)).fused == ["norm"]
    assert state() == before
    assert type(model(batch())) is torch.Tensor and state() != before


@dataclasses.dataclass(slots=True)
class Slotted:
    steps: int = 0


def step(state):
    state.steps += 1


# A global, what a forward does with it, and a reading that tells whether that has happened.
GLOBALS = {
    "iterator": (itertools.count, next, next),
    "Python's generator": (lambda: random.Random(0), lambda g: g.random(), lambda g: g.random()),
    "NumPy's": (lambda: np.random.default_rng(0), lambda g: g.random(), lambda g: g.random()),
    "torch's": (
        torch.Generator,
        lambda g: torch.rand(1, generator=g),
        lambda g: g.get_state().tolist(),
    ),
    "slots": (Slotted, step, repr),
    "queue": (queue.Queue, lambda q: q.put(1), queue.Queue.qsize),
    "file": (io.StringIO, lambda file: file.write("a"), io.StringIO.getvalue),
    "method": (lambda: [].append, lambda append: append(1), lambda append: append.__self__),
    "partial": (lambda: functools.partial(list.append, []), lambda f: f(1), lambda f: f.args),
    "large tensor": (lambda: torch.zeros(2 << 20), lambda x: x.add_(1), lambda x: x.sum().item()),
}
STATE = USE = None


@pytest.mark.parametrize("name", GLOBALS)
def test_any_other_global_is_put_back_or_its_forward_is_not_traced(name, monkeypatch):
    class Model(networks.ConvUnit):
        def forward(self, x):
            USE(STATE)
            return super().forward(x)

    make, use, read = GLOBALS[name]
    monkeypatch.setitem(globals(), "STATE", make())
    monkeypatch.setitem(globals(), "USE", use)
    tlb.conversion_report(convert(Model(nn.ReLU())))
    assert read(STATE) == read(make())


def test_a_field_that_the_forward_does_not_name_may_be_anything(monkeypatch):
    class Model(networks.ConvUnit):
        def forward(self, x):
            return super().forward(x * STATE.gain)

    monkeypatch.setitem(globals(), "STATE", types.SimpleNamespace(gain=2, log=io.StringIO()))
    assert tlb.conversion_report(convert(Model(nn.ReLU()))).fused == ["norm"]


def test_no_route_or_report_asks_for_a_state_dict():
    class NormBlock(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model, calls = NormBlock(conv(), norm(), nn.ReLU()).double(), []
    for module in model.modules():
        module.register_state_dict_pre_hook(lambda *_: calls.append(None))
    torch.compiler.reset()
    torch.compile(model, backend="torch_lrn_bn")(batch())
    tlb.backend_report(clear=True), tlb.conversion_report(convert(model))
    assert not calls


def wrap(model):
    """As accelerate does for mixed precision."""
    forward = model.forward.__func__

    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return forward(*args, **kwargs).double()

    model.forward = types.MethodType(wrapper, model)
    return model


@pytest.mark.parametrize(
    "prepare",
    [lambda m: wrap(convert(m)), lambda m: convert(wrap(m)), lambda m: convert(m).forward],
    ids=["wrapped after", "wrapped before", "called directly"],
)
@pytest.mark.parametrize(
    "make", [lambda: networks.ConvUnit(nn.ReLU()), lambda: nn.Sequential(norm(), nn.ReLU())]
)
def test_the_root_fuses_however_its_forward_is_reached(make, prepare):
    call = prepare(model := make().double())
    with FusedCalls() as calls:
        call(batch())
    assert calls.patterns == ["relu"] and len(tlb.conversion_report(model).fused) == 1
