"""A call that is made again runs under the settings of its first time, and leaves none behind."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

from torch_lrn_bn._memory.calls import Modes

pytestmark = pytest.mark.filterwarnings("ignore")


@contextlib.contextmanager
def changed(get, change, value):
    before = get()
    change(value)
    try:
        yield
    finally:
        change(before)


def precision(of, value):
    attribute = of, "fp32_precision"
    return changed(partial(getattr, *attribute), partial(setattr, *attribute), value)


def settings():
    return (
        (mkldnn.enabled, mkldnn.deterministic, cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
        [op.fp32_precision for op in (mkldnn.conv, mkldnn.matmul, cudnn.conv, cuda.matmul)],
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


CHANGES = {
    "no oneDNN": partial(mkldnn.flags, False),
    "oneDNN": partial(mkldnn.flags, True, deterministic=True, fp32_precision="bf16"),
    "no cuDNN": partial(cudnn.flags, False),
    "cuDNN": partial(cudnn.flags, True, benchmark=True, deterministic=True, allow_tf32=False),
    "TF32": partial(precision, cuda.matmul, "tf32"),
    "determinism": partial(
        changed, torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, "warn"
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_settings_come_back_for_the_call_alone(change, monkeypatch):
    monkeypatch.setattr(torch.backends, "flags_frozen", lambda: True)
    with change():
        modes, inside = Modes.now(), settings()
    outside = settings()
    assert inside != outside
    with modes.again():
        assert settings() == inside
    assert settings() == outside


def test_an_inherited_precision_goes_on_following_the_backend():
    modes = Modes.now()
    with mkldnn.flags(True, fp32_precision="bf16"):
        with modes.again():
            pass
        assert mkldnn.matmul.fp32_precision == "bf16"
    assert Modes.now() == modes


def test_a_precision_that_covers_only_the_forward_pass_changes_no_bit():
    results = []
    for options in {}, {"memory_budget": "least"}:
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(
            *(each for _ in range(8) for each in (nn.Linear(256, 256), nn.GELU()))
        )
        with mkldnn.flags(True, fp32_precision="bf16"):
            y = torch.compile(model, backend="torch_lrn_bn", options=options)(
                torch.randn(2048, 256)
            )
        results.append(torch.autograd.grad(y.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
