import hashlib
import itertools
import os
import subprocess
import sys

import pytest
import torch
from kernel_cases import LAYOUTS, ops

import torch_lrn_bn


@pytest.fixture(params=torch_lrn_bn.instruction_sets())
def instruction_set(request):
    threads, default = torch.get_num_threads(), torch_lrn_bn.get_instruction_set()
    torch_lrn_bn.set_instruction_set(request.param)
    yield
    torch_lrn_bn.set_instruction_set(default)
    torch.set_num_threads(threads)


def everything(x, dy):
    forward = ops.fused_batch_norm(x, None, None, channel_dim=1, activation=1)
    backward = ops.fused_batch_norm_grad(dy, x, None, *forward[3:], 1e-4, 1, True, None, 1)
    lrn = (2, 1.0, 1e-4, 0.75, 1)
    smooth = ops.fused_batch_norm(x, None, None, channel_dim=1, side_input=dy, activation=4)[0]
    slopes, groups = torch.linspace(-1, 1, x.shape[1]), 2 if x.shape[1] % 2 == 0 else 1
    leaky = ops._fused_batch_norm_grad(
        dy, x, None, *forward[3:], 1e-4, 1, True, None, 3, 0.0, negative_slopes=slopes
    )
    tail = (None, 3, 0.0, slopes[:1])
    grouped = ops.fused_group_norm(x, groups, slopes, None, 1e-4, 1, *tail)
    grouped += ops.fused_group_norm_grad(dy, x, groups, slopes, *grouped[1:], 1e-4, 1, None, *tail)
    return (
        *forward,
        *backward,
        *leaky,
        *grouped,
        smooth,
        ops.lrn(x, *lrn),
        ops.lrn_grad(dy, x, None, *lrn),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        (16, 4, 256, 256),
        (9, 3, 99, 101),
        (33, 96, 7, 7),
        (300, 2100),
        (50, 70, 3, 3),
        (1, 6, 400, 401),
    ],
)
def test_the_bits_do_not_depend_on_the_thread_count(instruction_set, layout, shape):
    x, dy = (LAYOUTS[layout](torch.randn(shape) + mean) for mean in (1000, 0))
    torch.set_num_threads(1)
    expected = everything(x, dy)
    for threads in (2, 3, 8):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, everything(x, dy), expected))


def digest_of_large_calls():
    digest, dtypes = hashlib.sha256(), (torch.float32, torch.bfloat16, torch.float64)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    for lay_out, dtype in itertools.product(LAYOUTS.values(), dtypes):
        x, dy = (lay_out(torch.randn(27, 96, 40, 42).to(dtype)) for _ in range(2))  # over 8 MiB
        for result in everything(x, dy):
            digest.update(result.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def test_the_bits_do_not_depend_on_how_memory_is_reached():
    def digest(setting):
        changes = {"TORCH_LRN_BN_PREFETCH": setting, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output([sys.executable, __file__], env=os.environ | changes)

    assert digest("") == digest("0") == digest("1") != b""


if __name__ == "__main__":
    print(digest_of_large_calls())
