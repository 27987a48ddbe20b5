"""The synchronising layer under the rest of PyTorch."""

import copy
import pickle
from functools import partial

import pytest
import reference
import torch
import torch.distributed as dist
from gloo_ranks import count_collectives, needs_gloo, run_ranks, share
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn
from torch_lrn_bn.nn import SyncBatchNorm

pytestmark = needs_gloo
SIZES = [2, 5]


class Block(torch.nn.Module):
    def __init__(self, activation="relu"):
        super().__init__()
        self.norm = SyncBatchNorm(3, activation=activation)

    def forward(self, x, side):
        return self.norm(x, side)


WRAPPERS = {
    "checkpoint": lambda block: partial(checkpoint, block, use_reentrant=False),
    "reentrant checkpoint": lambda block: partial(checkpoint, block, use_reentrant=True),
    "compile": lambda block: torch.compile(block, fullgraph=True, dynamic=True),
    "compile under DDP": lambda block: torch.compile(
        DistributedDataParallel(block), backend="aot_eager"
    ),
    "symbolic_trace": torch.fx.symbolic_trace,
    "backend": lambda block: torch.compile(block, backend="torch_lrn_bn", fullgraph=True),
}


def wrapped_step(rank, wrapper, activation, x, side, dy):
    block = Block(activation).double()
    x, side = (share(tensor, SIZES, rank).requires_grad_() for tensor in (x, side))
    y = WRAPPERS[wrapper](block)(x, side)
    y.backward(share(dy, SIZES, rank))
    return (
        y.detach(),
        torch.cat([x.grad, side.grad], 1),
        block.norm.running_mean,
        block.norm.num_batches_tracked,
    )


@pytest.mark.parametrize(
    ("wrapper", "activation"),
    [(wrapper, "relu") for wrapper in WRAPPERS]
    + [("backend", name) for name in reference.NAMES[2:]],
)
def test_a_wrapped_step_is_right_and_counted_once(wrapper, activation):
    x, side, dy = torch.randn(3, sum(SIZES), 3, 4, dtype=torch.float64)
    results = run_ranks(2, wrapped_step, wrapper, activation, x, side, dy)
    ys, grads, means, counters = zip(*results, strict=True)
    x, side = x.clone().requires_grad_(), side.clone().requires_grad_()
    y = reference.batch_norm(
        x, torch.ones(3), torch.zeros(3), epsilon=1e-5, dim=1, side=side, activation=activation
    )
    torch.testing.assert_close(torch.cat(ys), y)
    torch.testing.assert_close(
        torch.cat(grads), torch.cat(torch.autograd.grad(y, (x, side), dy), 1)
    )
    torch.testing.assert_close(means, (0.1 * reference.moments(x, 1)[0],) * 2)
    assert counters == (1, 1)


def narrow_steps(rank, x):
    x = share(x, SIZES, rank)
    with torch.autocast("cpu", torch.bfloat16):
        layer = SyncBatchNorm(3)
        alone, with_wide_side_input = layer(x.bfloat16()), layer(x.bfloat16(), x)
    half = SyncBatchNorm(1, momentum=1).half()
    with torch.inference_mode():
        half(torch.tensor([[600 * rank - 300]], dtype=torch.float16))
    return alone.detach(), with_wide_side_input.detach(), half.running_var


def test_autocast_and_half_precision():
    x = torch.randn(sum(SIZES), 3, 4)
    alone, with_side_input, variances = map(
        torch.cat, zip(*run_ranks(2, narrow_steps, x), strict=True)
    )
    expected = reference.batch_norm(
        x.bfloat16(), torch.ones(3), torch.zeros(3), None, None, 1e-5, 1
    )
    torch.testing.assert_close(alone, expected.bfloat16())
    torch.testing.assert_close(with_side_input, (expected + x).float())
    assert variances.tolist() == [180000, 180000]


def unsupported_derivatives(rank):
    layer, x = SyncBatchNorm(3), torch.randn(4, 3, requires_grad=True)
    dy = torch.randn(4, 3)
    (first,) = torch.autograd.grad(layer(x), x, dy, create_graph=True)
    assert torch.equal(first, torch.autograd.grad(layer(x), x, dy)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(first.square().sum() + x.sum(), x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, dy))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(layer, (x,))
    return torch.autograd.gradgradcheck(layer.double().eval(), x.double())


def test_what_is_unsupported_raises_and_works_in_eval():
    assert run_ranks(2, unsupported_derivatives) == [True, True]


def copies(rank):
    x, subgroup = torch.randn(4, 3), dist.new_group([0, 1])
    layer = SyncBatchNorm(3, process_group=subgroup, activation="relu")
    for duplicate in (copy.deepcopy(layer), copy.copy(layer), layer):
        assert duplicate.process_group is subgroup

    loaded = pickle.loads(pickle.dumps(layer))
    assert torch.equal(loaded.eval()(x), layer.eval()(x))
    with pytest.raises(RuntimeError, match="convert_sync_batchnorm"):
        copy.deepcopy(loaded).train()(x)
    torch_lrn_bn.convert_sync_batchnorm(loaded.train(), subgroup)

    of_world = pickle.loads(pickle.dumps(SyncBatchNorm(3, process_group=dist.group.WORLD)))
    return count_collectives(lambda: of_world(loaded(x)))


def test_copies_share_the_group_and_pickles_never_change_it_silently():
    assert run_ranks(2, copies) == [2, 2]


def wrap_in_ddp(rank, pickled):
    DistributedDataParallel(pickle.loads(pickled))
    with pytest.raises(ValueError, match="only work with GPU modules"):
        DistributedDataParallel(torch.nn.Sequential(SyncBatchNorm(3), torch.nn.SyncBatchNorm(3)))
    return True


def test_ddp_on_cpu_takes_an_unpickled_layer_and_still_refuses_torchs():
    assert run_ranks(2, wrap_in_ddp, pickle.dumps(Block())) == [True, True]
