"""`convert` and the converters to synchronised layers, in either order."""

import copy

import pytest
import torch
from gloo_ranks import needs_gloo, run_ranks, share
from torch.nn.parallel import DistributedDataParallel

import torch_lrn_bn
from torch_lrn_bn import convert_sync_batchnorm, nn, revert, save_memory

SIZES = [3, 0, 2]


class Residual(torch.nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        torch.manual_seed(1)
        self.stem = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ReLU6(inplace=True))
        self.convolution = torch.nn.Conv2d(3, 3, 1, bias=False)
        self.norm = torch.nn.BatchNorm2d(3)
        self.shortcut = torch.nn.BatchNorm2d(3) if projects else torch.nn.Identity()
        self.double()

    def forward(self, x):
        out = self.norm(self.convolution(self.stem(x)))
        out += self.shortcut(x)
        return out.relu()


def convert(model):
    return torch_lrn_bn.convert(model, min_elements=0)


def stock_convert(model):
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)


ORDERS = {
    "fuse, synchronise": (convert, convert_sync_batchnorm),
    "synchronise, fuse": (convert_sync_batchnorm, convert),
    "torch's converter, fuse": (stock_convert, convert),
    "fuse, synchronise, torch's converter": (convert, convert_sync_batchnorm, stock_convert),
    "fuse, torch's converter": (convert, stock_convert),
}
ORDERS_ON_CPU = list(ORDERS)[:-1]  # The last ends on torch's layer.


def converted(order, projects=False):
    model = Residual(projects)
    for conversion in ORDERS[order]:
        model = conversion(model)
    return model


def step(model, x, dy):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(dy)
    return y.detach(), x.grad


def distributed_step(rank, order, projects, hooked_rank, x, dy):
    model = converted(order, projects)
    if rank == hooked_rank:
        model.norm.register_forward_hook(lambda *_: None)
    parallel_model = DistributedDataParallel(model)
    with torch.profiler.profile() as profile:
        y, dx = step(parallel_model, share(x, SIZES, rank), share(dy, SIZES, rank))
    grads = [parameter.grad * len(SIZES) for parameter in model.parameters()]
    return y, dx, grads, model.state_dict(), [event.name for event in profile.events()]


def check_against_one_process(order, projects=False, hooked_rank=None):
    """Returns the names of the ops that each rank ran."""
    x, dy = torch.randn(2, sum(SIZES), 3, 4, 4, dtype=torch.float64)
    results = run_ranks(len(SIZES), distributed_step, order, projects, hooked_rank, x, dy)
    ys, dxs, grads, states, op_names = zip(*results, strict=True)
    whole = Residual(projects)
    torch.testing.assert_close((torch.cat(ys), torch.cat(dxs)), step(whole, x, dy))
    torch.testing.assert_close(grads[0], [parameter.grad for parameter in whole.parameters()])
    torch.testing.assert_close(states[0], whole.state_dict())
    torch.testing.assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)
    return op_names


@needs_gloo
@pytest.mark.parametrize("order", ORDERS_ON_CPU)
def test_a_fused_model_stays_fused_and_equals_one_process(order):
    for names in check_against_one_process(order):
        assert names.count("gloo:all_gather") == 2 * 2
        assert not {"aten::relu", "aten::hardtanh_"} & set(names)


@needs_gloo
@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize("hooked_rank", [None, 0])
def test_collectives_keep_their_order_where_a_hook_unfuses_one_rank(projects, hooked_rank):
    check_against_one_process("fuse, synchronise", projects, hooked_rank)


def steps_under_ddp(rank, synchronises, route, x, dy):
    """Without and with save_memory."""
    model = torch.nn.Sequential(Residual(projects=True), torch.nn.Conv2d(3, 3, 1).double())
    if synchronises:
        convert_sync_batchnorm(model)
    stock, results = copy.deepcopy(model), []
    x, dy = (share(tensor, [3, 2], rank) for tensor in (x, dy))
    for each, saves in (stock, False), (copy.deepcopy(model), False), (model, True):
        call = DistributedDataParallel(convert(each) if route == "convert" and results else each)
        if route == "backend" and results:
            call = torch.compile(call, backend="torch_lrn_bn")
        step(call, x, dy)  # compiles
        with torch.profiler.profile() as profile:
            outputs = step(save_memory()(call.forward) if saves else call, x, dy)
        names = [event.name for event in profile.events()]
        values = outputs, [parameter.grad for parameter in each.parameters()], each.state_dict()
        forwards = names.count("torch_lrn_bn::_fused_batch_norm_output")
        results.append((values, names.count("gloo:all_gather"), forwards))
    return results


@needs_gloo
@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("route", ["convert", "backend"])
def test_both_routes_and_save_memory_under_ddp(synchronises, route):
    x, dy = torch.randn(2, 5, 3, 4, 4, dtype=torch.float64)
    for results in run_ranks(2, steps_under_ddp, synchronises, route, x, dy):
        (stock, plain, saving), gathers, (_, forwards, with_recomputation) = zip(
            *results, strict=True
        )
        torch.testing.assert_close(plain, stock)
        torch.testing.assert_close(saving, plain, rtol=0, atol=0)
        assert gathers == (6 * synchronises,) * 3
        assert with_recomputation > forwards


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("training", [True, False])
def test_no_order_changes_what_one_process_computes(order, training):
    x, dy = torch.randn(2, 4, 3, 4, 4, dtype=torch.float64)
    expected = step(Residual().train(training), x, dy)
    torch.testing.assert_close(step(converted(order).train(training), x, dy), expected)


def test_convert_and_revert_keep_the_process_group():
    group = object()
    model = convert(torch.nn.SyncBatchNorm.convert_sync_batchnorm(Residual(), group))
    assert (type(model.norm), model.norm.process_group) == (nn.SyncBatchNorm, group)
    model = revert(model)
    assert (type(model.norm), model.norm.process_group) == (torch.nn.SyncBatchNorm, group)
