"""Real tools that find layers by their class, or run them their own way. Run with `make survey`."""

import copy
import subprocess
import sys

import pytest
import torch
from cuda_autocast import ROUTES, bytes_saved, cudas_rules
from equivalence import FusedCalls, batch, conv, convert, norm, pair
from torch import nn
from torch.testing import assert_close
from torchvision.models import resnet18

import torch_lrn_bn as tlb
from benchmarks.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("nested", [False, True])
def test_fairscales_checkpoint_counts_each_batch_once(nested):
    from fairscale.nn.checkpoint import checkpoint_wrapper

    models = pair(nn.Sequential(conv(), nn.Sequential(norm(), nn.ReLU()), conv()))
    batches = [batch() for _ in range(5)]
    for model in models:
        model[1] = checkpoint_wrapper(model[1])
        call = checkpoint_wrapper(model) if nested else model
        for x in batches:
            call(x.clone().requires_grad_()).sin().sum().backward()
    assert nested or models[1][1][0].num_batches_tracked == 5  # nested, it stops stock's too
    assert_close(*(model.state_dict() for model in models))


def make_private(model, **options):
    from opacus import PrivacyEngine

    return PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4),
        noise_multiplier=0.0,
        max_grad_norm=1.0,
        **options,
    )[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: convert(nn.BatchNorm1d(4, track_running_stats=False)),
        lambda: convert(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)),
        lambda: tlb.nn.FusedBatchNorm(4, track_running_stats=False),
        lambda: tlb.nn.SyncBatchNorm(4, track_running_stats=False),
    ],
)
def test_opacus_refuses_what_it_refuses_of_stock(make):
    from opacus.validators.errors import UnsupportedModuleError

    with pytest.raises(UnsupportedModuleError):
        make_private(nn.Sequential(nn.Linear(4, 4), make()))


def test_opacus_fixes_a_drop_in_and_names_revert_for_a_fused_layer():
    from opacus.validators import ModuleValidator

    assert type(ModuleValidator.fix(convert(nn.Sequential(norm())))[0]) is nn.GroupNorm
    with pytest.raises(NotImplementedError, match="revert"):
        ModuleValidator.fix(nn.Sequential(tlb.nn.FusedBatchNorm(4, activation="relu")))


@pytest.mark.parametrize("mode", ["hooks", "ew", "functorch"])
def test_opacus_gets_the_same_per_sample_gradients(mode):
    layers = conv(), nn.GroupNorm(2, 4), nn.ReLU(), nn.InstanceNorm2d(4, affine=True), nn.SiLU()
    models, x = pair(nn.Sequential(*layers)), batch()
    for model in models:
        make_private(model, grad_sample_mode=mode)(x).sin().sum().backward()
    assert_close(*([p.grad_sample for p in model.parameters()] for model in models))


@pytest.mark.parametrize("order", ["opacus, torch_lrn_bn", "torch_lrn_bn, opacus"])
def test_in_either_order_of_imports(order):
    code = f"import {order}; layer = torch_lrn_bn.nn.BatchNorm1d(4, track_running_stats=False)\n"
    code += "assert not opacus.validators.ModuleValidator.is_valid(layer)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_none_of_them_is_imported_for_the_user():
    code = "import sys, torch_lrn_bn; assert not {'opacus', 'captum'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("method", ["LRP", "DeepLift", "GuidedBackprop", "IntegratedGradients"])
def test_captum_attributes_the_same(method):
    from captum import attr

    layers = conv(), norm(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    models, x = pair(nn.Sequential(*layers).eval()), batch().requires_grad_()
    assert_close(*(getattr(attr, method)(m).attribute(x, target=(1, 0, 0)) for m in models))


def test_mmengine_initialises_converted_layers():
    from mmengine.model import initialize

    model = convert(nn.Sequential(norm(), nn.GroupNorm(2, 4)))
    initialize(model, {"type": "Constant", "val": 3, "layer": ["_BatchNorm", "GroupNorm"]})
    assert [layer.weight.tolist() for layer in model] == [[3] * 4] * 2


def test_accelerate_with_mixed_precision_fuses_as_much():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def fused(model):
        with FusedCalls() as calls:
            model(torch.randn(2, 3, 32, 32)).sum().backward()
        return calls.patterns

    AcceleratorState._reset_state(True)
    model = convert(resnet18(), save_memory=True)
    prepared = Accelerator(mixed_precision="bf16").prepare(copy.deepcopy(model))
    AcceleratorState._reset_state(True)
    assert fused(prepared) == fused(model) and len(tlb.conversion_report(prepared).fused) == 17


def test_the_report_names_each_norm_of_a_diffusers_model_once():
    from diffusers import AutoencoderKL

    torch.compiler.reset()
    tlb.backend_report(clear=True)
    model = AutoencoderKL(block_out_channels=(32,))
    torch.compile(model, backend="torch_lrn_bn")(torch.randn(1, 3, 16, 16))
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.GroupNorm)]
    report = tlb.backend_report(clear=True)
    assert sorted(row.name for row in report.layers) == sorted(report.converted) == sorted(names)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("monai SegResNet", (2, 1, 32, 32, 32)), ("diffusers AutoencoderKL", (2, 3, 64, 64))],
)
def test_as_much_is_saved_under_cudas_rules_for_autocast(name, shape, route):
    model, x = ARCHITECTURES[name](), torch.randn(shape)
    expected = bytes_saved(model, route, x)
    with cudas_rules():
        assert bytes_saved(model, route, x) >= 0.9 * expected > 0
