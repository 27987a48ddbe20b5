"""memory_budget: it holds, wastes little, and changes no bit."""

import contextlib
import copy
import gc
import random
import re
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peaks import peak_bytes
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb
from torch_lrn_bn._backend.memory import planner
from torch_lrn_bn._memory.budget import Budget, parse_budget

pytestmark = pytest.mark.filterwarnings("ignore:the torch_lrn_bn backend", "error:memory_budget")
WIDTH, SHAPE, MIB = 16, (4, 16, 32, 32), 2**20


def conv(**options):
    return nn.Conv2d(WIDTH, WIDTH, 3, padding=1, **options)


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y.relu_()


class Call(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.Sequential(*modules)

    def forward(self, x):
        return self.function(self.parts, x)


def unit(norm=nn.BatchNorm2d):
    return [conv(), norm(WIDTH), nn.ReLU(), conv(), norm(WIDTH)]


def frozen(width):
    layer = nn.BatchNorm2d(width).requires_grad_(False).eval()
    layer.train = lambda mode: None
    return layer


def convnext(parts, x):
    return x + 0.5 * parts[1:](parts[0](x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def broken(parts, x):
    y = parts[:3](x)
    torch._dynamo.graph_break()
    return (parts[3:](y) + x).relu()


@torch.compiler.disable
def uncompiled(parts, x):
    return parts(x).sin()


def u_shaped(parts, x):
    low = parts[3:5](F.max_pool2d(skip := parts[:3](x), 2)).relu()
    return parts[5](torch.cat([skip, F.interpolate(low, scale_factor=2)], 1))


def attention(parts, x):
    q = parts(x).flatten(2)[:, None, :, :256].mT
    return x + F.pad(F.scaled_dot_product_attention(q, q, q).mT, (0, 768)).reshape(x.shape)


def mlp():
    return [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)]


BLOCKS = {
    "residual": lambda: Residual(*unit()),
    "frozen": lambda: Residual(*unit(frozen)),
    "group norm": lambda: Residual(*unit(lambda width: nn.GroupNorm(4, width))),
    "convnext": lambda: Call(convnext, conv(groups=WIDTH), *mlp()),
    "dropout": lambda: Residual(*unit(), nn.SiLU(True), nn.Dropout(0.2), conv(), nn.Dropout2d()),
    "u-shaped": lambda: Call(u_shaped, *unit(), nn.Conv2d(2 * WIDTH, WIDTH, 1)),
    "lrn": lambda: nn.Sequential(conv(padding_mode="reflect"), nn.ELU(), nn.LocalResponseNorm(3)),
    "attention": lambda: Call(attention, *unit()),
    "graph breaks": lambda: Call(broken, *unit()),
    "uncompiled parts": lambda: nn.Sequential(
        Residual(*unit()), Residual(*unit()), Call(uncompiled, conv())
    ),
    "checkpoints": lambda: nn.Sequential(
        Residual(*unit()),
        Call(lambda parts, x: checkpoint(parts, x, use_reentrant=False), conv(), nn.Dropout(0.1)),
    ),
}


class Network(nn.Sequential):
    def __init__(self, block=BLOCKS["residual"], count=6):
        torch.manual_seed(0)
        super().__init__(*(block() for _ in range(count)), nn.Conv2d(WIDTH, 1, 1))

    def forward(self, x):
        return super().forward(x)


def compiled(model, budget, **settings):
    torch.compiler.reset()
    return torch.compile(
        model, backend="torch_lrn_bn", options={"memory_budget": budget}, **settings
    )


def step(call, x, autocast=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        y = call(x)
    y.float().square().mean().backward()
    return y.detach(), torch.rand(1)


def measure(model, call, x, autocast=False):
    """The peak of a second step, and all that two steps give."""
    state, results = copy.deepcopy(model.state_dict()), []
    model.zero_grad()
    results += step(call, x, autocast)
    results += [p.grad for p in model.parameters()]
    model.zero_grad()
    peak = peak_bytes(lambda: results.extend(step(call, x, autocast)))
    results += [*(p.grad for p in model.parameters()), *(b.clone() for b in model.buffers())]
    model.load_state_dict(state)
    return peak, results


def plan():
    return tlb.backend_report(clear=True).plans[-1]


@pytest.mark.parametrize(
    ("block", "autocast"),
    [*((name, False) for name in BLOCKS), ("group norm", True), ("convnext", True)],
)
def test_it_holds_wastes_little_and_changes_no_bit(block, autocast):
    model, x = Network(BLOCKS[block], 4), torch.randn(SHAPE)
    stock, _ = measure(model, model, x, autocast)
    _, expected = measure(model, compiled(model, None), x, autocast)
    peak, actual = measure(model, compiled(model, "least"), x, autocast)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    least = plan().peak
    assert peak <= least <= 1.2 * peak and least < 0.8 * stock
    for budget in least, (3 * least + stock) // 4:
        peak, actual = measure(model, compiled(model, budget), x, autocast)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert 0.8 * budget <= peak <= budget


@pytest.mark.parametrize("block", ["residual", "convnext", "graph breaks"])
@pytest.mark.parametrize("share", [0.7, 1.0])
def test_a_share_is_of_the_uncompiled_models_peak(block, share):
    model, x = Network(BLOCKS[block]), torch.randn(SHAPE)
    stock, _ = measure(model, model, x)
    assert measure(model, compiled(model, share), x)[0] <= share * stock
    assert 0.9 * share * stock <= plan().budget <= share * stock


@pytest.mark.parametrize("block", ["dropout", "graph breaks"])
def test_a_generous_budget_runs_the_same_ops_as_none(block):
    model, x, ops = Network(BLOCKS[block], 2), torch.randn(SHAPE), []
    for budget in None, "1 GiB":
        measure(model, call := compiled(model, budget), x)
        with torch.profiler.profile() as profile:
            step(call, x)
        ops.append(
            sorted(e.name for e in profile.events() if e.name.startswith(("aten", "torch_")))
        )
    assert ops[0] == ops[1]
    pattern = r"within 1024.0 MiB: a predicted peak of [\d.]+ MiB; 0.0 MiB saved; 0% of the forward"
    assert re.search(pattern, str(tlb.backend_report(clear=True)))


def test_the_report_counts_what_is_saved():
    model, x = Network(), torch.randn(SHAPE)
    with tlb.save_memory() as saved:
        compiled(model, "least")(x)
    assert (found := plan()).saved == saved.bytes > 0 and 0.5 < found.recomputed <= 2


@pytest.mark.parametrize("block", ["residual", "graph breaks"])
def test_it_holds_for_each_shape_and_plans_for_each_once(block, monkeypatch):
    model, plans, plan_within = Network(BLOCKS[block], 3), [], planner.plan_within
    monkeypatch.setattr(planner, "plan_within", lambda *a: plans.append(a) or plan_within(*a))
    call, counters = compiled(model, "5 MiB", dynamic=True), torch._dynamo.utils.counters["stats"]
    step(call, torch.randn(2, WIDTH, 24, 20))
    graphs = counters["unique_graphs"]
    for shape in [(5, WIDTH, 32, 36), (2, WIDTH, 24, 20), (6, WIDTH, 40, 28)] * 2:
        model.zero_grad()
        assert peak_bytes(partial(step, call, torch.randn(shape))) <= 5 * MIB
    assert (len(plans), counters["unique_graphs"]) == (3, graphs)


def test_calls_that_part_ways_both_keep_to_it():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.short, self.long = (
                nn.Sequential(*list(Network())[:-1]),
                Network(count=1),
                Network(),
            )

        def forward(self, x):
            y = self.first(x)
            return self.long(y) if x[0, 0, 0, 0].item() > 0 else self.short(y)

    model, x = Branching(), torch.rand(SHAPE)
    call = compiled(model, "5 MiB")
    for each in -x, x:
        step(call, each)
    for each in -x, x:
        model.zero_grad()
        assert peak_bytes(partial(step, call, each)) <= 5 * MIB


def test_a_budget_out_of_reach_names_the_least_and_changes_no_state():
    model, x = Network(BLOCKS["dropout"]), torch.randn(SHAPE)
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    with pytest.raises(RuntimeError, match=r"out of reach.* pass of \w+.* in \d") as error:
        compiled(model, "0.5 MiB")(x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    least = re.search(r"least is ([\d.]+) MiB", str(error.value))[1]
    assert measure(model, compiled(model, f"{least} MiB"), x)[0] <= float(least) * MIB


def test_with_several_graphs_that_comes_as_backward_begins():
    model = Network(BLOCKS["graph breaks"], 2)
    call = compiled(model, 0.05)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="out of reach"):
            step(call, torch.randn(SHAPE))
    assert all(parameter.grad is None for parameter in model[0].parameters())


def test_inference_needs_no_plan():
    model, x = Network().eval(), torch.randn(SHAPE)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, 1)(x), model(x))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("6 GiB", Budget(size=6 << 30)),
        (" 1.5gb\n", Budget(size=1_500_000_000)),
        ("512\N{NO-BREAK SPACE}MIB", Budget(size=512 << 20)),
        (".5 mb", Budget(size=500_000)),
        (10**9, Budget(size=10**9)),
        (1.0, Budget(share=1.0)),
        (" Least ", Budget()),
    ],
)
def test_the_forms(given, meant):
    assert parse_budget(given) == meant


@pytest.mark.parametrize(
    "given",
    ["6", "6 G", "0 GB", "-1 GB", "1,5 GB", "most", "", 0, -5, 0.0, 1.5, 6e9, True, torch.nan, [1]],
)
def test_a_malformed_budget_shows_the_forms(given):
    with pytest.raises(ValueError, match=r'"6 GiB".*0\.4.*"least", but got'):
        parse_budget(given)


def test_inductor_refuses_it():
    options = {"memory_budget": 0.5}
    with pytest.raises(Exception, match='use backend="torch_lrn_bn"'):
        torch.compile(torch.sin, backend="torch_lrn_bn_inductor", options=options)(torch.ones(2))


@pytest.mark.parametrize("block", ["dropout", "convnext", "u-shaped"])
def test_backward_twice_in_part_and_to_second_order(block):
    model, x, results = Network(BLOCKS[block], 3), torch.randn(SHAPE, requires_grad=True), []
    first, *_, last, _ = model.parameters()
    for budget in None, "least":
        torch.manual_seed(0)
        loss = compiled(model, budget)(x).square().mean()
        part = torch.autograd.grad(loss, last, retain_graph=True)
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append((part, dx, torch.autograd.grad(loss + dx.square().sum(), [x, first])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_chain_too_long_for_recursion():
    def chain(x):
        for _ in range(150):
            x = (x * 1.001).sin()
        return x

    x = torch.randn(64, 64, requires_grad=True)
    loss, expected = compiled(chain, "least")(x).sum(), torch.autograd.grad(chain(x).sum(), x)
    for retains in True, False:
        assert torch.equal(*torch.autograd.grad(loss, x, retain_graph=retains), *expected)


@pytest.mark.parametrize(
    "write",
    [lambda w: w.data.clamp_(-0.01, 0.01), lambda w: w.detach().mul_(2)],
    ids=["unseen", "seen"],
)
def test_a_weight_that_changes_before_backward_is_an_error(write):
    model = Network()
    loss = compiled(model, "least")(torch.randn(SHAPE)).sum()
    for block in list(model)[:-1]:
        write(block[0].weight)
    with pytest.raises(RuntimeError, match=r"does not see it|modified by an inplace"):
        loss.backward()


def test_vectors_that_change_before_backward_do_no_harm():
    original, x, results = Network(BLOCKS["frozen"]), torch.randn(SHAPE), []
    for budget in None, "least":
        loss = compiled(model := copy.deepcopy(original), budget)(x).square().sum()
        for block in list(model)[:-1]:
            for vector in block[0].bias, block[1].bias, block[1].running_mean:
                vector.data.add_(1)
        results.append(torch.autograd.grad(loss, model[0][0].weight))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("block", ["residual", "graph breaks"])
@pytest.mark.parametrize("goes_back", [False, True])
def test_nothing_waits_for_the_collector(block, goes_back):
    call = compiled(Network(BLOCKS[block], 2), "least")
    step(call, torch.randn(SHAPE))
    gc.disable()
    try:
        y = call(x := torch.randn(SHAPE))
        if goes_back:
            y.sum().backward()
        memories = [weakref.ref(t.untyped_storage()) for t in (x, y)]
        del x, y
        assert [memory() for memory in memories] == [None, None]
    finally:
        gc.enable()


def test_a_converted_model_and_one_of_this_packages_layers():
    model, x = tlb.convert(Network(), min_elements=0, save_memory=True), torch.randn(SHAPE)
    model[2].append(tlb.nn.FusedBatchNorm(WIDTH, activation="silu"))
    _, expected = measure(model, compiled(model, None), x)
    peak, actual = measure(model, compiled(model, "3 MiB"), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert peak <= 3 * MIB


def test_it_says_where_it_cannot_hold():
    call = compiled(Network(), "least")
    with (
        torch.autograd.graph.save_on_cpu(),
        pytest.warns(UserWarning, match="does not hold.*hooks"),
    ):
        call(torch.randn(SHAPE))


def gradients_without_and_with(options, function, backward=None, forward=contextlib.nullcontext):
    results = []
    for each in {}, options:
        torch.compiler.reset()
        torch.manual_seed(0)
        model, x = Network(lambda: Call(function, conv(), conv()), 3), torch.randn(SHAPE)
        with forward():
            y = torch.compile(model, backend="torch_lrn_bn", options=each)(x)
        backward = backward or (lambda y, w: torch.autograd.grad(y.square().sum(), w))
        results.append(backward(y, model[0].parts[0].weight))
    return results


def gate_in_place(parts, x):
    mask = ((h := parts[0](x).tanh()) > 0).float()
    mask *= h
    return mask + torch.full((), 0.3) * h


@torch.library.custom_op("budget_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, gradient: 2 * gradient)


def write_after_an_unknown_op(parts, x):
    other, doubled = ((h := parts[0](x)) + 1).sin().sin(), twice(h)
    h += other
    return h + doubled


def moving_teacher(parts, x):
    with torch.no_grad():
        target = parts[1](x)
        parts[1].weight.mul_(0.9)
    return (parts[0](x).sin() * target).sin()


either = pytest.mark.parametrize(
    "options", [{"memory_budget": "least"}, {"save_memory": True}], ids=str
)


@either
@pytest.mark.parametrize("function", [gate_in_place, write_after_an_unknown_op, moving_teacher])
@pytest.mark.filterwarnings("ignore:save_memory")
def test_writes_within_the_graph(options, function):
    torch.testing.assert_close(*gradients_without_and_with(options, function), rtol=0, atol=0)


def batched(y, weight):
    return torch.vmap(lambda v: torch.autograd.grad(y, weight, v)[0])(torch.ones(2, *y.shape))


def in_inference_mode(y, weight):
    loss = y.square().sum()
    with torch.inference_mode():
        return torch.autograd.grad(loss, weight)


@either
@pytest.mark.parametrize("backward", [batched, in_inference_mode])
@pytest.mark.filterwarnings("ignore")
def test_backward_in_another_mode(options, backward):
    results = gradients_without_and_with(options, gate_in_place, backward)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("forward", [partial(torch.backends.mkldnn.flags, False), default_float64])
@pytest.mark.filterwarnings("ignore")
def test_a_setting_that_covers_only_the_forward_pass(forward, monkeypatch):
    monkeypatch.setattr(torch.backends, "flags_frozen", lambda: True)  # as torch's test tools do

    def function(parts, x):
        return (parts(x).sin() * torch.full((WIDTH, 32, 32), 0.3)).sin().float()

    results = gradients_without_and_with({"memory_budget": "least"}, function, None, forward)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("is_inside", [False, True])
def test_it_counts_the_attention_kernel_that_is_chosen(is_inside):
    def slow_attention(parts, x):
        with sdpa_kernel(SDPBackend.MATH):
            return attention(parts, x)

    model = Network(lambda: Call(slow_attention if is_inside else attention, conv()), 2)
    step(compiled(model, "least"), x := torch.randn(SHAPE))
    with contextlib.nullcontext() if is_inside else sdpa_kernel(SDPBackend.MATH):
        assert measure(model, compiled(model, "least"), x)[0] <= plan().peak


def test_it_counts_an_output_argument_that_grows():
    def function(parts, x):
        grown = torch.cat([x.detach()] * 4, 1, out=torch.empty(0))
        return (parts(x)[:, None] * grown.view(4, 4, *SHAPE[1:])).sum(1)

    model = Network(lambda: Call(function, conv()), 3)
    assert measure(model, compiled(model, "least"), torch.randn(SHAPE))[0] <= plan().peak


def test_it_warns_of_sizes_that_depend_on_values():
    call = compiled(lambda x, n: x.repeat_interleave(n).sin().sum(), "least", fullgraph=True)
    with pytest.warns(UserWarning, match="memory_budget has to guess"):
        call(torch.randn(4, requires_grad=True), torch.tensor([1, 2, 3, 4]))


def test_planning_leaves_the_generators_to_other_threads(monkeypatch):
    model, seeds = Network(lambda: Call(lambda parts, x: parts(x).sinh(), conv()), 2), []
    monkeypatch.setattr("torch_lrn_bn._generators._spare_seed", lambda: seeds.append(0) or 0)
    monkeypatch.setattr(random, "seed", seeds.append)
    compiled(model, "least")(torch.zeros(3, WIDTH, 13, 15))
    assert not seeds


@torch.compiler.disable
def write_if_told(y):
    if WRITES:
        WRITES[0](y)


WRITES = []


def assign(y):
    y.data = y.data * 2


def passing_on(parts, x):
    write_if_told(y := parts[0](x))
    return parts[1](y).sin()


def saving_and_passing_on(parts, x):
    write_if_told(y := parts[0](x).relu())
    return parts[1](y).sin()


@pytest.mark.parametrize("writes_at_once", [True, False])
@pytest.mark.parametrize(
    ("function", "write"),
    [
        (passing_on, lambda y: y.data[0, 0].zero_()),
        (passing_on, lambda y: y.mul_(2)),
        (passing_on, lambda y: y.mul_(1)),
        (passing_on, assign),
        (saving_and_passing_on, lambda y: y.data[0, 0].zero_()),
        (saving_and_passing_on, assign),
    ],
)
def test_a_tensor_that_passes_between_graphs_is_computed_again_unless_it_was_written_to(
    function, write, writes_at_once, request
):
    request.addfinalizer(WRITES.clear)
    model, x, results = Network(lambda: Call(function, conv(), conv())), torch.randn(SHAPE), []
    for budget in None, "least":
        call = compiled(model, budget)
        WRITES.clear()
        if not writes_at_once:
            unwritten, _ = measure(model, call, x)
        WRITES.append(write)
        peak, result = measure(model, call, x)
        results.append(result)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert peak <= plan().peak
    assert writes_at_once or unwritten < 12 * x.nbytes  # as many pass between its graphs


@torch.compiler.disable
def written_and_raised(y):
    y.data[0].neg_()
    return y + 1


@torch.compiler.disable
def written_and_made_a_parameter(y):
    y.data[0].neg_()
    return nn.Parameter(y.detach())


@torch.compiler.disable
def offloaded(y):
    values = y.detach().clone()
    y.untyped_storage().resize_(0)
    return values


@torch.compiler.disable
def restore(y, values):
    y.untyped_storage().resize_(values.nbytes)
    y.data.copy_(values)


@torch.compiler.disable
def is_an_odd_step():
    return len(STEPS) % 2 == 1


STEPS = []


def writing_to_what_no_graph_takes(parts, x):
    return parts[1](written_and_raised(parts[0](x).tanh())).sin()


def writing_to_what_becomes_a_parameter(parts, x):
    z = (y := parts[0](x).tanh()) + 1
    return parts[1](written_and_made_a_parameter(y)).sin() + z


def writing_after_the_last_reader(parts, x):
    y = parts[0](x)
    torch._dynamo.graph_break()
    z = parts[1](y)
    written_and_raised(y)
    return z.sin()


def assigning_to_a_skip(parts, x):
    torch.compiler.disable(assign)(y := parts[0](x))
    z = parts[1](y).sin()
    torch._dynamo.graph_break()
    return parts[1](z).sin() + y


def offloading(parts, x):
    z = (y := parts[0](x).tanh()) + 1
    values = offloaded(y)
    z = parts[1](z + torch.zeros_like(y)).sin()
    restore(y, values)
    return z


def going_two_ways_by_turns(parts, x):
    y = parts[0](x).tanh()
    return parts[1](y + 1).sin() if is_an_odd_step() else parts[1](y).sin()


@pytest.mark.parametrize(
    "function",
    [
        writing_to_what_no_graph_takes,
        writing_to_what_becomes_a_parameter,
        writing_after_the_last_reader,
        assigning_to_a_skip,
        offloading,
        going_two_ways_by_turns,
    ],
)
def test_what_goes_on_between_graphs_changes_no_bit_and_is_planned_for(function, monkeypatch):
    model, x = Network(lambda: Call(function, conv(), conv()), 3), torch.randn(SHAPE)
    gradients = {None: [], "least": []}
    for budget, found in gradients.items():
        call = compiled(model, budget)
        STEPS.clear()
        for number in range(5):
            STEPS.append(number)
            model.zero_grad()
            is_settled = budget is not None and number > 2
            if is_settled:
                monkeypatch.setattr(planner, "plan_within", lambda *_: pytest.fail("planned again"))
            peak = peak_bytes(partial(step, call, x))
            assert not is_settled or peak <= plan().peak
            found.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients.values(), rtol=0, atol=0)


def test_a_write_is_planned_for_though_its_first_call_has_no_backward_pass(request):
    request.addfinalizer(WRITES.clear)
    model, x = Network(lambda: Call(passing_on, conv(), conv())), torch.randn(SHAPE)
    step(call := compiled(model, "least"), x)
    WRITES.append(lambda y: y.data.neg_())
    call(x)
    peak, _ = measure(model, call, x)
    assert peak <= plan().peak <= 1.2 * peak
