"""What the eager backward pass calls, keeps and returns."""

import gc
import weakref
from itertools import product

import pytest
import reference
import torch
from op_cases import CASES, every_case, flat, ops
from torch.testing import assert_close

import torch_lrn_bn as tlb


@every_case
def test_gradient_of_each_input_alone(case):
    inputs = case.inputs()
    weights = torch.randn_like(flat(case.formula(*inputs)))
    expected = torch.autograd.grad(
        flat(case.formula(*inputs)), inputs, weights, materialize_grads=True
    )
    for wanted, gradient in zip(inputs, expected, strict=True):
        result = flat(case.call(*(t if t is wanted else t.detach() for t in inputs)))
        assert_close(torch.autograd.grad(result, wanted, weights)[0], gradient)


FUNCTIONS = {
    ops.lrn: (tlb.LRNFunction, "lrn_grad"),
    ops.fused_batch_norm: (tlb.FusedBatchNormFunction, "fused_batch_norm_grad"),
    ops.fused_group_norm: (tlb.FusedGroupNormFunction, "fused_group_norm_grad"),
    ops.relu: (tlb.ReluFunction, "relu_grad"),
}


@pytest.mark.parametrize("op", FUNCTIONS, ids=str)
def test_backward_calls_the_explicit_grad_op(op):
    case = next(case for case in CASES if case.op is op)
    function, grad_op = FUNCTIONS[op]

    def through_apply(*tensors):
        result = function.apply(*case.op_args(*tensors))
        return result[0] if isinstance(result, tuple) else result

    for call in case.call, case.through_ops, through_apply:
        inputs = case.inputs()
        y = call(*inputs)
        assert_close(y, case.formula(*inputs))
        assert y.grad_fn.name() == f"{function.__name__}Backward"
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.sum().backward()
        assert f"torch_lrn_bn::{grad_op}" in {event.name for event in profile.events()}


def test_apply_takes_defaults_and_keywords():
    x = torch.randn(2, 8, 3, dtype=torch.float64, requires_grad=True)
    assert_close(tlb.LRNFunction.apply(x, channel_dim=1), reference.lrn(x, dim=1))


def test_a_subclass_keeps_its_own_backward():
    class Guided(tlb.ReluFunction):
        @staticmethod
        def backward(ctx, dy):
            return tlb.ReluFunction.backward(ctx, dy.clamp(min=0))

    x = torch.tensor([1.0, 1.0, -1.0], requires_grad=True)
    Guided.apply(x).backward(torch.tensor([2.0, -2.0, 2.0]))
    assert x.grad.tolist() == [2, 0, 0]


def full_size_saved(call, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = call(x)
    assert all(t.shape == x.shape or t.shape == (3,) for t in saved)
    names = {x.data_ptr(): "x", y.data_ptr(): "y"}
    return sorted(names.get(t.data_ptr(), "other") for t in saved if t.shape == x.shape)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("activation", "has_side", "expected"),
    [(None, False, "x"), ("relu", False, "x"), (None, True, "x"), ("relu6", True, "xy")],
)
def test_what_batch_norm_keeps(training, activation, has_side, expected):
    layer = tlb.nn.FusedBatchNorm(3, activation=activation).train(training)
    x = torch.randn(4, 3, 5, requires_grad=True)
    side = torch.randn(4, 3, 5, requires_grad=True) if has_side else None
    assert full_size_saved(lambda x: layer(x, side), x) == list(expected)


@pytest.mark.parametrize(
    ("call", "expected"),
    [(tlb.lrn, "x"), (ops.lrn, "x"), (tlb.relu, "y")],
    ids=["lrn", "lrn op", "relu"],
)
def test_what_lrn_and_relu_keep(call, expected):
    assert full_size_saved(call, torch.randn(4, 3, requires_grad=True)) == [expected]


@pytest.mark.parametrize("call", [tlb.lrn, ops.lrn], ids=["function", "op"])
def test_the_graph_holds_no_tensor_but_the_saved_ones(call):
    gc.disable()
    try:
        x = torch.randn(4, 3, requires_grad=True) * 2
        y = call(x)
        loss, x_alive, y_alive = y.sum(), weakref.ref(x), weakref.ref(y)
        del x, y
        assert y_alive() is None
        loss.backward()
        assert x_alive() is None
    finally:
        gc.enable()


def test_only_y_is_differentiable():
    x, *vectors = (torch.rand(shape, requires_grad=True) for shape in [(4, 3), *[(3,)] * 4])
    for training in True, False:
        result = tlb.fused_batch_norm(x, *vectors, is_training=training, exponential_avg_factor=0.5)
        assert [part.requires_grad for part in result] == [True, False, False, False, False]


def test_output_may_be_modified_in_place():
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    ones, dy = torch.ones(3), torch.randn(6, 3, dtype=torch.float64)
    ours = tlb.lrn(tlb.fused_batch_norm(x, ones, ones, activation="relu").y.mul_(2)).relu_()
    formula = reference.lrn(reference.batch_norm(x, ones, ones, activation="relu") * 2).relu()
    assert_close(torch.autograd.grad(ours, x, dy), torch.autograd.grad(formula, x, dy))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_gradients_have_their_inputs_dtypes(training, create_graph):
    for dtypes in product([torch.bfloat16, torch.float32], repeat=3):
        x = torch.randn(5, 3, dtype=torch.bfloat16, requires_grad=True)
        vectors = [torch.rand(3).add(1).to(dtype).requires_grad_() for dtype in dtypes + dtypes[:1]]
        inputs = [x, *(vectors[:2] if training else vectors)]
        dy = torch.randn_like(x)
        y = tlb.fused_batch_norm(*inputs, is_training=training).y
        actual = torch.autograd.grad(y, inputs, dy, create_graph=create_graph)
        formula = reference.batch_norm(*(tensor.double() for tensor in inputs))
        expected = torch.autograd.grad(formula, inputs, dy.double())
        assert_close(actual, expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("has_side", [False, True])
def test_fused_activation_masks_an_infinite_gradient(has_side, create_graph):
    x = torch.tensor([[-1.0], [1.0], [7.0]], requires_grad=True)
    side = torch.zeros(3, 1) if has_side else None
    given = (torch.zeros(1), torch.ones(1), 0.0, "NHWC", False)
    y = tlb.fused_batch_norm(x, None, None, *given, side_input=side, activation="relu6").y
    dy = torch.tensor([[torch.inf], [2.0], [torch.nan]])
    (dx,) = torch.autograd.grad(y, x, dy, create_graph=create_graph)
    assert dx.flatten().tolist() == [0, 2, 0]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (2, 0)])
def test_empty_input_has_zero_derivatives_of_two_orders(shape):
    x = torch.randn(shape, requires_grad=True)
    scale = torch.ones(shape[-1], requires_grad=True)
    y = tlb.relu(tlb.lrn(tlb.fused_batch_norm(x, scale, scale, activation="relu").y))
    first = torch.autograd.grad(y.square().sum(), (x, scale), create_graph=True)
    second = torch.autograd.grad(flat(first).sum(), (x, scale))
    zeros = (torch.zeros_like(x), torch.zeros_like(scale))
    assert_close((first, second), (zeros, zeros))
