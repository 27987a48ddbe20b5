"""A loaded model is fused as it would be if converted now."""

import copy
import pickle
import pickletools
import sys
import threading
import types

import networks
import pytest
import torch
from equivalence import FusedCalls, assert_same, batch, conv, convert, fused_calls, norm, pair
from other_libraries import NormAct
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb
from torch_lrn_bn._convert import analysis

SOURCE = """
class Model(torch.nn.Sequential):
    def forward(self, x):
        {}
"""


@pytest.fixture
def define(monkeypatch):
    def define(*lines):
        module = types.ModuleType("edited")
        module.torch = torch
        exec(SOURCE.format("\n        ".join(lines)), vars(module))
        monkeypatch.setitem(sys.modules, "edited", module)
        return module.Model

    return define


def reloaded(model):
    return pickle.loads(pickle.dumps(model))


def calls_of(model):
    with FusedCalls() as calls:
        model(batch())
    return calls.patterns


@pytest.mark.parametrize(
    ("before", "after", "fused"),
    [
        ("return self[0](x).relu()", ["# a comment", "return self[0](x).relu()"], ["relu"]),
        ("return self[0](x).tanh()", ["return (self[0](x) + x).relu()"], ["add + relu"]),
        ("return self[0](x).relu()", ["return (y := self[0](x)).relu() + y"], []),
    ],
)
def test_the_forward_is_edited_before_loading(define, before, after, fused):
    stored = pickle.dumps(pair(define(before)(norm())))
    define(*after)
    original, model = pickle.loads(stored)
    assert [row.fused for row in tlb.conversion_report(model).layers if row.fused] == fused
    assert fused_calls(model, batch()) == fused
    assert_same(original, model)


def test_a_pickle_holds_no_line_and_no_private_name(define):
    model = convert(define("return self[1](self[0](x).relu())")(norm(), NormAct(nn.SiLU())))
    stored = pickle.dumps(model, protocol=2)
    words = [word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)]
    assert "forward" not in words
    assert {word for word in words if "torch_lrn_bn" in word} == {
        "torch_lrn_bn.nn BatchNorm2d",
        "torch_lrn_bn.nn unpickle_handled_layer",
    }


def test_a_loaded_model_is_traced_once_and_a_copy_never(monkeypatch):
    _, converted = pair(nn.Sequential(networks.resnet(), norm()))
    analyze, traced = analysis.analyze, []
    monkeypatch.setattr(analysis, "analyze", lambda *args: traced.append(args) or analyze(*args))
    assert (len(calls_of(copy.deepcopy(converted))), traced) == (5, [])
    model = reloaded(converted)
    assert [len(calls_of(model)) for _ in range(3)] == [5] * 3
    assert len(traced) == 2  # the second asks again for the last norm, whose output is returned


def test_a_part_is_called_before_the_whole():
    model = reloaded(pair(nn.Sequential(nn.Sequential(conv(), norm()), nn.ReLU()))[1])
    assert calls_of(model[0][1]) == calls_of(model[0]) == []
    assert calls_of(model) == ["relu"]


def test_a_loaded_model_is_called_by_a_module_that_does_not_hold_it():
    model = reloaded(pair(networks.resnet())[1])

    class Caller(nn.Module):
        def forward(self, x):
            return model(x)

    assert len(calls_of(Caller())) == 5


def test_what_was_not_to_be_fused_stays_so():
    assert calls_of(reloaded(convert(networks.resnet().double(), fuse=False))) == []
    assert calls_of(reloaded(nn.Sequential(tlb.nn.BatchNorm2d(4), nn.ReLU()).double())) == []


@pytest.mark.parametrize(
    "lines",
    [
        ["Model.depth = 1", "y = self[0](x).relu()", "Model.depth += 1", "return y * Model.depth"],
        ["type(self).n = 1", "y = self[0](x).relu()", "type(self).n += 1", "return y * self.n"],
        ["global mask", "mask = x > 0", "return self[0](x).relu() * mask"],
        ["SPACE.mask = x > 0", "return self[0](x).relu() * SPACE.mask"],
        ["STACK.clear(), STACK.append(x)", "return self[0](x).relu() + STACK.pop()"],
    ],
)
def test_a_forward_with_shared_state_is_traced_while_it_runs_and_not_disturbed(define, lines):
    cls = define(*lines)
    shared = {"SPACE": types.SimpleNamespace(), "STACK": []}
    vars(sys.modules["edited"]).update(shared)
    original, model = reloaded(pair(cls(norm())))
    assert_same(original, model)
    assert calls_of(model) == ["relu"]


def test_a_forward_that_holds_a_lock_waits_for_another_convert(define):
    cls = define("with LOCK: return self[0](x).relu()")
    sys.modules["edited"].LOCK = threading.Lock()
    original, model = reloaded(pair(cls(norm())))
    assert_same(original, model)
    assert "would fuse it" in str(tlb.conversion_report(model))
    assert calls_of(convert(model)) == ["relu"]


@pytest.mark.parametrize(
    "noise",
    [
        "torch.nn.functional.dropout(torch.ones(4, 1, 1))",
        "torch.distributions.Beta(2, 2.).rsample()",
    ],
)
def test_the_first_call_draws_what_the_original_does(define, noise):
    assert_same(*reloaded(pair(define(f"return self[0](x).relu() * {noise}")(norm()))))


def test_a_checkpoints_first_run_comes_before_the_plan(define):
    cls = define("STACK.clear()", "return self[0](x).relu()")
    sys.modules["edited"].STACK = []
    gradients, x = [], batch().requires_grad_()
    for model in reloaded(pair(cls(norm()))):
        y = checkpoint(model, x, use_reentrant=False)
        gradients.append(torch.autograd.grad(y.sin().sum(), x))
    torch.testing.assert_close(*gradients)
