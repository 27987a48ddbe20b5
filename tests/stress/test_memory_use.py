import ctypes
import gc
import sys
from pathlib import Path

import pytest
import torch

import torch_lrn_bn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and asks glibc")


def resident_bytes(field="VmRSS"):
    line = next(
        s for s in Path("/proc/self/status").read_text().splitlines() if s.startswith(field)
    )
    return int(line.split()[1]) * 1024


def release_free_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class MallocInfo(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in names.split())


def allocated_bytes():
    """Unlike resident bytes, these do not move when the OS maps or merges pages."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd + 16 * sys.getallocatedblocks()  # Python's smallest block


@pytest.mark.slow
def test_small_steps_leak_nothing():
    layers = torch_lrn_bn.nn
    norm, frozen = (layers.FusedBatchNorm(4, activation="relu") for _ in range(2))
    rest = torch.nn.Sequential(layers.LRN(1), frozen, layers.BatchNorm2d(4), layers.ReLU())
    frozen.freeze()
    x = torch.randn(2, 4, 3, 6, requires_grad=True)

    def allocated_after(steps):
        for _ in range(steps):
            rest(norm(x[..., ::2], x[..., 1::2])).sum().backward()
        return allocated_bytes()

    warm = allocated_after(5_000)
    assert allocated_after(200_000) - warm < 200_000  # less than a byte for each step


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(320, 64, 56, 56), (320, 512, 14, 14), (60_000, 1024, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_scratch_is_a_small_fraction_of_the_input(shape, layout):
    x = torch.empty(shape, memory_format=layout).uniform_()
    ops, vector = torch.ops.torch_lrn_bn, torch.ones(shape[1])
    for op in (
        lambda t: ops.lrn(t, 64, channel_dim=1),
        lambda t: ops.lrn_grad(t, t, None, 64, channel_dim=1),
        lambda t: ops.fused_batch_norm(t, vector, vector, channel_dim=1, activation=1),
        lambda t: ops.fused_batch_norm_grad(t, t, vector, vector, vector, channel_dim=1),
    ):
        op(x[:2])
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes()
        result = op(x)
        assert resident_bytes("VmHWM") - before < 1.05 * x.nbytes
        del result
