"""Code that a rewrite of Dynamo's graph could get wrong. The model in eager mode is the measure."""

import copy
import math
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from equivalence import CHANNELS, assert_same, batch, conv, convert, norm, randomized, step
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_lrn_bn as tlb
from torch_lrn_bn import _backend

BACKEND, INDUCTOR = "torch_lrn_bn", "torch_lrn_bn_inductor"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    tlb.backend_report(clear=True)


class Model(nn.Module):
    def __init__(self, code, **more):
        super().__init__()
        self.code, self.conv, self.a, self.b = code, conv(), norm(), norm()
        self.register_buffer("vector", torch.rand(1, CHANNELS, 1, 1))
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.code(self, x)


def compiled_pair(model, backend=BACKEND, **options):
    original = randomized(model)
    return original, torch.compile(copy.deepcopy(original), backend=backend, **options)


def fused():
    return [row.fused for row in tlb.backend_report(clear=True).layers if row.fused]


def assert_same_without_gradients(original, compiled):
    x = batch()
    with torch.no_grad():
        results = [(m(x.clone()), list(m.state_dict().values())) for m in (original, compiled)]
    torch.testing.assert_close(*results)


def assert_same_step(original, compiled, x=None):
    x = batch() if x is None else x
    torch.testing.assert_close(step(compiled, (x,), {}), step(original, (x,), {}))


@pytest.mark.parametrize(
    ("first", "training"),
    [
        (nn.Dropout(0.1), False),
        (nn.Dropout(0.0), True),
        (nn.AlphaDropout(0.1), False),
        (nn.Dropout2d(0.0), True),
        (nn.Flatten(1, 1), True),
    ],
)
def test_a_shortcut_writes_to_what_an_op_hands_on(first, training):
    skip = nn.Sequential(first, nn.ReLU(inplace=True), conv())
    model = Model(lambda m, x: m.a(h := m.conv(x)) + m.skip(h), skip=skip)
    assert_same_without_gradients(*compiled_pair(model.train(training)))
    assert fused() == []


WRITERS = {
    "instance_norm": lambda a, x: F.instance_norm(x, a.running_mean, a.running_var),
    "batch_norm": lambda a, x: torch.batch_norm(
        x, None, None, a.running_mean, a.running_var, True, 0.5, 1e-5, False
    ),
    "embedding": lambda a, x: (
        x * F.embedding(torch.zeros(1, dtype=torch.long), a.running_var[None], max_norm=0.1).sum()
    ),
    "out": lambda a, x: x * torch.exp(a.running_var, out=a.running_var).sum(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_with_no_underscore(writer):
    model = Model(lambda m, x: (m.a(x) + WRITERS[writer](m.a, x * 2)).relu())
    assert_same_without_gradients(*compiled_pair(model.eval()))
    assert "a" not in tlb.backend_report().fused and "a" in tlb.backend_report().converted


def test_statistics_that_move_before_backward_reads_them():
    assert_same_step(
        *compiled_pair(Model(lambda m, x: m.a(x) + WRITERS["batch_norm"](m.a, x * 2)).eval())
    )


@pytest.mark.parametrize("route", ["backend", "convert"])
def test_statistics_that_a_later_call_moves_leave_the_true_gradient(route):
    original, compiled = compiled_pair(nn.Sequential(norm(), nn.SiLU()).eval())
    model, x = compiled if route == "backend" else convert(copy.deepcopy(original)), batch()
    losses = [each(x).sum() for each in (model, original)]
    model.train()(batch())
    gradients = map(torch.autograd.grad, losses, ([*m.parameters()] for m in (model, original)))
    torch.testing.assert_close(*gradients)


def two_norms(m, x):
    return (m.a(x) + m.b(x * 2 + 1)).relu()


SHARINGS = {
    "layer": lambda m: setattr(m, "b", m.a),
    "buffer": lambda m: setattr(m.b, "running_mean", m.a.running_mean),
    "crosswise": lambda m: setattr(m.b, "running_mean", m.a.running_var[:]),
    "parameter": lambda m: setattr(m.b.weight, "data", m.a.running_var),
}


@pytest.mark.filterwarnings("ignore:torch_lrn_bn runs a graph unfused")
@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize("at_first", [False, True])
@pytest.mark.parametrize(
    "code", [two_norms, lambda m, x: checkpoint(two_norms, m, x, use_reentrant=False)]
)
def test_layers_and_buffers_that_are_shared(sharing, at_first, code):
    original, compiled = compiled_pair(Model(code))
    if not at_first:
        assert_same_step(original, compiled)
        assert fused() == ["add + relu"]
    SHARINGS[sharing](original)
    SHARINGS[sharing](compiled._orig_mod)
    assert_same_step(original, compiled)


def test_a_graph_that_has_to_run_unfused_says_so():
    _, compiled = compiled_pair(Model(two_norms))
    compiled(batch())
    compiled.b.running_mean = compiled.a.running_mean[:]
    with pytest.warns(UserWarning, match="share layers or buffers"):
        compiled(batch())


def test_neighbours_in_one_storage_are_not_taken_for_shared(recwarn):
    original, compiled = compiled_pair(Model(two_norms))
    assert_same_step(original, compiled)
    both = torch.stack([compiled.a.running_mean, compiled.b.running_mean])
    compiled.a.running_mean, compiled.b.running_mean = both
    assert_same_step(original, compiled)
    assert not [warning for warning in recwarn if "unfused" in str(warning.message)]


def offset_is_overwritten(m, x, activation):
    offset = m.vector * 2
    y = activation(x * m.vector + offset)
    offset += 1
    return y


def offset_follows_the_input(m, x, activation):
    y = activation(x * (m.vector * 2) + m.vector)
    m.vector.lerp_(x.detach().mean((0, 2, 3), keepdim=True), 0.1)
    return y


def bias_is_overwritten(m, x, activation):
    y = activation(m.a(x))
    with torch.no_grad():
        m.a.bias.add_(1)
    return y


@pytest.mark.parametrize("activation", [torch.sin, F.relu, F.silu])
@pytest.mark.parametrize(
    "code", [offset_is_overwritten, offset_follows_the_input, bias_is_overwritten]
)
def test_backward_keeps_no_vector_that_the_model_overwrites(code, activation):
    assert_same(*compiled_pair(Model(lambda m, x: code(m, x, activation))))


@pytest.mark.parametrize("route", ["backend", "convert"])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.SiLU()])
@pytest.mark.parametrize("overwrite", [lambda h, x: h.zero_(), lambda h, x: h.add_(x)])
def test_only_the_added_tensor_needs_a_gradient(route, activation, overwrite):
    def code(m, x):
        y = m.activation(m.a(h := x.detach() * 2) + m.conv(x))
        m.a.weight.neg_()
        return y, overwrite(h, x)

    model = Model(code, activation=activation)
    model.a.requires_grad_(False)
    original, compiled = compiled_pair(model)
    assert_same(original, compiled if route == "backend" else convert(copy.deepcopy(original)))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_dynamic_size_is_not_made_a_constant(norm_first):
    model = Model(lambda m, x: F.hardtanh(m.a(x) if norm_first else x, 0, x.shape[0]))
    original, compiled = compiled_pair(model, fullgraph=True)
    for size in 6, 3:
        torch._dynamo.mark_dynamic(x := batch((size, CHANNELS, 2, 2)), 0)
        torch.testing.assert_close(compiled(x), original(x))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("name", ["negative_slope", "max_val", "alpha"])
def test_a_number_that_follows_a_schedule(norm_first, name):
    layer = {
        "negative_slope": nn.LeakyReLU(inplace=True),
        "max_val": nn.Hardtanh(0.0, 6.0),
        "alpha": nn.LocalResponseNorm(3),
    }[name]
    model = Model(lambda m, x: m.layer(m.a(x) + x if norm_first else x * 2), layer=layer)
    original, compiled = compiled_pair(model, fullgraph=True)
    for index in range(1, 13):
        for each in original, compiled:
            setattr(each.layer, name, index / 16)
        assert_same_step(original, compiled)
    if norm_first and name == "negative_slope":
        assert set(fused()) == {"add + leaky_relu"}


def test_a_graph_without_norms_stays_as_it_is():
    def backend(module, inputs):
        before = module.code
        run = _backend.without_codegen(module, inputs)
        codes.append((before, module.code))
        return run

    codes = []
    model = nn.Sequential(conv(), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.ReLU6()).double()
    torch.compile(model, backend=backend, dynamic=True)(batch())
    assert codes and all(before == after for before, after in codes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_a_checkpoint_calls_one_layer_twice(reentrant):
    def code(m, x):
        def inner(x):
            return m.a(m.a(x).relu())

        def outer(x):
            return checkpoint(inner, m.conv(x), use_reentrant=reentrant).sin()

        return checkpoint(outer, x, use_reentrant=reentrant)

    assert_same(*compiled_pair(Model(code)))


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x * 1])
def test_a_checkpoint_that_overwrites_its_input_is_refused(prepare):
    def code(m, x):
        block = lambda x: m.a(m.conv(x.mul_(2))).relu()  # noqa: E731
        return checkpoint(block, prepare(x), use_reentrant=False)

    for model in compiled_pair(Model(code)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(batch()).sum().backward()


def test_a_checkpoint_may_write_to_what_a_module_or_a_closure_holds():
    def make():
        torch.manual_seed(0)
        total = torch.zeros(())

        def body(m, x):
            total.add_(1), m.steps.add_(1)
            return m.a(x).relu()

        return Model(
            lambda m, x: checkpoint(body, m, x, use_reentrant=False), steps=torch.zeros(())
        ).double()

    assert_same_step(make(), torch.compile(make(), backend=BACKEND))


def test_a_checkpoints_policy_names_torchs_op():
    saved = [torch.ops.aten.native_batch_norm.default, torch.ops.aten.convolution.default]
    contexts = partial(create_selective_checkpoint_contexts, saved)

    def code(m, x):
        body = lambda x: m.a(m.conv(x)).relu()  # noqa: E731
        return checkpoint(body, x, use_reentrant=False, context_fn=contexts)

    assert_same_step(*compiled_pair(Model(code)))


def test_a_checkpoints_second_run_stops_before_a_norm_that_keeps_nothing():
    def code(m, x):
        return checkpoint(lambda x: m.conv(x) + m.plain(x), x.detach(), use_reentrant=False)

    assert_same_step(*compiled_pair(Model(code, plain=norm(affine=False))))


def test_the_added_tensor_is_made_in_inference_mode():
    def code(m, x):
        with torch.inference_mode():
            side = m.conv(x)
        return F.silu(m.a(x) + side)

    assert_same_step(*compiled_pair(Model(code)))


@pytest.mark.parametrize("route", ["backend", "convert"])
@pytest.mark.parametrize("shape", [(3, 5, 5, 1), (3, 1, 1, 4)])
@pytest.mark.parametrize("make", [nn.BatchNorm2d, lambda _: nn.LocalResponseNorm(3)])
def test_an_input_that_is_in_both_layouts(route, shape, make):
    x = batch(shape).permute(0, 3, 1, 2)
    original, compiled = compiled_pair(nn.Sequential(make(x.shape[1])))
    model = compiled if route == "backend" else convert(copy.deepcopy(original))
    assert model(x).stride() == original(x).stride()


def outcome(call, *args):
    try:
        return call(*copy.deepcopy(args))
    except Exception:
        return None


@pytest.mark.parametrize(
    ("shape", "dtypes", "options"),
    [
        ((0,), "ddd", {}),
        ((0, 4), "ddd", {}),
        ((3, 4), "ddd", {"eps": math.inf}),
        ((3, 4), "ddd", {"eps": math.nan}),
        ((3, 4), "ddd", {"momentum": math.inf}),
        ((3, 4), "ddd", {"momentum": None}),
        ((3, 4), "dff", {}),
        ((3, 4), "ddf", {}),
        ((3, 4), "fdd", {}),
        ((3, 4), "bbf", {}),
        ((3, 4), "bff", {}),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_it_runs_and_refuses_what_stock_does(shape, dtypes, options, training):
    def function(x, weight, mean, variance):
        return F.batch_norm(x, mean, variance, weight, weight, training, **options), mean

    kinds = {"d": torch.float64, "f": torch.float32, "b": torch.bfloat16}
    of_x, of_weight, of_statistics = (kinds[letter] for letter in dtypes)
    args = torch.randn(shape, dtype=of_x), torch.rand(4, dtype=of_weight)
    args += (*torch.rand(2, 4, dtype=of_statistics).unbind(),)
    args = [arg.clone() for arg in args]
    actual = outcome(torch.compile(function, backend=BACKEND), *args)
    torch.testing.assert_close(actual, outcome(function, *args), equal_nan=True)


@pytest.mark.filterwarnings("ignore:torch_lrn_bn runs a graph unfused")
def test_inductor_takes_options_as_by_its_own_name_and_layers_that_become_shared():
    original, compiled = compiled_pair(Model(two_norms), INDUCTOR, options={"max-autotune": False})
    assert_same_step(original, compiled)
    original.b, compiled._orig_mod.b = original.a, compiled.a
    assert_same_step(original, compiled)
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        compiled_pair(Model(lambda m, x: m.a(x)), INDUCTOR, options={"no-such": 1})[1](batch())


@pytest.mark.parametrize("given", [{"mode": "reduce-overhead"}, {"options": {"max-autotune": 1}}])
def test_the_plain_backend_names_the_one_that_has_modes(given):
    with pytest.raises(RuntimeError, match=f'use backend="{INDUCTOR}"'):
        compiled_pair(Model(two_norms), **given)[1](batch())


def test_the_work_grows_in_step_with_the_norms_of_a_sum():
    def calls_to_rewrite(count):
        calls = []

        def backend(module, inputs):
            sys.setprofile(lambda *_: calls.append(None))
            try:
                return _backend.without_codegen(module, inputs)
            finally:
                sys.setprofile(None)

        branches = nn.ModuleList(norm() for _ in range(count))
        model = Model(lambda m, x: sum(bn(x) for bn in m.branches), branches=branches)
        torch.compiler.reset()
        assert_same_step(*compiled_pair(model, backend))
        assert fused() == ["add"] * (count - 1)
        return len(calls)

    assert calls_to_rewrite(60) < 7 * calls_to_rewrite(10)
