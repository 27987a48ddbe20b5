"""save_memory saves as much where autocast widens group norm and upsampling, as CUDA's does."""

import pytest
import torch
import torch.nn.functional as F
from cuda_autocast import ROUTES, bytes_saved, cudas_rules
from torch import nn

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore:.*(Overriding|override)")


def network(*between):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(True), *between, nn.Conv2d(16, 10, 3)
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("between", [[], [nn.Dropout(0.0)]], ids=["plain", "idle dropout"])
def test_a_norm_before_a_convolution(route, between):
    model, x = network(*between), torch.randn(4, 3, 64, 64)
    expected = bytes_saved(model, route, x)
    with cudas_rules():
        assert bytes_saved(model, route, x) >= 0.9 * expected > 0


def test_the_backend_keeps_to_16_bits_before_a_convolution():
    torch.compiler.reset()
    call, x = ROUTES["backend"](network(nn.Dropout(0.0))), torch.randn(4, 3, 16, 16)
    with (
        cudas_rules(),
        torch.autocast("cpu"),
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        call(x)
        call(x)
    events = profile.profiler.kineto_results.events()
    kernels = [event for event in events if event.name() == "torch_lrn_bn::fused_group_norm"]
    assert {event.dtypes()[0] for event in kernels} == {"c10::BFloat16"}


def under_no_grad(y):
    with torch.no_grad():
        y.mul_(2)


@pytest.mark.parametrize("write", [lambda y: y.data[0, 0].zero_(), torch.sigmoid_, under_no_grad])
@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.filterwarnings("ignore:save_memory")
def test_a_write_to_the_output_before_or_after_its_cast(write, is_before):
    x, weight = (torch.randn(2, 4, 8, 8, requires_grad=True) for _ in range(2))
    gradients = []
    for context in torch.enable_grad, tlb.save_memory:
        with context():
            y = tlb.nn.GroupNorm(2, 4)(x)
            if is_before:
                write(y)
            narrow = y.bfloat16()
            if not is_before:
                write(y)
            loss = (narrow * weight).sum()
            del y, narrow
        gradients += torch.autograd.grad(loss, weight)
    assert torch.equal(*gradients)


class Merge(nn.Module):
    """As in HRNet, or the top-down path of a feature pyramid."""

    def __init__(self, norm, is_norm_upsampled):
        super().__init__()
        self.coarse, self.fine = nn.Conv2d(3, 8, 2, 2), nn.Conv2d(3, 8, 1)
        self.norm, self.is_norm_upsampled = norm, is_norm_upsampled

    def forward(self, x):
        terms = [F.interpolate(self.coarse(x), scale_factor=2, mode="bilinear"), self.fine(x)]
        return torch.relu(self.norm(terms.pop(not self.is_norm_upsampled)) + terms[0]) * 2


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(8), nn.GroupNorm(2, 8)], ids=["batch", "group"])
@pytest.mark.parametrize("is_norm_upsampled", [False, True])
def test_a_fused_add_of_what_autocast_has_upsampled(norm, is_norm_upsampled):
    model, x = Merge(norm, is_norm_upsampled), torch.randn(2, 3, 8, 8)
    torch.compiler.reset()
    with cudas_rules(), torch.autocast("cpu"):
        y, expected = ROUTES["backend"](model)(x), model(x)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.05)
    y.sum().backward()
