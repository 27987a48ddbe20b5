"""A converted model deploys as its original does."""

import copy
import io
import subprocess
import sys

import onnx
import pytest
import torch
from small_network import images, twins
from torch import nn
from torch.testing import assert_close

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def models(training=False):
    """The original, its conversion and an input."""
    original = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    original(3 * torch.randn(8, 3, 6, 6) + 1)
    original.train(training)
    return original, tlb.convert(copy.deepcopy(original), min_elements=0), torch.randn(2, 3, 6, 6)


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_exported_graph_is_the_originals(training, strict):
    *both, x = models(training)
    assert len({str(torch.export.export(model, (x,), strict=strict).graph) for model in both}) == 1


def test_an_exported_model_can_be_moved_to_eval():
    from torchao.quantization.pt2e import move_exported_model_to_eval

    original, converted, x = models(training=True)
    moved = move_exported_model_to_eval(torch.export.export(converted, (x,)).module())
    assert_close(moved(x), original.eval()(x))
    assert_close(moved.state_dict()["1.running_mean"], original[1].running_mean)


@pytest.mark.slow
def test_quantization_aware_training_ends_in_the_same_folded_model():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    *both, x = models(training=True)
    results = []
    for model in both:
        config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)
        prepared(x).sum().backward()
        folded = convert_pt2e(prepared)
        results.append((targets(folded.graph), folded(x).tolist()))
    assert results[0] == results[1]
    if torch.__version__ >= "2.13":  # before that, torchao does not fold the original either
        assert not any("batch_norm" in target for target in results[1][0])


@pytest.mark.torchscript
def test_jit_freeze_folds_it():
    original, converted, x = models()
    frozen = torch.jit.freeze(torch.jit.trace(converted, x))
    assert "batch_norm" not in str(frozen.graph)
    assert_close(frozen(x), original(x))


def test_inductors_freezing_folds_it():
    original, converted, x = models()
    torch.compiler.reset()
    compiled = torch.compile(converted, options={"freezing": True})
    with torch.no_grad():
        assert_close(compiled(x), original(x))
        with torch.profiler.profile() as profile:
            compiled(x)
    assert not any("batch_norm" in event.name for event in profile.events())


def test_onnx_in_float16_folds_it():
    *both, x = models()
    nodes = []
    for model in both:
        proto = torch.onnx.export(model.half(), (x.half(),), verbose=False).model_proto
        onnx.checker.check_model(proto)
        nodes.append([node.op_type for node in proto.graph.node])
    assert nodes[0] == nodes[1] == ["Conv", "Relu"]


def run_without_this_package(code, *files):
    program = f"import sys, torch; sys.modules['torch_lrn_bn'] = None\n{code}"
    subprocess.run([sys.executable, "-c", program, *files], check=True)


@pytest.mark.slow
def test_an_aot_inductor_package_loads_without_this_package(tmp_path):
    original, converted, x = models()
    files = tmp_path / "model.pt2", tmp_path / "data.pt"
    program = torch.export.export(converted, (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=str(files[0]))
    torch.save((x, original(x).detach()), files[1])
    code = "x, y = torch.load(sys.argv[2])\nimport torch._inductor.codecache\n"
    code += "torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(x), y)"
    run_without_this_package(code, *files)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("training", [False, True])
def test_decompositions_leave_no_op_of_this_package(training, momentum):
    network, eager = (model.train(training) for model in twins(momentum=momentum))
    network.fused.activation = eager.fused.activation = "silu"
    network.plain = eager.plain = nn.Identity()  # torch's own op
    program = torch.export.export(network, (images(),)).run_decompositions(tlb.decompositions())
    file = io.BytesIO()
    torch.export.save(program, file)
    assert "torch_lrn_bn" not in str(program.graph)
    module = program.module()
    for x in images().requires_grad_(), images().requires_grad_():
        ys = module(x), eager(x)
        assert_close(*ys)
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in ys))
    assert_close(dict(module.named_buffers()), dict(eager.named_buffers()))


def test_decompositions_of_the_functions():
    class Functions(nn.Module):
        def forward(self, x, v):
            out = tlb.fused_batch_norm(x, v, v, v, v, exponential_avg_factor=0.5, activation="gelu")
            grads = tlb.fused_batch_norm_grad(x.cos(), x, v, *out[3:])
            return *out, *grads, tlb.relu_grad(tlb.lrn_grad(x.sin(), x, None, 1), tlb.relu(x))

    inputs = torch.randn(5, 2, 3), torch.rand(3)
    program = torch.export.export(Functions(), inputs).run_decompositions(tlb.decompositions())
    assert "torch_lrn_bn" not in str(program.graph)
    assert_close(program.module()(*inputs), Functions()(*inputs))
