"""Where the CUDA kernels cannot run, the drop-ins and both routes leave the tensors to torch."""

import copy
import warnings

import pytest
import torch
from equivalence import batch, conv, convert, norm, randomized
from other_libraries import FAMILIES
from torch import nn

from torch_lrn_bn._native import cuda

NO_IMAGE = "no kernel image is available. Rebuild it with this GPU's compute capability"


@pytest.fixture
def launches(monkeypatch):
    """A library that has loaded, and a GPU that it was not built for."""

    def fail(device):
        tried.append(device)
        raise RuntimeError(NO_IMAGE)

    tried = []
    monkeypatch.setattr(cuda, "_why_missing", None)
    monkeypatch.setattr(cuda, "_launch_one", fail)
    yield tried
    cuda._obstacle.cache_clear()
    cuda._warn_once.cache_clear()


def network():
    norms = [norm(), norm(momentum=None), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)]
    layers = [layer for each in norms for layer in (conv(), each, nn.ReLU())]
    others = [make() for make, _, _ in FAMILIES.values()]
    return randomized(nn.Sequential(*layers, nn.LocalResponseNorm(3), *others))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="torch_lrn_bn")


@pytest.mark.parametrize("route", [convert, compiled])
def test_a_route_runs_torchs_ops_and_warns_once(launches, monkeypatch, route):
    original = network()
    model = route(copy.deepcopy(original))
    for cls in torch.Tensor, torch._subclasses.FakeTensor:  # CPU tensors stand for a GPU's
        monkeypatch.setattr(cls, "is_cuda", True, raising=False)
        monkeypatch.setattr(cls, "is_cpu", False, raising=False)
    with warnings.catch_warnings(record=True) as caught, torch.profiler.profile() as profile:
        warnings.simplefilter("always")
        for training in True, True, False:
            x = batch()
            torch.testing.assert_close(model.train(training)(x), original.train(training)(x))
    assert not [event for event in profile.events() if event.name.startswith("torch_lrn_bn::")]
    (message,) = [str(w.message) for w in caught if "torch_lrn_bn" in str(w.message)]
    assert message.endswith(NO_IMAGE) and len(launches) == 1


def test_the_status_names_each_gpu_that_they_do_not_run_on(launches, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU to try them on" in cuda.cuda_status() and not launches
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert f"not available on GPU 0: {NO_IMAGE}; GPU 1: " in cuda.cuda_status()


def test_the_trial_launch_is_real_under_any_mode():
    with torch._subclasses.FakeTensorMode(), torch.device("meta"), torch.profiler.profile() as p:
        cuda._launch_one(torch.device("cpu"))
    assert [event.name for event in p.events()].count("torch_lrn_bn::relu") == 1
