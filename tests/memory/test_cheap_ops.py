"""The ops around the norms that the backend computes again."""

import pytest
import torch
import torch.nn.functional as F
from peaks import peak_bytes

import torch_lrn_bn as tlb

pytestmark = pytest.mark.filterwarnings("ignore:save_memory")


def without_and_with(function):
    torch.compiler.reset()
    for saves in False, True:
        yield torch.compile(function, backend="torch_lrn_bn", options={"save_memory": saves})


POOLS = {
    "torch's": lambda y: torch.max_pool2d(y, 2),
    "positional": lambda y: F.max_pool2d(y, 2, 2, 0, 1, False, False),
    "keywords": lambda y: F.max_pool2d(input=y, kernel_size=3, ceil_mode=True),
    "3d": lambda y: torch.max_pool3d(y[:, None], 2),
    "1d, transposed": lambda y: F.max_pool1d(y.flatten(2).transpose(1, 2), 2),
}


@pytest.mark.parametrize("pool", POOLS)
def test_each_way_to_call_max_pooling(pool):
    x = torch.randn(2, 8, 16, 16, requires_grad=True)
    calls = without_and_with(lambda x: POOLS[pool](F.group_norm(x, 2).relu()).sin().sum())
    assert torch.equal(*(torch.autograd.grad(call(x), x)[0] for call in calls))


@pytest.mark.parametrize("join", [torch.stack, torch.cat], ids=["stack", "cat"])
@pytest.mark.parametrize(
    "grow",
    [lambda x: F.pad(x, (1, 1, 1, 1)), lambda x: F.pad(x, (0, 64))],
    ids=["a little", "to twice the size"],
)
def test_a_result_that_no_op_saves_keeps_no_input_alive(join, grow):
    x = torch.randn(2, 4, 64, 64, requires_grad=True)
    peaks = []
    for call in without_and_with(lambda x: join([grow(x.roll(i, 2)) for i in range(6)]).sum()):
        call(x).backward()
        peaks.append(peak_bytes(lambda call=call: call(x).backward()))
    assert peaks[1] <= 1.02 * peaks[0]


def test_max_pooling_runs_once_for_its_output_and_its_indices():
    compiled = torch.compile(
        lambda x: F.max_pool2d(F.group_norm(x, 2).relu(), 2).sin(), backend="torch_lrn_bn"
    )
    x = torch.randn(4, 8, 32, 32, requires_grad=True)
    with tlb.save_memory():
        loss = compiled(x).sum()
    with torch.profiler.profile() as profile:
        actual = torch.autograd.grad(loss, x)
    assert [e.name for e in profile.events()].count("aten::max_pool2d_with_indices") == 1
    assert torch.equal(*actual, *torch.autograd.grad(compiled(x).sum(), x))


@pytest.mark.parametrize("after", [lambda y: y.pow(3), lambda y: F.group_norm(y, 2).sin()])
def test_pooling_that_autocast_widens(after):
    x, conv = torch.randn(2, 2, 12, 12, 12), torch.nn.Conv3d(2, 4, 1)
    gradients = []
    for call in without_and_with(lambda x: after(F.max_pool3d(conv(x).relu(), 2)).sum()):
        with torch.autocast("cpu"):
            loss = call(x)
        gradients += torch.autograd.grad(loss, conv.weight)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("crop", [lambda x: x[:, :, 1:-1, 1:-1], lambda x: x[:, :, :, :-1]])
@pytest.mark.parametrize("scale", [4, 8])
def test_upsampling_a_crop_of_a_channels_last_input(crop, scale):
    x = torch.randn(2, 8, 20, 20).contiguous(memory_format=torch.channels_last).requires_grad_()
    calls = without_and_with(
        lambda x: F.interpolate(crop(x), scale_factor=scale, mode="bilinear").sin().sum()
    )
    assert torch.equal(*(torch.autograd.grad(call(x), x)[0] for call in calls))
