"""Exports with both of torch's exporters, and runs the result on ONNX Runtime."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_lrn_bn
from torch_lrn_bn import nn as ours

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Cases(nn.Module):
    """Many calls in one graph, because an export takes seconds whatever its size."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
        for layer in self.layers.modules():
            if getattr(layer, "running_var", None) is not None:
                for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
                    nn.init.uniform_(tensor, 0.5, 2)
        self.eval()

    def forward(self, *inputs):
        results = [function(x) for function, x in zip(self.functions, inputs, strict=True)]
        return tuple(tree_leaves(results))


def export(model, inputs, dynamo):
    """With a dynamic batch axis."""
    if dynamo:
        shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
        return torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False).model_proto
    file, axes = io.BytesIO(), {f"x{index}": {0: "batch"} for index in range(len(inputs))}
    torch.onnx.export(model, inputs, file, dynamo=False, input_names=[*axes], dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def assert_runs_alike(proto, model, inputs):
    """Returns the types of the graph's nodes."""
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
    actual = [torch.tensor(y) for y in session.run(None, feeds)]
    for index, (y, expected) in enumerate(zip(actual, model(*inputs), strict=True)):
        tolerance = {torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-7}[y.dtype]
        torch.testing.assert_close(
            y, expected, rtol=tolerance, atol=tolerance, msg=lambda text, i=index: f"{i}: {text}"
        )
    return [node.op_type for node in proto.graph.node]


def check(cases, dynamo):
    """Takes (function, shape without the batch axis[, dtype]), and runs another batch size."""
    model = Cases(*(case[0] for case in cases))
    first, second = (
        tuple(3 * torch.randn(size, *shape).to(*dtype) for _, shape, *dtype in cases)
        for size in (2, 3)
    )
    return assert_runs_alike(export(model, first, dynamo), model, second)


@both_exporters
def test_lrn_that_the_runtime_accepts_is_one_node(dynamo):
    cases = [
        (ours.LocalResponseNorm(5, 0.1, 0.75, 2.0), (7, 3, 4)),
        (ours.LocalResponseNorm(3, 0.1), (7, 3)),
        (ours.LRN.from_onnx(3, 0.2), (7, 2, 3, 2)),
        (ours.LRN(1), (7,)),
        (ours.LRN(7), (7, 3, 2)),
        (ours.LRN(0), (7, 3, 2), torch.float16),
        (torch_lrn_bn.lrn, (3, 2, 9)),
    ]
    assert check(cases, dynamo).count("LRN") == len(cases)


@both_exporters
def test_lrn_that_the_runtime_refuses_still_runs(dynamo):
    cases = [
        (ours.LocalResponseNorm(2, 0.5), (7, 3, 4)),
        (ours.LRN.from_onnx(6, 0.5), (7, 3)),
        (ours.LRN(3, beta=-0.3, data_format="NHWC"), (2, 3, 9)),
        (ours.LRN(0, beta=0.0), (5,)),
        # The CUDA provider's limits.
        (ours.LRN(8), (20, 3, 2)),
        (ours.LRN(10**9), (7, 3, 2)),
        (ours.LRN(1, bias=9e-6), (5, 2)),
        (ours.LRN(1, beta=0.009), (5, 2)),
        (ours.LRN(1, bias=2.0, alpha=0.0), (5, 2, 2)),
        (ours.LRN(5, alpha=0.1), (4, 2, 2), torch.float64),
    ]
    assert "LRN" not in check(cases, dynamo)


class WithSideInput(ours.FusedBatchNorm):
    def forward(self, x):
        return super().forward(x, x.flip(1))


@both_exporters
def test_batch_norm_layers(dynamo):
    cases = [
        (WithSideInput(4, activation="relu"), (4, 3, 2)),
        (WithSideInput(4, data_format="NHWC", activation="relu6").double(), (3, 4), torch.float64),
        (ours.FusedBatchNorm(4, eps=0, affine=False), (4,)),
        (ours.BatchNorm3d(4).half(), (4, 2, 3, 2), torch.float16),
        (ours.BatchNorm1d(4, track_running_stats=False), (4, 5)),
        (ours.SyncBatchNorm(4), (4, 5)),
    ]
    nodes = check([*cases, (ours.ReLU(), (3,))], dynamo)
    assert nodes.count("BatchNormalization") == len(cases)
    assert nodes.count("Relu") >= 2
    assert "Add" in nodes


@both_exporters
def test_functions(dynamo):
    scale, offset, mean, variance = (torch.rand(4) + 0.5 for _ in range(4))
    vectors = scale, offset, mean, variance
    functions = [
        lambda x: torch_lrn_bn.fused_batch_norm(x, *vectors, exponential_avg_factor=0.25),
        lambda x: torch_lrn_bn.fused_batch_norm(x, *vectors, is_training=False, side_input=x).y,
        lambda x: torch_lrn_bn.fused_batch_norm_grad(x.cos(), x, scale, mean, variance),
        lambda x: torch_lrn_bn.lrn_grad(x.cos(), x, x.sin(), 1),
        lambda x: torch_lrn_bn.relu_grad(x.cos(), x),
    ]
    check([(function, (3, 4)) for function in functions], dynamo)


@both_exporters
def test_group_norm_instance_norm_and_prelu(dynamo):
    leaky = {"activation": "leaky_relu", "negative_slope": nn.Parameter(torch.randn(4))}
    stock = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.InstanceNorm2d(4), nn.PReLU(4))
    cases = [
        (ours.FusedGroupNorm(2, 4, activation="silu"), (4, 3, 2)),
        (ours.FusedGroupNorm(4, 4, data_format="NHWC", **leaky).half(), (5, 4), torch.float16),
        (ours.FusedBatchNorm(4, **{**leaky, "negative_slope": nn.Parameter(-torch.ones(1))}), (4,)),
        (lambda x: torch_lrn_bn.fused_group_norm(x, 2, x[:, 0], x[:, 1], side_input=x), (3, 4)),
        (torch_lrn_bn.convert(stock, min_elements=0), (4, 3, 3)),
    ]
    assert "InstanceNormalization" in check(cases, dynamo)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.lrn, self.norm = nn.LocalResponseNorm(3), nn.BatchNorm2d(4)

    def forward(self, x):
        return torch.relu(self.norm(self.lrn(x)) + x)


@both_exporters
def test_a_converted_model(dynamo):
    model = torch_lrn_bn.convert(Residual(), min_elements=0)
    assert check([(model, (4, 3, 3))], dynamo) == ["LRN", "BatchNormalization", "Add", "Relu"]


def test_an_exported_program_in_training_mode():
    model = Cases(torch_lrn_bn.convert(Residual(), min_elements=0)).train()
    model.layers[0].norm = ours.FusedBatchNorm(4)
    inputs = (torch.randn(2, 4, 3, 3),)
    program = torch.onnx.export(torch.export.export(model, inputs), verbose=False)
    assert model.layers[0].norm.num_batches_tracked == 0
    assert "LRN" in assert_runs_alike(program.model_proto, model, inputs)
