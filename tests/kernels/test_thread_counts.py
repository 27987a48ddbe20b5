import pytest
import torch
from kernel_cases import LAYOUTS, ops

import torch_lrn_bn
from torch_lrn_bn import _memory_access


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


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(9, 24, 33, 35), (41, 96, 40, 42)])  # the second is over 12 MiB
def test_the_bits_do_not_depend_on_how_memory_is_reached(instruction_set, layout, dtype, shape):
    x, dy = (LAYOUTS[layout](torch.randn(shape).to(dtype)) for _ in range(2))
    ones = torch.ones(shape[1])

    def results():
        in_eval = ops.fused_batch_norm_grad(dy, x, None, ones, ones, 1e-4, 1, False, None, 1)
        return *everything(x, dy), *in_eval

    torch.set_num_threads(2)
    expected = results()
    for way in _memory_access.WAYS:
        with _memory_access.forced(way):
            assert _memory_access.current(torch.float32) == way
            assert all(map(torch.equal, results(), expected))
