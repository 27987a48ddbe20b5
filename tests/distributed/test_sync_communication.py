"""When the synchronised layer communicates, and what it keeps when that goes wrong."""

import os
import time
from datetime import timedelta

import pytest
import reference
import torch
import torch.distributed as dist
from gloo_ranks import count_collectives, needs_gloo, run_ranks, share
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from torch_lrn_bn.nn import SyncBatchNorm

pytestmark = needs_gloo


def collectives_by_mode(rank):
    x = torch.randn(2 * rank, 3, 4, requires_grad=True)
    groups_of_one = [dist.new_group([member]) for member in range(2)]
    layers = {
        "training": SyncBatchNorm(3, activation="relu"),
        "eval": SyncBatchNorm(3).eval(),
        "eval without statistics": SyncBatchNorm(3, track_running_stats=False).eval(),
        "frozen": SyncBatchNorm(3).freeze().train(),
        "alone in its group": SyncBatchNorm(3, process_group=groups_of_one[rank]),
        "outside its group": SyncBatchNorm(3, process_group=groups_of_one[1 - rank]),
    }

    def count(layer):
        outputs = []
        forward = count_collectives(lambda: outputs.append(layer(x, x)))
        return forward, count_collectives(outputs[0].sum().backward)

    return {name: count(layer) for name, layer in layers.items()}


def test_one_collective_each_way_and_only_in_training():
    for counts in run_ranks(2, collectives_by_mode):
        assert counts.pop("training") == (1, 1)
        assert set(counts.values()) == {(0, 0)}


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.bytes_sent = set(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        if op.namespace == "c10d":
            self.bytes_sent.append(args[1].nbytes)
        return op(*args, **(kwargs or {}))


def record_step(rank):
    layer, x = SyncBatchNorm(10, momentum=None), torch.randn(rank, 10, 2, requires_grad=True)
    with OpRecorder() as recorder:
        layer(x).sum().backward()
    return sorted(recorder.names), recorder.bytes_sent


def test_a_step_sends_the_documented_bytes_and_reads_nothing_on_the_host():
    for names, bytes_sent in run_ranks(2, record_step):
        assert bytes_sent == [16 * 10 + 8, 16 * 10]
        assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::_to_copy"} & set(names)


def input_gradient_on_first_rank_only(rank, x, dy, compiled):
    layer = SyncBatchNorm(3, dtype=torch.float64)
    if compiled:
        layer.compile(backend="aot_eager", fullgraph=True)
    x = share(x, [2, 3], rank).requires_grad_(rank == 0)
    layer(x).backward(share(dy, [2, 3], rank))
    return x.grad


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rank_that_needs_no_input_gradient_still_gives_its_sums(compiled):
    x, dy = torch.randn(2, 5, 3, 4, dtype=torch.float64)
    dx, unneeded = run_ranks(2, input_gradient_on_first_rank_only, x, dy, compiled)
    expected = reference.batch_norm_grad(dy, x, torch.ones(3), *reference.moments(x, 1), 1e-5, 1)
    torch.testing.assert_close(dx, expected[0][:2])
    assert unneeded is None


class PassesNone(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, dy: None)


def no_gradient_on_second_rank(rank, x, dy):
    x = share(x, [2, 3], rank).requires_grad_()
    y = SyncBatchNorm(3, dtype=torch.float64)(x)
    (PassesNone.apply(y) if rank == 1 else y).backward(share(dy, [2, 3], rank))
    return x.grad


def test_a_rank_whose_gradient_is_none_still_joins_the_collective():
    x, dy = torch.randn(2, 5, 3, 4, dtype=torch.float64)
    dxs = run_ranks(2, no_gradient_on_second_rank, x, dy)
    dy[2:] = 0
    expected = reference.batch_norm_grad(dy, x, torch.ones(3), *reference.moments(x, 1), 1e-5, 1)
    torch.testing.assert_close(torch.cat(dxs), expected[0])


def hard_batches(rank):
    layer, states = SyncBatchNorm(2, momentum=None), []
    with_inf = [[[9.0, 1.0]], [[11.0, torch.inf]]][rank]
    for x in (torch.empty(0, 2), torch.tensor(with_inf)):
        y = layer(x)
        y.sum().backward()
        states.append([buffer.tolist() for buffer in layer.buffers()])
    return states, y.isnan().tolist()


def test_empty_and_infinite_batches_spare_the_running_statistics_on_every_rank():
    for (after_empty, after_inf), is_nan in run_ranks(2, hard_batches):
        assert after_empty == [[0, 0], [1, 1], 0]
        assert after_inf == [[10, 0], [2, 1], 1]
        assert is_nan == [[False, True]]


def bad_inputs(rank):
    layer, x = SyncBatchNorm(3, affine=False), torch.randn(2, 3, 4)
    if rank == 0:  # These fail before the collective, so the other rank is not involved.
        with pytest.raises(RuntimeError, match="data_format"):
            layer(x.transpose(1, 2))
        with pytest.raises(ValueError, match="2 or more dimensions"):
            layer(x.flatten())
        with pytest.raises(RuntimeError, match="dtype"):
            layer(x.long())
    with pytest.raises(RuntimeError, match="side_input"):
        layer(x, x[:1])
    untouched = [buffer.tolist() for buffer in layer.buffers()]
    layer(x)
    return untouched, layer.num_batches_tracked.item()


def test_bad_input_changes_no_state_and_leaves_the_group_usable():
    assert run_ranks(2, bad_inputs) == [([[0, 0, 0], [1, 1, 1], 0], 1)] * 2


def lose_last_rank(rank, x, moment, fate):
    group = dist.new_group(timeout=timedelta(seconds=60))
    layers = torch.nn.Sequential(*(SyncBatchNorm(3, process_group=group) for _ in range(2)))
    model = DistributedDataParallel(layers)
    x = share(x, [2, 2, 2], rank).requires_grad_()
    model(x).square().sum().backward()
    before = {name: buffer.clone() for name, buffer in layers.named_buffers()}

    def fail(*_):
        if fate == "falls silent":
            time.sleep(4)
        os._exit(0)

    if fate == "falls silent":
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    if rank == 2 and moment == "forward":
        layers[1].register_forward_pre_hook(fail)
    elif rank == 2:
        layers[0].register_full_backward_pre_hook(fail)
    with pytest.raises(RuntimeError) as raised:
        model(x).square().sum().backward()
    return before, dict(layers.named_buffers()), str(raised.value)


@pytest.mark.parametrize(
    ("moment", "fate"), [("forward", "dies"), ("backward", "dies"), ("forward", "falls silent")]
)
def test_when_a_rank_is_lost_the_others_raise_with_whole_statistics(moment, fate):
    x = torch.randn(6, 3, 4)
    *survivors, lost = run_ranks(3, lose_last_rank, x, moment, fate)
    assert lost is None
    mean, variance = reference.moments(x, 1)
    for before, after, _ in survivors:
        assert after["0.num_batches_tracked"] == 2
        torch.testing.assert_close(after["0.running_mean"], (0.19 * mean).float())
        torch.testing.assert_close(
            after["0.running_var"], (0.81 + 0.19 * variance * 24 / 23).float()
        )
        assert after["1.num_batches_tracked"] == (1 if moment == "forward" else 2)
        assert torch.equal(after["1.running_var"], before["1.running_var"]) == (moment == "forward")
    torch.testing.assert_close(survivors[0][1], survivors[1][1], rtol=0, atol=0)
    if fate == "falls silent":
        assert any("timed out" in message.lower() for *_, message in survivors)
