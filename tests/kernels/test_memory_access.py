"""The choice of a way to reach memory. It is made once, so each test has a process of its own."""

import os
import subprocess
import sys

import pytest

START = """
import os, threading, torch, torch_lrn_bn as tlb
from torch_lrn_bn import _memory_access
x = torch.randn(4, 64, 128, 128)
def is_right():
    y = tlb.fused_batch_norm(x, None, None, data_format="NCHW").y
    exact = x.double() - x.double().mean((0, 2, 3), keepdim=True)
    exact /= (exact.square().mean((0, 2, 3), keepdim=True) + 1e-4).sqrt()
    return bool((y - exact).abs().max() < 1e-5)
"""


def output_of(*arguments, setting=""):
    environment = os.environ | {"TORCH_LRN_BN_PREFETCH": setting}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_threads_and_forks_that_make_the_first_large_call_together():
    program = """
tlb.relu(x[:1])
assert not _memory_access.is_measured(x.dtype)
results = []
threads = [threading.Thread(target=lambda: results.append(is_right())) for _ in range(3)]
for thread in threads:
    thread.start()
if (child := os.fork()) == 0:
    torch.set_num_threads(1)
    os._exit(not is_right())
for thread in threads:
    thread.join()
print(results, os.waitpid(child, 0)[1])
"""
    assert output_of("-c", START + program) == "[True, True, True] 0\n"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("0", "no prefetching, non-temporal stores (set"), ("1", ", prefetching, plain stores (set")],
)
def test_the_variable_decides_and_the_command_says_so(setting, expected):
    assert expected in output_of("-m", "torch_lrn_bn", setting=setting)
