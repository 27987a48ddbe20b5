"""Both routes beside collectives that are not theirs."""

import copy

import pytest
import torch
import torch.distributed as dist
from equivalence import batch, conv, convert, norm, randomized
from gloo_ranks import needs_gloo, run_ranks
from peaks import peak_bytes
from torch import nn

import torch_lrn_bn as tlb

pytestmark = needs_gloo


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(conv(), norm(), nn.ReLU(), conv())

    def forward(self, x):
        return super().forward(x)


class Reduces(Unit):
    def forward(self, x):
        y = self[2](self[1](self[0](x)))
        dist.all_reduce(y.data)
        return self[3](y)


def compiled(model):
    model.compile(backend="torch_lrn_bn", options={"save_memory": True})
    return model


def gradients(model, x):
    model(x).sin().sum().backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]


def reduce_an_output(rank):
    original, x = randomized(Reduces()), batch() * (1 + rank) - rank
    routes = [lambda model: convert(model, save_memory=True), compiled]
    with pytest.warns(UserWarning, match="saves nothing"):
        actual = [gradients(route(copy.deepcopy(original)), x) for route in routes]
    torch.testing.assert_close(actual, [gradients(original, x)] * 2, rtol=1e-9, atol=1e-9)


def test_an_all_reduce_of_an_output():
    run_ranks(2, reduce_an_output)


class NormStage(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def shard(rank, by_block):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    original, mesh = randomized(NormStage(Unit(), Unit())), init_device_mesh("cpu", (2,))
    model, x = copy.deepcopy(original), batch() + rank
    for each in original, model:
        for part in (*each, each):
            fully_shard(part, mesh=mesh)
    for part in model if by_block else [model]:
        compiled(part)
    for _ in range(2):
        torch.testing.assert_close(gradients(model, x), gradients(original, x))
    assert tlb.backend_report().fused


@pytest.mark.parametrize("by_block", [False, True])
def test_fsdp2_through_the_backend(by_block):
    run_ranks(2, shard, by_block)


def within_a_budget(rank, wrap):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    x, results, peaks = torch.randn(4, 4, 96, 96).double() + rank, [], []
    for budget in None, 0.6:
        torch.compiler.reset()
        torch.manual_seed(0)
        stages = [NormStage(*(Unit() for _ in range(4))) for _ in range(3)]
        call = model = randomized(tlb.convert_sync_batchnorm(NormStage(*stages)))
        if wrap == "ddp":  # each of these fills a bucket, which cuts the model into graphs
            for stage in model:
                stage.table = nn.Parameter(torch.zeros(1 << 17, dtype=torch.float64))
                stage.register_forward_hook(lambda stage, _, y: y + stage.table[0])
            call = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        for part in (*model, model) if wrap == "fsdp2" else ():
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        call = torch.compile(call, backend="torch_lrn_bn", options={"memory_budget": budget})
        results.append([gradients(call, x) for _ in range(3)])
        model.zero_grad()
        peaks.append(peak_bytes(lambda call=call: call(x).sum().backward()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    plan = tlb.backend_report().plans[-1]
    assert 0.85 * plan.budget < peaks[1] <= plan.budget < 0.65 * peaks[0]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_a_budget_over_the_graphs_of_a_wrapped_model(wrap):
    run_ranks(2, within_a_budget, wrap)
