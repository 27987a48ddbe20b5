"""The functions' own part: signatures, strings, results, errors and the report."""

import inspect
import pickle
import subprocess
import sys

import pytest
import reference
import torch
from op_cases import CASES, ops
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_lrn_bn as tlb


@pytest.mark.parametrize(
    ("data_format", "dim"),
    [("NHWC", -1), ("ndhwc", -1), ("Nwc", -1), ("NCHW", 1), ("NCDHW", 1), ("ncw", 1)],
)
@pytest.mark.parametrize("rank", [2, 3, 6])
def test_data_format_names_an_axis_at_any_rank(data_format, dim, rank):
    x, ones = torch.randn([3] * rank, dtype=torch.float64), torch.ones(3)
    assert_close(tlb.lrn(x, 1, data_format=data_format), reference.lrn(x, 1, dim=dim))
    y = tlb.fused_batch_norm(x, ones, ones, data_format=data_format).y
    assert_close(y, reference.batch_norm(x, ones, ones, dim=dim))


@pytest.mark.parametrize("data_format", ["NHCW", "channels_last", "", None, 1])
def test_bad_data_format(data_format):
    x, v = torch.ones(2, 3), torch.ones(3)
    for function, args in (
        (tlb.lrn, [x]),
        (tlb.lrn_grad, [x, x, x]),
        (tlb.fused_batch_norm, [x, v, v]),
        (tlb.fused_batch_norm_grad, [x, x, v, v, v]),
        (tlb.nn.LRN, []),
        (tlb.nn.FusedBatchNorm, [3]),
    ):
        with pytest.raises(ValueError, match=f"data_format must be NHWC.* got {data_format!r}"):
            function(*args, data_format=data_format)


@pytest.mark.parametrize("activation", ["mish", "", 1, torch.relu, ["relu"]])
def test_bad_activation(activation):
    with pytest.raises(ValueError, match="activation must be one of None, 'relu', 'relu6'"):
        tlb.fused_batch_norm(torch.ones(2, 3), None, None, activation=activation)
    with pytest.raises(ValueError, match="activation must be"):
        tlb.nn.FusedBatchNorm(3, activation=activation)


@pytest.mark.parametrize("name", ["lrn", "lrn_grad", "fused_batch_norm", "fused_batch_norm_grad"])
def test_functions_and_ops_agree_on_names_and_defaults(name):
    schema = {a.name: a.default_value for a in getattr(ops, name).default._schema.arguments}
    for parameter in inspect.signature(getattr(tlb, name)).parameters.values():
        if parameter.name == "data_format":
            assert (parameter.default, schema["channel_dim"]) == ("NHWC", -1)
        elif parameter.default in (None, parameter.empty):
            assert not schema[parameter.name]
        else:
            assert parameter.default == schema[parameter.name]


def test_results_are_named_and_pickle_under_public_names():
    x, ones = torch.tensor([[9.0], [11.0]]), torch.ones(1)
    result = tlb.fused_batch_norm(x, ones, ones, ones, ones, 0, exponential_avg_factor=0.5)
    assert {name: value.flatten().tolist() for name, value in result._asdict().items()} == {
        "y": [0, 2],
        "batch_mean": [5.5],
        "batch_variance": [1.5],
        "reserve_space_1": [10],
        "reserve_space_2": [1],
    }
    grads = tlb.fused_batch_norm_grad(x, x, ones, *result[3:], epsilon=0)
    assert (grads.scale_backprop.item(), grads.offset_backprop.item()) == (2, 20)
    assert grads.x_backprop.tolist() == [[0], [0]]
    assert b"torch_lrn_bn._" not in pickle.dumps((result, grads))


def test_tensor_subclasses_keep_their_type():
    class Image(torch.Tensor):
        pass

    x = torch.randn(4, 3, requires_grad=True)
    y = tlb.nn.FusedBatchNorm(3)(tlb.lrn(x.as_subclass(Image)))
    assert type(y) is Image
    y.square().sum().backward()
    assert x.grad is not None


class FailingAllocation(TorchDispatchMode):
    """Fails as a native op does that cannot allocate."""

    def __init__(self, message="CUDA out of memory. Tried to allocate 2.00 GiB."):
        super().__init__()
        self.message = message

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_lrn_bn":
            raise RuntimeError(self.message)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("op", {case.op: None for case in CASES}, ids=str)
def test_running_out_of_gpu_memory_raises_torchs_error(op):
    case = next(case for case in CASES if case.op is op)
    for call, mode in (
        (case.call, torch.enable_grad),
        (case.call, torch.no_grad),
        (case.call, torch.inference_mode if case.function else torch.no_grad),
        (case.through_ops, torch.enable_grad),
        (case.through_ops, torch.no_grad),
    ):
        with mode(), FailingAllocation(), pytest.raises(torch.OutOfMemoryError, match="GiB"):
            call(*case.inputs())


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("layer", [tlb.nn.LRN(), tlb.nn.FusedBatchNorm(3), tlb.nn.ReLU()], ids=type)
def test_running_out_of_gpu_memory_in_backward(layer, create_graph):
    x = torch.randn(4, 3, requires_grad=True)
    loss = layer(x).sum()
    with FailingAllocation(), pytest.raises(torch.OutOfMemoryError):
        torch.autograd.grad(loss, x, create_graph=create_graph)


def test_other_errors_keep_their_type():
    with FailingAllocation("launch failed"), pytest.raises(RuntimeError) as caught:
        tlb.relu(torch.ones(1))
    assert caught.type is RuntimeError


def test_report_and_that_importing_leaves_the_compiler_unloaded():
    code = (
        "import runpy, sys; runpy.run_module('torch_lrn_bn', run_name='__main__');"
        "assert 'torch._dynamo' not in sys.modules and 'sympy' not in sys.modules"
    )
    report = subprocess.check_output([sys.executable, "-c", code], text=True)
    for fact in tlb.__version__, torch.__version__, tlb.instruction_sets()[0], "Threads:", "CUDA k":
        assert fact in report
