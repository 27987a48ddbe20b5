"""save_memory on a model or in compiled code, its count and its warning."""

import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from peaks import peak_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb

SHAPE, BLOCKS = (4, 8, 32, 32), 6
BYTES = 4 * torch.Size(SHAPE).numel()
SAVING = {"backend": "torch_lrn_bn", "options": {"save_memory": True}}
pytestmark = pytest.mark.filterwarnings("error:save_memory")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Network(nn.Sequential):
    def __init__(self, norm=lambda: nn.GroupNorm(2, 8), activation=nn.SiLU):
        blocks = [(nn.Conv2d(8, 8, 1), norm(), activation()) for _ in range(BLOCKS)]
        super().__init__(*sum(blocks, ()), nn.Conv2d(8, 8, 1))

    def forward(self, x):
        return super().forward(x)


def peak(call, x=None):
    x = torch.randn(SHAPE) if x is None else x
    call(x).sum().backward()
    return peak_bytes(lambda: call(x).sum().backward())


def converted(model=None, **options):
    return tlb.convert(model or Network(), min_elements=0, **options)


def assert_saves(call, x=None):
    assert peak(call, x) < peak(converted()) - (BLOCKS - 3) * BYTES


def test_the_count():
    model, x = converted(), torch.randn(SHAPE)
    with tlb.save_memory() as outer:
        model(x)
        with tlb.save_memory() as inner:
            y = model[1](model[0](x))
            y.sin().sum() + y[1:].cos().sum()
    assert (outer.bytes, inner.bytes) == ((BLOCKS + 1) * BYTES, BYTES)


COPIES = {
    "itself": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "converted again": lambda model: tlb.convert(model, min_elements=0),
    "compiled": lambda model: torch.compile(model, backend="torch_lrn_bn", fullgraph=True),
    "inlined": lambda model: torch.compile(
        lambda x: model(x), backend="torch_lrn_bn", fullgraph=True
    ),
}


@pytest.mark.parametrize("way", COPIES)
def test_convert_attaches_it(way):
    assert_saves(COPIES[way](converted(save_memory=True)))
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_revert_and_false_remove_it():
    model = converted(converted(save_memory=True), save_memory=True)
    assert b"torch_lrn_bn._" not in pickle.dumps(model)
    assert peak(converted(copy.deepcopy(model), save_memory=False)) == peak(converted())
    assert b"torch_lrn_bn" not in pickle.dumps(tlb.revert(model))


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_a_forward_that_raises_leaves_it_closed(error):
    def fail(*_):
        raise error

    model = converted(save_memory=True)
    with model[0].register_forward_hook(fail), pytest.raises(error):
        model(torch.randn(SHAPE))
    if error is KeyboardInterrupt:
        model(torch.randn(SHAPE))
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # which refuses any hooks


def test_an_attached_model_is_exported_and_infers_quietly():
    model, x = converted(save_memory=True), torch.randn(SHAPE)
    with torch.no_grad():
        for strict in True, False:
            program = torch.export.export(model, (x,), strict=strict)
            torch.testing.assert_close(program.module()(x), model(x))


def test_the_backends_option():
    assert_saves(model := torch.compile(Network(), **SAVING))
    assert_saves(copy.deepcopy(model))
    (model := Network()).compile(**SAVING)
    assert_saves(model)
    with pytest.raises(Exception, match='use backend="torch_lrn_bn"'):
        torch.compile(Network(), **SAVING | {"backend": "torch_lrn_bn_inductor"})(
            torch.randn(SHAPE)
        )


def test_a_graph_without_norms_is_no_cause_to_warn():
    model = Network()

    def forward(x):
        x = model[0](x).sin()
        torch._dynamo.graph_break()
        return model(x)

    assert peak(torch.compile(forward, **SAVING)) < peak(forward) - BLOCKS * BYTES


@pytest.mark.parametrize("breaks", ["nowhere", "inside", "after"])
def test_a_with_inside_compiled_code(breaks):
    model, counts = Network(), []

    def training_step(x):
        with tlb.save_memory() as saved:
            y = model(x)
            if breaks == "inside":
                torch._dynamo.graph_break()
        if breaks == "after":
            counts.append(saved.bytes)
        return y

    assert_saves(
        torch.compile(training_step, backend="torch_lrn_bn", fullgraph=breaks == "nowhere")
    )
    assert counts in ([], [BLOCKS * BYTES] * 2)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("norm", [lambda: nn.InstanceNorm2d(8), lambda: nn.BatchNorm2d(8)])
@pytest.mark.parametrize("min_elements", [0, None])
def test_a_subclass_saves_what_a_plain_tensor_does(norm, min_elements):
    model = tlb.convert(
        Network(norm, nn.SiLU if min_elements == 0 else nn.Identity), min_elements=min_elements
    )
    x, results = torch.randn(SHAPE), []
    for each in x, x.as_subclass(Tagged):
        with tlb.save_memory() as saved:
            y = model(each)
        assert type(y) is type(each) and saved.bytes == BLOCKS * BYTES
        results.append(
            torch.autograd.grad(y.as_subclass(torch.Tensor).square().sum(), model[0].weight)
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)


def in_a_with(model):
    def call(x):
        with tlb.save_memory():
            return model(x)

    return call


def checkpointed(model):
    return lambda x: checkpoint(model, x, use_reentrant=False).sin()


CAUSES = {
    "no norm ran": lambda: in_a_with(Network()),
    "no norm ran on": lambda: torch.compile(nn.Sequential(nn.Conv2d(8, 8, 1)), **SAVING),
    "outside Inductor": lambda: torch.compile(converted(save_memory=True), backend="aot_eager"),
    "in a checkpoint": lambda: in_a_with(checkpointed(converted())),
    "other hooks": lambda: checkpointed(converted(save_memory=True)),
    "overwritten": lambda: converted(
        Network(activation=lambda: nn.ELU(inplace=True)), save_memory=True
    ),
    "in compiled code": lambda: torch.compile(in_a_with(converted()), backend="aot_eager"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_it_warns_once_with_the_cause(cause):
    call, x = CAUSES[cause](), torch.randn(SHAPE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            call(x)
        assert not [warning for warning in caught if "save_memory" in str(warning.message)]
        for _ in range(3):
            call(x).sum().backward()
    (message,) = (str(w.message) for w in caught if "save_memory" in str(w.message))
    assert cause in message


def test_what_the_model_holds_is_not_computed_again():
    model, held = converted(), []
    for layer in list(model)[3::3]:
        layer.register_forward_pre_hook(lambda _, args: held.append(args[0].detach()))

    def step(call):
        call(x).sum().backward()
        held.clear()
        model.zero_grad()

    x, saving = torch.randn(SHAPE), tlb.save_memory()(model.__call__)
    assert peak_bytes(lambda: step(saving)) <= 1.02 * peak_bytes(lambda: step(model))
    loss = saving(x).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert not [event for event in profile.events() if "norm_output" in event.name]


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(2, 8)])
@pytest.mark.parametrize("route", ["convert", "backend"])
def test_a_gradient_penalty_peaks_no_higher_than_stocks(route, norm):
    def penalty(forward):
        def call(x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(forward(x).sum(), x, create_graph=True)[0].square()

        return peak(call)

    stock = Network(norm, lambda: nn.LeakyReLU(0.2, inplace=True))
    model = copy.deepcopy(stock)
    backend = {"backend": "torch_lrn_bn", "options": {"channels_last": False}}
    model = converted(model) if route == "convert" else torch.compile(model, **backend)
    assert penalty(tlb.save_memory()(model.__call__)) <= 1.02 * (plain := penalty(model))
    assert plain <= penalty(stock)


def test_a_norm_that_records_no_gradient_keeps_no_input():
    model, inputs = converted(), []
    model[-4].register_forward_hook(lambda m, _, y: inputs.append(weakref.ref(y.untyped_storage())))
    with tlb.save_memory(), torch.no_grad():
        model(torch.randn(SHAPE))
        assert inputs[0]() is None


def test_an_activation_in_place_saves_as_much_under_a_profiler():
    model, x = converted(Network(activation=lambda: nn.ReLU(inplace=True))), torch.randn(SHAPE)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    with torch.profiler.profile(record_shapes=True), tlb.save_memory() as saved:
        actual = torch.autograd.grad(model(x).sum(), model[0].weight)
    assert saved.bytes == BLOCKS * BYTES
    assert torch.equal(*actual, *expected)


def test_the_warning_names_frozen_norms():
    model = Network(lambda: nn.BatchNorm2d(8).requires_grad_(False), nn.ReLU).eval()
    with pytest.warns(UserWarning, match="frozen"), tlb.save_memory():
        converted(model)(torch.randn(SHAPE))


CHEAP = {
    "cat": (lambda y, x: torch.cat([y, x.cos()], 3), 2),
    "upsampling": (lambda y, x: F.interpolate(x.cos(), scale_factor=2, mode="bilinear"), 4),
    "padding": (lambda y, x: F.pad(y, (0, 32, 0, 0)), 2),
    "masking": (lambda y, x: y.masked_fill(x[:1, :1] > 0, 0.0), 1),
    "a gate": (lambda y, x: y * y.mean((2, 3), keepdim=True).sigmoid(), 2),
    "pooling": (lambda y, x: F.max_pool2d(y, 2), 1 + 2 / 4),
    "a sum that would keep as much": (lambda y, x: y + x.cos(), 0),
    "an operand that is overwritten": (
        lambda y, x: (torch.cat([y, h := x.cos()], 3), h.zero_())[0],
        0,
    ),
}


@pytest.mark.parametrize("name", CHEAP)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_backend_computes_cheap_ops_again(name, autocast):
    op, tensors = CHEAP[name]
    compiled = torch.compile(
        lambda x: op(F.silu(F.group_norm(x, 2)), x).sin(), backend="torch_lrn_bn"
    )
    x = torch.randn(SHAPE, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast), warnings.catch_warnings():
        warnings.simplefilter("error" if tensors else "ignore")
        expected = compiled(x).sum()
        with tlb.save_memory() as saved:
            loss = compiled(x).sum()
    assert saved.bytes == tensors * BYTES
    gradient = torch.autograd.grad(expected, x)
    for retains in True, False:
        assert torch.equal(*gradient, *torch.autograd.grad(loss, x, retain_graph=retains))


def test_a_parameter_whose_data_is_replaced_before_backward():
    def gradient(model):
        x = torch.linspace(-1, 1, BYTES // 4).view(SHAPE).requires_grad_()
        y = model(x)
        model[-1].weight.data = model[-1].weight.data * 2
        return torch.autograd.grad(y.sum(), x)[0]

    model = converted()
    saving = converted(copy.deepcopy(model), save_memory=True)
    assert torch.equal(gradient(saving), gradient(model))


def test_an_output_is_freed_without_the_cycle_collector():
    model = converted(nn.Sequential(converted(save_memory=True)), save_memory=True)
    model(torch.randn(SHAPE))
    gc.disable()
    try:
        output = weakref.ref(model(torch.randn(SHAPE)))
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error:the torch_lrn_bn backend")
def test_a_graph_break_in_a_helper_does_not_end_the_pass():
    def helper(x):
        torch._dynamo.graph_break()
        return x.sin()

    class Broken(Network):
        def forward(self, x):
            return super().forward(helper(x))

    assert_saves(torch.compile(Broken(), **SAVING), torch.randn(SHAPE, requires_grad=True))


def test_a_transform_in_a_compiled_function():
    gradient = torch.compile(lambda x: torch.func.grad(lambda t: t.sin().sum())(x), **SAVING)
    x = torch.randn(3)
    with pytest.warns(UserWarning, match="torch.func transform"):
        torch.testing.assert_close(gradient(x), x.cos())
    assert_saves(converted(save_memory=True))


@pytest.mark.torchscript
def test_torchscript():
    model, x = converted(nn.Sequential(*Network()), save_memory=True), torch.randn(SHAPE)
    torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))
    with pytest.raises(AttributeError, match="save_memory=False"):
        torch.jit.script(model)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Network()
        self.layers = nn.ModuleList(Network())

    def encode(self, x):
        return self.encoder(x)

    def forward(self, x):
        for conv, norm in zip(self.layers[:-1:3], self.layers[1::3], strict=True):
            x = F.silu(norm(conv(x)))
        return self.layers[-1](x)


@pytest.mark.parametrize("method", ["encode", "forward"])
@pytest.mark.parametrize("way", ["itself", "deepcopy", "pickle"])
def test_a_method_that_runs_no_hook_saves_too(method, way):
    stock = converted(Autoencoder())
    model = converted(copy.deepcopy(stock), save_memory=True)
    model, x = COPIES[way](model), torch.randn(SHAPE, requires_grad=True)
    assert_saves(getattr(model, method))
    gradients = [torch.autograd.grad(getattr(m, method)(x).sum(), x)[0] for m in (stock, model)]
    assert torch.equal(*gradients)


def test_the_warning_names_norms_that_need_no_gradient():
    model = converted(Network().requires_grad_(False))
    model[-1].requires_grad_()
    with pytest.warns(UserWarning, match="need no gradient"), tlb.save_memory():
        model(torch.randn(SHAPE))


def test_it_warns_where_it_saves_next_to_nothing():
    class Detector(Network):
        def forward(self, x):
            y = super().forward(x)
            return F.interpolate(y[:, :1, :8, :8].exp(), scale_factor=2).sin()

    model = Detector(lambda: nn.BatchNorm2d(8).requires_grad_(False), nn.ReLU).eval()
    with pytest.warns(UserWarning, match="saves nothing here but 4,096 of .* frozen"):
        torch.compile(model, **SAVING)(torch.randn(SHAPE))


def test_replicas_in_threads_run_their_own_layers_and_save_memory():
    """As `nn.DataParallel` makes and runs them, which needs GPUs."""
    model, x = converted(save_memory=True), torch.randn(SHAPE)

    def gradient(factor):
        replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
        for module, replica in replicas.items():
            replica._modules = {name: replicas[child] for name, child in module._modules.items()}
            for name, parameter in module._parameters.items():
                setattr(replica, name, parameter * factor)
        with tlb.save_memory() as saved:
            loss = replicas[model](x).square().sum()
        return saved.bytes, torch.autograd.grad(loss, model[0].weight)[0] / factor

    with ThreadPoolExecutor(2) as threads:
        for factor, (saved, actual) in zip((1, 2), threads.map(gradient, (1, 2)), strict=True):
            stock = Network()
            stock.load_state_dict({name: factor * v for name, v in model.state_dict().items()})
            (expected,) = torch.autograd.grad(stock(x).square().sum(), stock[0].weight)
            torch.testing.assert_close(
                actual, expected, rtol=1e-3, atol=1e-3 * expected.abs().max()
            )
            assert saved == BLOCKS * BYTES
