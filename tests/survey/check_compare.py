"""`compare` on models of other libraries. Run it with `make survey`."""

from math import prod

import pytest
import torch

import torch_lrn_bn

NORMS = {f"aten::{kind}_norm" for kind in ("batch", "group", "instance")}


def detector():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    target = {"boxes": torch.tensor([[5.0, 5.0, 40.0, 50.0]]), "labels": torch.tensor([1])}
    return model, ([torch.rand(3, 64, 80), torch.rand(3, 70, 64)], [target, target]), {}


def hugging_face():
    import transformers

    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128])
    inputs = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.tensor([0, 1, 1, 0])}
    return transformers.ResNetForImageClassification(config), (), inputs


def monai():
    from monai.data import MetaTensor
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64), (2, 2)), (MetaTensor(torch.randn(2, 1, 32, 32, 32)),), {}


def elements_in_torchs_norms(call, args, kwargs):
    call(*args, **kwargs)
    with torch.profiler.profile(record_shapes=True) as profile:
        call(*args, **kwargs)
    events = [event for event in profile.events() if event.name in NORMS]
    outermost = [e for e in events if not (e.cpu_parent and e.cpu_parent.name in NORMS)]
    return sum(prod(event.input_shapes[0]) for event in outermost)


@pytest.mark.parametrize("build", [detector, hugging_face, monai])
def test_covered_agrees_with_the_profiler(build):
    torch.compiler.reset()
    model, args, kwargs = build()
    comparison = torch_lrn_bn.compare(model, args, kwargs, seconds=600)
    print(f"\n{comparison}")
    assert [row.failure for row in comparison.rows.values()] == [None] * 8
    total = elements_in_torchs_norms(model, args, kwargs)
    for route in "backend", "convert":
        is_compiled = route == "backend"
        call = (
            torch.compile(model, backend="torch_lrn_bn")
            if is_compiled
            else torch_lrn_bn.convert(model)
        )
        covered = 1 - elements_in_torchs_norms(call, args, kwargs) / total
        assert comparison.rows[route].covered == pytest.approx(covered, abs=0.01)
