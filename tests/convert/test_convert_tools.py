"""The rest of PyTorch on a converted model."""

import networks
import pytest
import torch
from equivalence import (
    assert_same,
    batch,
    convert,
    fused_calls,
    pair,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def test_compile_in_one_graph():
    original, converted = pair(networks.Residual(project=True))
    assert_same(original, torch.compile(converted, backend="aot_eager", fullgraph=True))


class Interrupted(networks.ConvUnit):
    def forward(self, x):
        y = self.norm(self.conv(x))
        torch._dynamo.graph_break()
        return self.activation(y)


def test_compile_with_a_graph_break_before_the_relu():
    original, converted = pair(nn.Sequential(Interrupted(nn.ReLU()), Interrupted(nn.ReLU())))
    assert fused_calls(converted, batch()) == ["relu", "relu"]
    assert_same(original, torch.compile(converted, backend="eager"))


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=pytest.mark.torchscript),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_graph_capture(capture):
    original, converted = pair(networks.resnet().eval())
    x = batch()
    torch.testing.assert_close(capture(converted, batch())(x), original(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_a_fused_model(reentrant):
    original, converted = pair(networks.resnet())

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    assert_same(original, Checkpointed(converted))


def test_inference_mode_autocast_meta_and_vmap():
    original, converted = pair(networks.resnet().eval())
    x = batch()
    torch.testing.assert_close(torch.vmap(converted)(x[:, None])[:, 0], original(x))
    with torch.inference_mode():
        torch.testing.assert_close(converted(x.clone()), original(x))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = converted.float()(x.float()), original.float()(x.float())
        assert len(fused_calls(converted, x.float())) == 5
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.02 * expected.max().item())
    assert convert(networks.resnet().to("meta"))(x.float().to("meta")).shape == x.shape
