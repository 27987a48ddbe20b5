"""FusedGroupNorm, and the group and instance norm drop-ins against their namesakes."""

import copy
import io
import itertools
import pickle

import pytest
import reference
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import torch_lrn_bn as tlb

LAYERS = {
    "group": ("GroupNorm", (2, 4), {}),
    "plain group": ("GroupNorm", (4, 4), {"affine": False}),
    "instance": ("InstanceNorm2d", (4,), {}),
    "affine instance": ("InstanceNorm2d", (4,), {"affine": True}),
    "tracked instance": ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}),
    "unmoved instance": ("InstanceNorm2d", (4,), {"track_running_stats": True, "momentum": None}),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def twins(name, dtype=torch.float64):
    cls, args, options = LAYERS[name]
    ours, stock = (getattr(home, cls)(*args, **options).to(dtype) for home in (tlb.nn, torch.nn))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock))
    return ours, stock


def step(layer, x):
    y = layer(x := x.detach().requires_grad_())
    grads = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
    strides = [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]
    as_a_convolution_sees_it = y.dim() == 4 and torch._prims_common.suggest_memory_format(y)
    layout = (strides, as_a_convolution_sees_it == torch.channels_last)
    return y, layout, grads, copy.deepcopy(layer.state_dict())


def ops_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events()}


@each_layer
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (1, 4, 1, 6), (2, 4, 5, 1)])
def test_a_drop_in_in_every_order_of_axes_and_both_modes(name, shape):
    layers = twins(name)
    for order, training in itertools.product(itertools.permutations(range(4)), (True, False)):
        x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_()
        torch.testing.assert_close(*(step(layer.train(training), x) for layer in layers))
    ran = ops_run_by(lambda: layers[0].train()(x))
    assert (
        "torch_lrn_bn::fused_group_norm" in ran
        and not {"aten::group_norm", "aten::instance_norm"} & ran
    )


@pytest.mark.parametrize("name", ["instance", "tracked instance"])
def test_unbatched_input(name):
    x = torch.randn(4, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(*(step(layer, x) for layer in twins(name)))


@each_layer
@pytest.mark.parametrize(
    "x",
    [
        torch.ones(4),
        torch.ones(2, 5, 3, 3),
        torch.ones(1, 4, 1, 1),
        torch.ones(2, 4, 3, 3).long(),
        torch.ones(2, 4, 3, 3).double(),
        torch.ones(0, 4, 3, 3),
        torch.ones(2, 4, 3, 3, device="meta"),
    ],
    ids=lambda x: f"{x.shape}{x.dtype}{x.device}",
)
@pytest.mark.filterwarnings("ignore:input's size")
def test_unusual_input_ends_as_with_torchs(name, x):
    def outcome(layer):
        try:
            return layer(x).shape
        except (RuntimeError, ValueError, IndexError) as error:
            return type(error), str(error)

    ours, stock = twins(name, torch.float32)
    assert outcome(ours) == outcome(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), equal_nan=True)


@each_layer
def test_the_dtype_under_the_cpus_autocast(name):
    for dtype in torch.float32, torch.bfloat16:
        x = torch.randn(2, 4, 5, 5).to(dtype)
        with torch.autocast("cpu"):
            results = [layer(x) for layer in twins(name, torch.float32)]
        torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", list(LAYERS)[:4])
def test_cudas_autocast_gives_torchs_result(name, request):
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    cls, args, options = LAYERS[name]
    with FakeTensorMode():
        ours, stock = (
            getattr(home, cls)(*args, **options, device="cuda") for home in (tlb.nn, torch.nn)
        )
        x = torch.empty(
            2, 4, 5, 5, device="cuda", dtype=torch.float16, memory_format=torch.channels_last
        )
        torch.set_autocast_enabled("cuda", True)
        with torch.no_grad():
            y, expected = ours(x), stock(x)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())


def test_a_widened_call_keeps_only_16_bits_and_loses_nothing():
    """What CUDA's autocast asks for, on the CPU's kernels."""
    from torch_lrn_bn._ops.group_norm import GroupNorm
    from torch_lrn_bn._ops.norm.call import run
    from torch_lrn_bn._ops.norm.kind import NormCall
    from torch_lrn_bn._ops.norm.tail import Tail

    x, scale = torch.randn(2, 4, 9).half().requires_grad_(), torch.randn(4, requires_grad=True)
    y = run(
        NormCall(x, scale, None, GroupNorm(1e-5, 1, num_groups=2, widens=True), Tail(activation=4))
    )
    assert [t.dtype for t in y.grad_fn.saved_tensors if t is not None and t.dim() == 3] == [x.dtype]
    expected = F.silu(F.group_norm(x.float(), 2, scale))
    torch.testing.assert_close(
        *[(t, *torch.autograd.grad(t.sin().sum(), (x, scale))) for t in (y, expected)]
    )


@pytest.mark.parametrize("name", ["group", "affine instance"])
def test_what_torchs_does_not_keep_may_change_before_backward(name):
    results, x = [], torch.randn(2, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    for layer in twins(name):
        y = layer(x)
        with torch.no_grad():
            for parameter in [layer.bias] if name == "group" else layer.parameters():
                parameter.add_(1)
        results.append(torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]))
    torch.testing.assert_close(*results)


def reloaded(save, load, value):
    save(value, buffer := io.BytesIO())
    assert b"torch_lrn_bn::" not in buffer.getvalue()
    return load(io.BytesIO(buffer.getvalue()))


TOOLS = {
    "script": lambda m, x: reloaded(torch.jit.save, torch.jit.load, torch.jit.script(m)),
    "trace": lambda m, x: reloaded(torch.jit.save, torch.jit.load, torch.jit.trace(m, x)),
    "export": lambda m, x: reloaded(
        torch.export.save, torch.export.load, torch.export.export(m, (x,))
    ).module(),
    "fx": lambda m, x: torch.fx.symbolic_trace(m),
    "compile": lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True),
    "vmap": lambda m, x: lambda x: torch.vmap(m)(x[None])[0],
    "pickle": lambda m, x: pickle.loads(pickle.dumps(m)),
}


@pytest.mark.parametrize(
    "tool",
    [pytest.param(t, marks=[pytest.mark.torchscript] * (t in ("script", "trace"))) for t in TOOLS],
)
@pytest.mark.filterwarnings("ignore")
def test_a_converted_model_still_goes_through(tool):
    from other_libraries import GroupNormAct

    layers = [layer for name in LAYERS for layer in (twins(name)[1], torch.nn.PReLU().double())]
    stock = torch.nn.Sequential(*layers, GroupNormAct().double()).eval()
    model, x = tlb.convert(copy.deepcopy(stock), min_elements=0), torch.randn(2, 4, 3, 3).double()
    assert len(tlb.conversion_report(model).fused) == len(LAYERS) + 1
    torch.testing.assert_close(TOOLS[tool](model, x)(x), stock(x))


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "silu", "relu", "prelu"])
@pytest.mark.parametrize("has_side", [False, True])
def test_the_fused_layer_and_what_revert_makes_of_it(data_format, activation, has_side):
    dim, slopes = 1 if data_format == "NCHW" else -1, torch.nn.Parameter(torch.randn(4))
    options = {"activation": activation}
    if activation == "prelu":
        options = {"activation": "leaky_relu", "negative_slope": slopes}
    layer = tlb.nn.FusedGroupNorm(2, 4, data_format=data_format, **options).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    inputs = [torch.randn(3, 4, 2, 4).double().requires_grad_() for _ in range(1 + has_side)]
    z = reference.group_norm(inputs[0], 2, layer.weight, layer.bias, 1e-5, dim, *inputs[1:])
    expected = (
        reference.prelu(z, slopes, dim)
        if activation == "prelu"
        else reference.activate(z, activation)
    )
    leaves = [*inputs, *layer.parameters()]

    def results(y):
        return y, torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)

    torch.testing.assert_close(results(layer(*inputs)), results(expected))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled(*inputs)), results(expected))
    program = torch.export.export(layer, tuple(inputs)).run_decompositions(tlb.decompositions())
    assert "torch_lrn_bn" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*inputs), expected)
    reverted = tlb.revert(layer)
    assert b"torch_lrn_bn" not in pickle.dumps(reverted)
    torch.testing.assert_close(results(reverted(*inputs)), results(expected))


@pytest.mark.parametrize("activation", reference.NAMES)
def test_backward_keeps_only_the_input(activation):
    x, saved = torch.randn(2, 4, 5, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tlb.nn.FusedGroupNorm(2, 4, activation=activation)(x)
    assert [t.data_ptr() for t in saved if t.dim() > 2] == [x.data_ptr()]


def test_a_batch_norm_learns_its_slopes_unless_frozen():
    slopes = torch.nn.Parameter(torch.full((3,), 0.25))
    layer = tlb.nn.FusedBatchNorm(3, activation="leaky_relu", negative_slope=slopes)
    x = torch.randn(5, 3)
    expected = F.prelu(F.batch_norm(x, None, None, training=True), slopes)
    torch.testing.assert_close(
        *[torch.autograd.grad(y.sum(), slopes) for y in (layer(x), expected)]
    )
    assert "negative_slope" in layer.state_dict() and "3 learned" in repr(layer)
    assert not layer.freeze().requires_grad_()(x).requires_grad


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((3, 4), {}, "divisible"),
        ((0, 4), {}, "num_groups must be positive"),
        ((2, 4, -1.0), {}, "eps"),
        ((2, 4), {"activation": "tanh"}, "activation must be"),
        ((2, 4), {"negative_slope": torch.nn.Parameter(torch.ones(4))}, "leaky_relu"),
    ],
)
def test_bad_options(args, options, message):
    with pytest.raises(ValueError, match=message):
        tlb.nn.FusedGroupNorm(*args, **options)


def test_wrong_channels_without_parameters():
    with pytest.raises(RuntimeError, match="num_channels = 4"):
        tlb.nn.FusedGroupNorm(2, 4, affine=False)(torch.ones(2, 6, 4))
