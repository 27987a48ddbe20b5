"""torch.compile. The eager layers, which other tests hold against the formulas, are the measure."""

import pytest
import reference
import torch
from small_network import assert_same_step, images, step, twins
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change to a fake kernel or a backward pass.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def test_inductor_with_dynamic_shapes():
    network, eager = twins()
    network.fused.momentum = eager.fused.momentum = None
    # With a convolution in it, Inductor recompiles even a stock network for each image size.
    network.conv = eager.conv = torch.nn.Softsign()
    compiled = torch.compile(network, fullgraph=True, dynamic=True)
    assert_same_step(compiled, eager, images(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, size in (6, 7), (2, 9):
            assert_same_step(compiled, eager, images(batch, size))
    assert network.fused.num_batches_tracked == 3
    assert_same_step(compiled.eval(), eager.eval(), images())


def test_inductor_trains_with_a_convolution():
    network, eager = twins()
    assert_same_step(torch.compile(network, fullgraph=True), eager, images())


def test_inductor_with_channels_last_autocast_and_a_frozen_layer():
    network, eager = (model.float() for model in twins())
    x = images().float().contiguous(memory_format=torch.channels_last)
    for model in network, eager:
        model.fused.freeze()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_close(torch.compile(network, fullgraph=True)(x), eager(x), rtol=2e-2, atol=2e-2)
    assert_close(network.plain.state_dict(), eager.plain.state_dict())
    assert network.fused.num_batches_tracked == 0


def test_layer_called_twice_and_on_an_empty_batch():
    layer = tlb.nn.FusedBatchNorm(1, momentum=None)
    compiled = torch.compile(lambda x: (layer(x), layer(x + 10)), fullgraph=True)
    compiled(torch.empty(0, 1))
    compiled(torch.tensor([[9.0], [11.0]]))
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (15, 2)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compiled_part", ["inside", "outside"])
def test_checkpointing_counts_a_batch_once(compiled_part, use_reentrant):
    def compile_if(part, function):
        return torch.compile(function, fullgraph=True) if part == compiled_part else function

    layer = tlb.nn.FusedBatchNorm(1, activation="relu")
    inner = compile_if("inside", layer)
    outer = compile_if("outside", lambda x: checkpoint(inner, x, use_reentrant=use_reentrant))
    for mean, count in (1.0, 1), (1.9, 2):
        outer(torch.tensor([[9.0], [11.0]], requires_grad=True)).sum().backward()
        assert layer.running_mean.item() == pytest.approx(mean)
        assert layer.num_batches_tracked == count
        assert layer.bias.grad == count


def test_all_six_functions():
    def function(x, v):
        result = tlb.fused_batch_norm(x, v, v, v, v, exponential_avg_factor=0.5)
        grads = tlb.fused_batch_norm_grad(x.cos(), x, v, *result[3:])
        y = tlb.lrn(result.y, 1)
        dx = tlb.relu_grad(tlb.lrn_grad(grads.x_backprop, result.y, y, 1), x)
        return tlb.relu(y) + dx + result.batch_variance + grads.scale_backprop

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in [(5, 3), 3]]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    actual, expected = compiled(*inputs), function(*inputs)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (actual, expected)))


def test_function_classes():
    def function(x, v):
        y = tlb.LRNFunction.apply(x, 1, 1.0, 1.0, 0.5, -1, None)
        y = tlb.FusedBatchNormFunction.apply(y, v, -v, None, None, 1e-4, 1, True, 1.0, None, 0)[0]
        return tlb.ReluFunction.apply(y)

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in [(5, 3), 3]]
    actual = torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    expected = reference.batch_norm(reference.lrn(inputs[0], 1), inputs[1], -inputs[1]).relu()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (actual, expected)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.vmap(torch.func.grad(f)),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    ],
    ids=["per-sample-grad", "jvp"],
)
def test_transforms_inside_the_compiled_code(transform):
    v, x = torch.randn(3, dtype=torch.float64), torch.randn(2, 5, 3, dtype=torch.float64)

    def ours(x):
        return tlb.lrn(tlb.fused_batch_norm(x, v, v, activation="relu").y).sin().sum()

    def formula(x):
        return reference.lrn(reference.batch_norm(x, v, v, activation="relu")).sin().sum()

    compiled = torch.compile(transform(ours), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), transform(formula)(x))


def test_compiled_autograd():
    network, eager = twins()
    x = images()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        actual = step(network, x)
    assert_close(actual, step(eager, x))


def test_a_stock_model_that_slices_its_layers_is_still_one_graph():
    """A slice registers modules, and so runs the hook that the first fused layer installs."""

    class Sliced(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([torch.nn.Tanh(), torch.nn.Softsign()])

        def forward(self, x):
            for layer in self.layers[1:]:
                x = layer(x)
            return torch.nn.Sequential(*self.layers)[:1](x)

    tlb.nn.FusedBatchNorm(3, activation="relu")
    model, x = Sliced(), torch.randn(4)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
