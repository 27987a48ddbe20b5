"""Whole models on the CUDA kernels: `convert`, the backends, `save_memory` and NCCL."""

import copy

import pytest
import torch
import torch.distributed as dist
from emulation import emulator
from torch import nn

import torch_lrn_bn as tlb
from torch_lrn_bn import _backend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ROUTES = {
    "convert": lambda model: tlb.convert(model, min_elements=0),
    "backend": lambda model: torch.compile(model, backend=_backend.without_codegen),
}


@pytest.fixture(
    params=[
        pytest.param("emulation", marks=pytest.mark.emulation),
        pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu]),
    ]
)
def device(request):
    torch.compiler.reset()
    if request.param == "cuda":
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield "cuda"
    else:
        with emulator.emulate():
            yield "cpu"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.head = nn.Sequential(nn.LocalResponseNorm(3, alpha=0.5), nn.Conv2d(8, 2, 1))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(self.norm(self.conv(x)) + x))


def network_and_input(device, dtype=torch.float64, layout=torch.contiguous_format):
    x = torch.randn(4, 3, 9, 9).to(device, dtype, memory_format=layout)
    return Network().to(device, dtype, memory_format=layout), x


def step(model, call, x):
    y = call(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters())), list(model.buffers())


def check_route(route, model, x, **tolerances):
    original = copy.deepcopy(model)
    call = route(model)
    for training in (True, False):
        actual, expected = (
            step(model.train(training), call, x),
            step(original.train(training), original, x),
        )
        torch.testing.assert_close(actual, expected, **tolerances)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.train()
        call(x)
    return {event.name for event in profile.events()}


# cuDNN's convolutions do not keep float64 in channels last.
@pytest.mark.parametrize(
    ("dtype", "layout", "tolerances"),
    [
        (torch.float64, torch.contiguous_format, {}),
        (torch.float64, torch.channels_last, {}),
        (torch.float32, torch.channels_last, {"rtol": 1e-3, "atol": 1e-3}),
    ],
)
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_fuses_and_matches_the_original(device, route, dtype, layout, tolerances):
    names = check_route(ROUTES[route], *network_and_input(device, dtype, layout), **tolerances)
    assert not {"aten::batch_norm", "aten::silu", "aten::relu", "aten::avg_pool3d"} & names


@pytest.mark.cuda
@needs_gpu
def test_the_backend_with_inductor():
    def route(model):
        return torch.compile(model, backend=_backend.with_inductor)

    assert "torch_lrn_bn::fused_batch_norm" in check_route(route, *network_and_input("cuda"))


@pytest.mark.parametrize("route", ROUTES)
def test_save_memory_changes_no_bit_under_autocast(device, route):
    model, x = network_and_input(device, torch.float32, torch.channels_last)
    twin = copy.deepcopy(model)
    call, saving = ROUTES[route](model), ROUTES[route](twin)
    autocast = torch.autocast(device, torch.bfloat16)
    actual = step(twin, tlb.save_memory()(autocast(saving.forward)), x)
    torch.testing.assert_close(actual, step(model, autocast(call.forward), x), rtol=0, atol=0)


class Decoder(nn.Sequential):
    def __init__(self):
        unit = (
            (nn.GroupNorm, (4, 16)),
            (nn.SiLU, ()),
            (nn.Dropout, (0.0,)),
            (nn.Conv2d, (16, 16, 3, 1, 1)),
        )
        first, second = ([cls(*args) for cls, args in unit * 3] for _ in range(2))
        super().__init__(nn.Conv2d(3, 16, 1), *first, nn.Upsample(scale_factor=2), *second)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_group_norm_and_upsampling_under_autocast_within_a_budget(device, dtype, channels_last):
    side = 256 if device == "cuda" else 6
    model, x, results = Decoder().to(device), torch.randn(4, 3, side, side, device=device), []
    for budget in None, "least":
        options = {"channels_last": channels_last, "memory_budget": budget}
        call = torch.compile(model, backend=_backend.without_codegen, options=options)
        results.append(step(model, torch.autocast(device, dtype)(call.forward), x))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    y, expected = results[0][0].float(), model(x)
    plan = tlb.backend_report(clear=True).plans[-1]
    assert (y - expected).norm() < 0.05 * expected.norm() and plan.saved > 0
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autocast(device, dtype)(call.forward)(x).mean().backward()
        assert torch.cuda.max_memory_allocated() - before <= plan.peak


def test_the_synchronised_phases_in_a_group_of_one(device, monkeypatch):
    transport = "nccl" if device == "cuda" else "gloo"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
    # Such a group would not be gathered from.
    monkeypatch.setattr(tlb.nn.SyncBatchNorm, "_peers", lambda _: (dist.group.WORLD, 1))
    try:
        names = check_route(
            lambda model: tlb.convert_sync_batchnorm(ROUTES["convert"](model)),
            *network_and_input(device),
        )
    finally:
        dist.destroy_process_group()
    assert "torch_lrn_bn::_batch_norm_moments" in names


@pytest.mark.cuda
@needs_gpu
def test_save_memorys_forward_waits_for_no_device_and_it_serves_two_streams():
    layer = tlb.nn.FusedBatchNorm(64, activation="silu").cuda()
    x = torch.randn(32, 64, 128, 128, device="cuda")
    weights = [torch.ones_like(x, requires_grad=True) for _ in range(2)]
    streams, losses = [torch.cuda.Stream() for _ in weights], []
    expected = layer(x).detach()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with tlb.save_memory():
            y = layer(x)
            for stream, weight in zip(streams, weights, strict=True):
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    losses.append((y * weight).sum())
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gradients = torch.autograd.grad(sum(losses), weights)
    assert all(torch.equal(gradient, expected) for gradient in gradients)
