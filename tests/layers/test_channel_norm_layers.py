"""FusedLayerNorm, FusedRMSNorm and GlobalResponseNorm."""

import copy
import io
import pickle

import pytest
import reference
import torch
from equivalence import convert, fused_calls
from torch import nn
from torch.testing import assert_close

import torch_lrn_bn as tlb

LAYERS = {
    "layer": lambda **options: tlb.nn.FusedLayerNorm(4, activation="gelu", **options),
    "rms": lambda **options: tlb.nn.FusedRMSNorm(4, bias=True, activation="silu", **options),
    "response": lambda **options: tlb.nn.GlobalResponseNorm(4, **options),
}
each_kind = pytest.mark.parametrize("kind", LAYERS)


def make(kind, **options):
    layer = LAYERS[kind](**options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def step(model, x, call=None):
    y = (model if call is None else call)(x := x.clone().requires_grad_())
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


@each_kind
@pytest.mark.parametrize(("data_format", "dim"), [("NCHW", 1), ("nhwc", -1)])
@pytest.mark.parametrize("shape", [(3, 4), (2, 4, 3, 4), (2, 4, 2, 3, 4)])
def test_a_layer_and_what_it_reverts_to_compute_the_formula(kind, data_format, dim, shape):
    layer, x = make(kind, data_format=data_format).double(), torch.randn(shape).double()
    settings = (layer.weight, layer.bias, layer.eps, dim, layer.activation)
    expected = step(layer, x, lambda x: reference.channel_norm(kind, x, *settings))
    assert_close(step(layer, x), expected)
    reverted = tlb.revert(copy.deepcopy(layer))
    assert b"torch_lrn_bn" not in pickle.dumps(reverted)
    assert list(reverted.state_dict()) == ["weight", "bias"]
    assert_close(step(pickle.loads(pickle.dumps(reverted)), x), expected)


def test_the_defaults_and_keys_are_those_of_torchs_layers():
    x = torch.randn(3, 4)
    for ours, stock in (
        (tlb.nn.FusedLayerNorm(4), nn.LayerNorm(4)),
        (tlb.nn.FusedRMSNorm(4), nn.RMSNorm(4, 1e-6)),
    ):
        assert_close(ours.state_dict(), stock.state_dict())
        assert_close(ours(x), stock(x))
    assert torch.equal(tlb.nn.GlobalResponseNorm(4)(x), x)
    assert not list(tlb.nn.FusedRMSNorm(4, affine=False, bias=True).parameters())


@each_kind
def test_backward_keeps_only_x(kind):
    y = make(kind)(x := torch.randn(2, 4, 5, 5, requires_grad=True))
    kept = [t for t in y.grad_fn.saved_tensors if t is not None and t.numel() > 4]
    assert [t.data_ptr() for t in kept] == [x.data_ptr()]


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_step_of_the_optimizer_before_backward_leaves_the_true_gradient(kind):
    layer, x = make(kind), torch.randn(2, 4, 3, requires_grad=True)
    expected, y = step(layer, x)[1], layer(x)
    for parameter in layer.parameters():
        parameter.data.add_(1)
    assert_close(torch.autograd.grad(y.sin().sum(), x)[0], expected)


@each_kind
def test_save_memory_drops_the_output(kind):
    model, x = nn.Sequential(make(kind), nn.Conv2d(4, 4, 3)), torch.randn(2, 4, 16, 16)
    expected = step(model, x)
    with tlb.save_memory() as saved:
        actual = step(model, x)
    assert saved.bytes == x.nbytes
    assert_close(actual, expected, rtol=0, atol=0)


def test_convert_and_the_backend_fuse_an_activation_but_no_add():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = tlb.nn.FusedLayerNorm(4), tlb.nn.FusedRMSNorm(4)
            self.third = make("response")

        def forward(self, x):
            x = torch.relu(self.second(torch.relu(self.first(x)) * 2) + x)
            return torch.relu(self.third(x)) * 2

    model, x = Model(), torch.randn(2, 4, 3, 3)
    expected = step(model, x)
    torch.compiler.reset()
    tlb.backend_report(clear=True)
    assert_close(step(model, x, torch.compile(model, backend="torch_lrn_bn")), expected)
    assert_close(step(convert(model), x), expected)
    assert fused_calls(model, x) == ["relu"]
    assert tlb.conversion_report(model).fused == tlb.backend_report().fused == ["first"]


@each_kind
def test_export_and_its_decomposition(kind):
    model, x = nn.Sequential(make(kind)), torch.randn(2, 4, 3, 5)
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    program = torch.export.load(file)
    plain = program.run_decompositions(tlb.decompositions())
    assert (
        "torch_lrn_bn" in program.graph_module.code
        and "torch_lrn_bn" not in plain.graph_module.code
    )
    for each in program, plain:
        assert_close(each.module()(x), model(x))


@each_kind
def test_onnx(kind):
    import onnxruntime

    model, x = nn.Sequential(make(kind)).eval(), torch.randn(2, 4, 3, 5)
    proto = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (y,) = session.run(None, {proto.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tlb.nn.FusedLayerNorm(4, eps=-1), ValueError, "eps must be"),
        (lambda: tlb.nn.FusedRMSNorm(4, activation="tanh"), ValueError, "activation must be"),
        (lambda: tlb.nn.FusedRMSNorm(4, negative_slope=0.2), ValueError, "needs activation"),
        (lambda: tlb.nn.GlobalResponseNorm(4, data_format="CHWN"), ValueError, "data_format"),
        (lambda: tlb.nn.FusedLayerNorm(4, negative_slope=nn.PReLU().weight), TypeError, "no PReLU"),
        (
            lambda: tlb.nn.FusedLayerNorm(4, affine=False)(torch.ones(2, 3, 4)),
            RuntimeError,
            "num_channels",
        ),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
