import gc
import sys

import pytest
import torch
from emulation import emulator

from torch_lrn_bn._native import cpu

# For build_support. Last, so that an installed package is still the one under test.
sys.path.append(str(emulator.ROOT))


def _backends():
    """Each set of kernels that this machine can run. `-m` selects the CUDA ones by these marks."""
    yield from cpu.instruction_sets()
    yield pytest.param("emulation", marks=pytest.mark.emulation)
    if torch.cuda.is_available():
        yield pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulation") and (reason := emulator.unavailable_reason()):
        pytest.skip(reason)
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")


@pytest.fixture(params=list(_backends()))
def device(request):
    """Runs a test on every set of kernels, and gives the device to put its tensors on."""
    if request.param == "cuda":
        yield "cuda"
        torch.cuda.synchronize()  # so that a fault in a kernel is blamed on this test
    elif request.param == "emulation":
        with emulator.emulate():
            yield "cpu"
    else:
        default = cpu.get_instruction_set()
        cpu.set_instruction_set(request.param)
        yield "cpu"
        cpu.set_instruction_set(default)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Otherwise each full collection walks all that earlier files have left, for seconds."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()
