"""torch.export, torch.fx, TorchScript and the meta device."""

import io

import pytest
import torch
from small_network import Network, assert_same_step, images, twins
from torch.testing import assert_close

import torch_lrn_bn as tlb


def saved_and_loaded(program, namespace):
    file = io.BytesIO()
    namespace.save(program, file)
    file.seek(0)
    return namespace.load(file)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_export_save_load_and_backward(training, strict):
    network, eager = (model.train(training) for model in twins(momentum=None))
    shapes = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(network, (images(),), dynamic_shapes=shapes, strict=strict)
    assert "torch_lrn_bn.fused_batch_norm" in str(program.graph)
    loaded = saved_and_loaded(program, torch.export).module()
    for batch in 2, 0, 7:
        assert_same_step(loaded, eager, images(batch))


def test_functionalized_export_still_updates_the_statistics():
    network, eager = twins()
    program, x = torch.export.export(network, (images(),)).run_decompositions().module(), images()
    assert_close(program(x), eager(x))
    assert_close(dict(program.named_buffers()), dict(eager.named_buffers()))


def test_symbolic_trace_follows_later_changes_of_mode():
    network, eager = twins()
    traced = torch.fx.symbolic_trace(network)
    for training in True, False, True:
        assert_same_step(traced.train(training), eager.train(training), images())


def test_symbolic_trace_runs_hooks_once():
    network, eager = twins()
    for model in network, eager:
        model.fused.register_forward_hook(lambda layer, args, y: y + 1)
    traced = torch.fx.symbolic_trace(network)
    assert_same_step(traced, eager, images())
    assert_same_step(traced.eval(), eager.eval(), images())


@pytest.mark.parametrize("name", ["fused", "lrn", "tail"])
def test_symbolic_trace_of_a_layer_alone(name):
    layer, eager = (getattr(model, name) for model in twins())
    traced, x = torch.fx.symbolic_trace(layer), images()
    for training in True, False, True:
        assert_close(traced.train(training)(x), eager.train(training)(x))
        assert_close(traced.state_dict(), eager.state_dict())


def test_a_batch_norm_drop_in_is_refused_alone_as_torchs_is():
    with pytest.raises(torch.fx.proxy.TraceError, match="Sequential"):
        torch.fx.symbolic_trace(twins()[0].plain)


def test_symbolic_trace_of_the_functions():
    def function(x, v):
        result = tlb.fused_batch_norm(tlb.lrn(x), v, v, side_input=x, activation="relu")
        grads = tlb.fused_batch_norm_grad(x, x, v, result.reserve_space_1, result.reserve_space_2)
        return tlb.relu_grad(tlb.lrn_grad(grads.x_backprop, x, x), tlb.relu(result.y))

    x, v = torch.randn(4, 3), torch.randn(3)
    assert torch.equal(torch.fx.symbolic_trace(function)(x, v), function(x, v))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.torchscript
def test_jit_trace(training):
    network, eager = (model.train(training) for model in twins())
    traced = saved_and_loaded(torch.jit.trace(network, images(), check_trace=False), torch.jit)
    traced.load_state_dict(eager.state_dict())
    for batch in 2, 7, 3:
        assert_same_step(traced, eager, images(batch))


def test_meta_device_and_materializing():
    with torch.device("meta"):
        network = Network().half()
        y = network(torch.empty(3, 4, 5, 6, dtype=torch.float16))
    y.sum().backward()
    assert (y.shape, y.dtype, y.device.type) == ((3, 5, 6, 4), torch.float16, "meta")
    assert network.fused.weight.grad.shape == (4,)
    network.to_empty(device="cpu").fused.reset_parameters()
    assert_close(network.fused.running_var, torch.ones(4))


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.torchscript
def test_jit_script_says_what_to_use_instead():
    network = Network()
    for layer in network.lrn, network.plain, network.fused, *network.tail:
        with pytest.raises(RuntimeError, match=r"torch_lrn_bn\.revert"):
            torch.jit.script(torch.nn.Sequential(layer))
