"""Forwards that are built to catch fusion out. The unconverted model is the measure."""

import cProfile
import functools
import gc
import pickle
import pstats
import queue
import random
import threading
import types
import warnings
from functools import partial

import networks
import numpy as np
import pytest
import torch
from equivalence import CHANNELS, assert_same, batch, conv, convert, fused_calls, norm, pair
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import torch_lrn_bn as tlb
from torch_lrn_bn import conversion_report

DETOUR = None


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.steps = norm(track_running_stats=False), 0

    def forward(self, x):
        y = torch.sigmoid(torch.relu(self.bn(x)))
        if self.training:
            self.steps += 1
        return y


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def test_a_counter_under_checkpointing():
    original, converted = pair(Checkpointed(Counting()))
    assert_same(original, converted)
    assert fused_calls(converted, batch()) == ["relu"]


class WarmingUp(Counting):
    def forward(self, x):
        y = self.bn(x)
        if self.steps > 0:
            self.note = "warm"
        self.steps += 1
        return torch.sigmoid(torch.relu(y))


def test_a_checkpoints_second_run_decides_as_its_first_did():
    assert_same(*pair(Checkpointed(WarmingUp())))
    original, converted = pair(Checkpointed(Counting()))
    for model in original, converted:
        handle = model[0].bn.register_forward_hook(lambda *_: None)
        model.register_forward_hook(lambda *_, handle=handle: handle.remove())
    assert_same(original, converted)


class Gated(networks.ConvUnit):
    def forward(self, x):
        y = self.norm(h := self.conv(x))
        gate = h.sigmoid() if torch.is_grad_enabled() else h.sigmoid_()
        return self.activation(y) * gate


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("training", [True, False])
def test_a_branch_on_the_grad_mode(mode, training):
    original, converted = pair(Gated(nn.ReLU()).train(training))
    x = batch()
    with mode():
        torch.testing.assert_close(converted(x), original(x))


class OnAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.head = norm(), conv()

    def forward(self, x):
        y = self.bn(x)
        seen = DETOUR(self, y) if DETOUR else None
        return torch.relu(y), seen


class OnAnOption(OnAGlobal):
    def __init__(self):
        super().__init__()
        self.options = types.SimpleNamespace(detour=None)

    def forward(self, x):
        y = self.bn(x)
        seen = self.options.detour(self, y) if self.options.detour else None
        return torch.relu(y), seen


class FromAnotherLine(OnAGlobal):
    def forward(self, x):
        if DETOUR:
            y = self.bn(x)
            return DETOUR(self, y), torch.relu(y)
        return torch.relu(self.bn(x))


def through_data(m, y):
    z = torch.empty(0, dtype=y.dtype)
    z.data = y
    return z


def caught(m, y):
    try:
        raise ValueError
    except ValueError:
        return m.bn.num_batches_tracked.clone()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("make", [OnAGlobal, OnAnOption, FromAnotherLine])
@pytest.mark.parametrize(
    "detour",
    [
        lambda m, y: m.bn.eval().weight * 1,
        lambda m, y: m.bn.running_mean.clone(),
        lambda m, y: torch.tensor(y),
        lambda m, y: from_dlpack(to_dlpack(y)),
        lambda m, y: checkpoint(m.head, y, use_reentrant=False),
        through_data,
        caught,
    ],
)
def test_a_branch_that_tracing_did_not_take(make, detour, monkeypatch):
    original, converted = pair(make())
    assert len(fused_calls(converted, batch())) == (make is not OnAGlobal)
    monkeypatch.setitem(globals(), "DETOUR", detour)
    original.options = converted.options = types.SimpleNamespace(detour=detour)
    assert_same(original, converted)


def on_none(m, x, skip):
    y = m.bn(x)
    if skip is not None:
        return torch.relu(y + skip)
    return through_data(m, y)


def on_a_default(m, x, mode="relu"):
    y = m.bn(x)
    return through_data(m, y) if mode is None else torch.relu(y)


def on_two_options(m, x, first=None, second=None):
    y = m.bn(x)
    if first is not None and second is not None:
        return through_data(m, y)
    return torch.relu(y)


def on_an_option_and_a_size(m, x, first=None):
    y = m.bn(x)
    if x.shape[0] > 2 and first is not None:
        return through_data(m, y)
    return torch.relu(y)


def on_a_list(m, x, steps):
    y = m.bn(x)
    for _ in steps:
        y = torch.relu(y)
    return y


def on_a_count(m, x, count):
    y = m.bn(x)
    for _ in range(count):
        y = torch.relu(y)
    return y


@pytest.mark.parametrize(
    ("forward", "arguments"),
    [
        (on_none, [None]),
        (on_a_default, [None]),
        (on_two_options, [1, 1]),
        (on_an_option_and_a_size, [1]),
        (on_a_list, [[]]),
        (on_a_count, [0]),
    ],
)
def test_a_turn_that_a_traced_value_cannot_take(forward, arguments):
    original, converted = pair(type("Turning", (OnAGlobal,), {"forward": forward})())
    assert conversion_report(converted).fused == []
    assert_same(original, converted, batch(), *arguments)


def test_an_optional_side_input_is_fused_either_way():
    class Block(OnAGlobal):
        def forward(self, x, skip=None):
            y = self.bn(x)
            if skip is not None:
                y = y + skip
            return torch.relu(y)

    converted = pair(Block())[1]
    assert fused_calls(converted, batch()) == ["relu"]
    assert fused_calls(converted, batch(), batch()) == ["add + relu"]


def test_a_loop_that_would_never_end_on_a_traced_value():
    class Padding(OnAGlobal):
        def forward(self, x):
            while len(x.shape) < 4:
                x = x.unsqueeze(0)
            return torch.relu(self.bn(x))

    original, converted = pair(Padding())
    assert "a loop does not end" in conversion_report(converted).layers[0].reason
    assert_same(original, converted)


FEATURES = ["first"]


def test_no_traced_value_is_left_in_a_class_or_a_global():
    class Remembering(OnAGlobal):
        masks = {}  # noqa: RUF012

        def forward(self, x):
            FEATURES.append((x, 1))
            return torch.relu(self.bn(x)) * self.masks.setdefault("all", torch.ones_like(x))

    convert(Remembering())
    assert (Remembering.masks, FEATURES) == ({}, ["first"])


class TwoNames(Counting):
    def forward(self, x):
        y = self.bn(x)
        return y, torch.relu_(y)


def test_an_activation_in_place_leaves_two_names_for_one_tensor():
    converted = pair(TwoNames())[1]
    y, z = converted(batch())
    assert y is z and type(y) is torch.Tensor
    assert fused_calls(converted, batch()) == ["relu"]


def test_after_an_interrupt_a_layer_alone_computes_at_its_call():
    original, converted = pair(nn.Sequential(norm(), nn.ReLU(), conv()))

    def interrupt(*_):
        raise KeyboardInterrupt

    converted[2].register_forward_pre_hook(interrupt)
    x = batch()
    with pytest.raises(KeyboardInterrupt):
        converted(x)
    y = converted[0](x)
    converted[0].weight.data.zero_()
    assert type(y) is torch.Tensor
    torch.testing.assert_close(y, original[0](x))


def test_two_threads_convert_and_a_third_sees_torch_as_it_was():
    before, inside, resume = dict(vars(nn.Module)), threading.Barrier(2), threading.Barrier(2)

    class Pausing(networks.ConvUnit):
        def forward(self, x):
            if vars(threading.current_thread()).pop("pauses", False):
                inside.wait(60), resume.wait(60)
            return super().forward(x)

    models = [Pausing(nn.ReLU()) for _ in range(2)]
    threads = [threading.Thread(target=convert, args=(model,)) for model in models]
    filters = list(warnings.filters)
    for thread in threads:
        thread.pauses = True
        thread.start()
    meanwhile = []
    for _ in threads:  # they take turns
        inside.wait(60)
        meanwhile.append((dict(vars(nn.Module)), type(Pausing(nn.ReLU())(batch().float()))))
        resume.wait(60)
    for thread in threads:
        thread.join()
    assert meanwhile == [(before, torch.Tensor)] * 2
    assert (dict(vars(nn.Module)), warnings.filters) == (before, filters)
    assert [conversion_report(model).fused for model in models] == [["norm"]] * 2


class Caching(nn.Module):
    def __init__(self, bind):
        super().__init__()
        self.bn, self.mask, self.log = norm(), None, []
        self.generator = np.random.default_rng(0)
        self.post, self.note = bind(self), self.log.append

    def _post(self, factor, y):
        if self.mask is None:
            self.mask = torch.ones_like(y)
        return y * self.mask * factor

    def forward(self, x):
        self.note(self.generator.random())
        return self.post(torch.relu(self.bn(x)))


def through_a_global(model):
    globals()["MODEL"] = model
    return lambda y: MODEL._post(2, y)  # noqa: F821


@pytest.mark.parametrize(
    "bind",
    [lambda m: functools.partial(m._post, 2), lambda m: lambda y: m._post(2, y), through_a_global],
)
def test_convert_touches_no_state_that_the_model_can_reach(bind):
    model = convert(Caching(bind).double())
    assert (model.mask, model.log) == (None, [])
    assert type(model(batch())) is torch.Tensor
    assert model.log == [np.random.default_rng(0).random()]


def test_the_work_grows_in_step_with_a_flat_sequential():
    def calls_to_convert(blocks):

        model = nn.Sequential(*(m for _ in range(blocks) for m in (conv(), norm(), nn.ReLU())))
        with cProfile.Profile() as profile:
            convert(model)
        assert len(conversion_report(model).fused) == blocks
        return pstats.Stats(profile).total_calls

    assert calls_to_convert(200) < 11 * calls_to_convert(20)


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_is_fused_and_keeps_its_class():
    original, converted = pair(networks.resnet())
    x = batch().as_subclass(Tagged)
    assert len(fused_calls(converted, x)) == 5
    ys = [model(x) for model in (converted, original)]
    assert [type(y) for y in ys] == [Tagged] * 2
    torch.testing.assert_close(*ys)
    grads = [
        torch.autograd.grad(y.sum(), m[0].weight)
        for y, m in zip(ys, (converted, original), strict=True)
    ]
    torch.testing.assert_close(*grads)


def test_the_report_has_every_kind_of_normalization():
    class ChannelNorm(nn.Module):
        pass

    layers = nn.CrossMapLRN2d(5), nn.RMSNorm(4), nn.LazyInstanceNorm2d(), nn.LayerNorm(4)
    model = nn.Sequential(*layers, ChannelNorm(), conv())
    with pytest.warns(UserWarning, match="converted nothing") as caught:
        convert(model)
    assert len(caught) == 1
    report = conversion_report(model)
    assert [(row.name, row.converted) for row in report.layers] == [(n, False) for n in "01234"]
    assert all(row.reason for row in report.layers)


def test_cross_map_lrn_is_left_because_it_is_not_lrn():
    x = batch((1, 9, 1, 1))
    ends = [layer(5, 1.0)(x)[0, -1] for layer in (nn.CrossMapLRN2d, nn.LocalResponseNorm)]
    assert not torch.allclose(*ends)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("min_elements", "side", "fused"),
    [(None, 5, []), (None, 512, ["relu"]), (0, 1, ["relu"]), (200, 5, ["relu"]), (201, 5, [])],
)
def test_small_tensors_are_not_waited_for(training, min_elements, side, fused):
    model = nn.Sequential(norm(), nn.ReLU()).double().train(training)
    tlb.convert(model, min_elements=min_elements)
    for each in model, pickle.loads(pickle.dumps(model)):
        with torch.set_grad_enabled(training):
            assert fused_calls(each, batch((2, CHANNELS, side, side))) == fused


@pytest.mark.parametrize("bad", [-1, 0.5, "1", True])
def test_a_bad_min_elements_changes_nothing(bad):
    with pytest.raises((TypeError, ValueError), match="min_elements must be"):
        tlb.convert(layer := norm(), min_elements=bad)
    assert type(layer) is nn.BatchNorm2d


HOOKS = {}
DRAWS = {"torch": lambda: torch.rand(()).item(), "Python": random.random, "NumPy": np.random.rand}


@pytest.mark.parametrize("generator", DRAWS)
@pytest.mark.parametrize("forward_draws", [False, True])
def test_another_thread_draws_no_number_twice(generator, forward_draws):
    numbers = queue.SimpleQueue()

    def draw_meanwhile():
        thread = threading.Thread(target=lambda: numbers.put(DRAWS[generator]()))
        thread.start()
        thread.join()

    class Drawing(nn.Sequential):
        def forward(self, x):
            return x + torch.rand(()) + random.random() + np.random.rand()

    class Pausing(nn.Sequential):
        def forward(self, x):
            x = self[0].forward(x)
            HOOKS["pause"]()
            return self[1](x).relu()

    def seed():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)

    seed()
    HOOKS["pause"] = draw_meanwhile
    convert(Pausing(Drawing() if forward_draws else nn.Identity(), norm()))
    during = [numbers.get() for _ in range(numbers.qsize())]
    after = [DRAWS[generator]() for _ in range(5)]
    assert during and len({*during, *after}) == len(during) + 5
    seed()
    expected = after if forward_draws else during + after
    assert expected == [DRAWS[generator]() for _ in expected]


@pytest.mark.parametrize("training", [True, False])
def test_vmap_over_an_ensemble_and_over_an_inner_axis(training):
    results, x = [], batch((3, 2, CHANNELS, 5, 5))
    pairs = [pair(nn.Sequential(conv(), norm(), nn.ReLU()).train(training)) for _ in range(2)]
    for models in zip(*pairs, strict=True):
        state = torch.func.stack_module_state(models)
        call = partial(torch.func.functional_call, models[0])
        ensemble = torch.vmap(call, (0, None))(state, x[:, 0])
        results.append((ensemble, state[1], torch.vmap(models[0][1].eval(), in_dims=1)(x)))
    torch.testing.assert_close(*results)


def test_bad_parameters_change_no_state_while_a_layer_would_wait():
    model = convert(nn.Sequential(norm(), nn.ReLU())).double()
    with pytest.raises(RuntimeError, match="dtype"):
        model(batch().float())
    assert model[0].num_batches_tracked == 0


def test_a_fused_forward_leaves_no_cycle():
    model, x = pair(networks.resnet())[1], batch()
    model(x).sum().backward()
    while gc.collect():  # earlier tests' garbage may take several rounds
        pass
    model(x).sum().backward()
    assert gc.collect() == 0


class UnpacksAShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.act = norm(), nn.ReLU()

    def forward(self, x):
        height, width = x.shape[-2:]
        x = self.bn(x * height * width)
        if self.act is not None:
            x = self.act(x)
        return x


def test_the_plan_does_not_wait_for_the_garbage_collector():
    gc.disable()
    try:
        original, converted = pair(UnpacksAShape())
    finally:
        gc.enable()
    assert fused_calls(converted, batch()) == ["relu"]
    assert_same(original, converted)


class Imports(nn.Sequential):
    def forward(self, x):
        import first_imported_by_a_forward  # noqa: F401

        return self[0](x).relu()


def test_an_import_inside_a_forward_runs_whole_and_once(tmp_path, monkeypatch, capsys):
    source = "print('begun')\nfor _ in range(10_000):\n    pass\nprint('ended')"
    (tmp_path / "first_imported_by_a_forward.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    converted = pair(Imports(norm()))[1]
    assert capsys.readouterr().out.split() == ["begun", "ended"]
    assert fused_calls(converted, batch()) == ["relu"]
