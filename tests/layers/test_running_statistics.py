"""The guarantees about running statistics that torch's layers do not give."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torch_lrn_bn import nn

BATCH = [[9.0], [11.0]]


@pytest.fixture(params=[nn.FusedBatchNorm, nn.BatchNorm1d])
def make(request):
    return request.param


def state(layer):
    return layer.running_mean.item(), layer.running_var.item(), layer.num_batches_tracked.item()


def assigned(make, dtype):
    layer = make(1, momentum=1.0)
    layer.load_state_dict(torch.nn.BatchNorm1d(1, dtype=dtype).state_dict(), assign=True)
    return layer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "narrow",
    [
        lambda make, dtype: torch.nn.Sequential(make(1, momentum=1.0)).to(dtype)[0],
        lambda make, dtype: make(1, momentum=1.0).type(dtype),
        lambda make, dtype: make(1, momentum=1.0, dtype=dtype),
        assigned,
    ],
    ids=["to", "type", "constructor", "assign"],
)
def test_statistics_stay_float32(narrow, dtype, make, device):
    layer = narrow(make, dtype).to(device)
    y = layer(torch.tensor([[-300.0], [300.0]], dtype=dtype, device=device))
    assert (y.dtype, layer.weight.dtype) == (dtype, dtype)
    assert (layer.running_mean.dtype, layer.running_var.dtype) == (torch.float32, torch.float32)
    assert state(layer) == (0, 180000, 1)


def test_casts_never_round_the_statistics_to_16_bits(make):
    layer = make(1)
    layer.running_var.fill_(123456.789)
    before = layer.running_var.clone()
    assert_close(layer.half().bfloat16().float().running_var, before, rtol=0, atol=0)
    assert layer.double().running_var.dtype == torch.float64
    assert_close(layer.half().running_var, before, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_channel_that_is_not_finite_keeps_its_statistics(bad, make, device):
    layer = make(2, device=device)
    y = layer(torch.tensor([[bad, 9.0], [1.0, 11.0]], device=device))
    assert y[:, 0].isnan().all() and y[:, 1].isfinite().all()
    assert_close(layer.running_mean.tolist(), [0.0, 1.0])
    layer(torch.tensor([[9.0, 9.0], [11.0, 11.0]], device=device))
    assert layer.running_mean.tolist() == pytest.approx([1.0, 1.9])
    assert layer.running_var.tolist() == pytest.approx([1.1, 1.19])


@pytest.mark.parametrize("shape", [(0, 1), (2, 1, 0)])
def test_empty_batch_changes_nothing(shape, make, device):
    layer = make(1, momentum=None, device=device)
    layer(torch.empty(shape, device=device)).sum().backward()
    assert state(layer) == (0, 1, 0)
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (0, 0)
    layer(torch.tensor(BATCH, device=device))
    assert state(layer) == (10, 2, 1)


def selective_contexts():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


CHECKPOINTS = {
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "non-reentrant": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "selective": lambda f, x: checkpoint(f, x, use_reentrant=False, context_fn=selective_contexts),
    "nested": lambda f, x: checkpoint(
        lambda x: checkpoint(f, x, use_reentrant=False), x, use_reentrant=True
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointed_layer_counts_a_batch_once(kind, make, device):
    layer, plain = make(1, device=device), make(1, device=device)
    x = torch.tensor(BATCH, device=device, requires_grad=True)
    for expected in (1.0, 1.1, 1), (1.9, 1.19, 2):
        CHECKPOINTS[kind](lambda x: layer(x).exp(), x).sum().backward()
        assert state(layer) == pytest.approx(expected)
        plain(x).exp().sum().backward()
        assert_close(layer.weight.grad, plain.weight.grad)


def test_training_step_between_an_eval_forward_and_its_backward(make):
    layer, x = make(1, eps=1e-30), torch.tensor(BATCH, requires_grad=True)
    y = layer.eval()(x)
    layer.train()(x)
    y.sum().backward()
    assert (x.grad.tolist(), layer.weight.grad.item()) == ([[1], [1]], 20)


def test_tracking_switched_off_later(make):
    layer = make(1, eps=1e-30)
    layer.track_running_stats = False
    assert layer(torch.tensor(BATCH)).tolist() == [[-1], [1]]
    assert state(layer) == (0, 1, 0)


def test_frozen_layer_stays_fixed(make):
    layer = make(1)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), layer)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(torch.tensor(BATCH)).exp().sum().backward()
        optimizer.step()

    step()
    assert layer.freeze().freeze() is layer
    before, linear_before = copy.deepcopy(layer.state_dict()), model[0].weight.clone()
    model.train().requires_grad_()
    step()
    assert not layer.training
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(model[0].weight, linear_before)

    layer.unfreeze()
    step()
    assert all(not torch.equal(value, before[name]) for name, value in layer.state_dict().items())


def test_unfreeze_restores_what_freeze_changed(make):
    layer = make(1)
    layer.bias.requires_grad_(False)
    assert not layer.freeze().weight.requires_grad
    assert layer.unfreeze().training
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)
    assert not layer.freeze().eval().unfreeze().training
    assert layer.freeze().train().unfreeze().training


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("momentum", "mean"), [(0.1, 1), (None, 10)])
def test_a_float_counter(make, device, dtype, momentum, mean):
    layer = make(1, momentum=momentum, device=device)
    layer.num_batches_tracked = layer.num_batches_tracked.to(dtype)
    layer(torch.tensor(BATCH, device=device))
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (mean, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cumulative_average_leaves_out_a_batch_that_is_not_finite(make, compiled):
    layer = make(1, momentum=None)
    call = torch.compile(layer, backend="aot_eager") if compiled else layer
    for values in [[torch.inf], [0.0]], BATCH:
        call(torch.tensor(values))
    assert state(layer) == (10, 2, 1)


def test_each_channel_averages_the_batches_that_it_took(make, device):
    layer = make(2, momentum=None, device=device)
    for _ in range(2):
        for first, second in (torch.inf, 0), (10, 10), (torch.nan, 20), (20, 30):
            layer(torch.tensor([[first - 1.0, second - 1], [first + 1, second + 1]], device=device))
        assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([15, 15], [2, 2])
        layer.reset_running_stats()


def test_a_variance_that_float32_cannot_hold_is_left_out(make):
    layer = make(1)
    assert layer(torch.tensor([[-1e25], [1e25]])).flatten().tolist() == pytest.approx([-1, 1])
    assert state(layer) == (0, 1, 1)


def test_a_cumulative_average_with_no_counter_stands_still_as_torchs_does():
    layers = [package.BatchNorm1d(3, momentum=None) for package in (nn, torch.nn)]
    x = torch.randn(5, 3)
    for layer in layers:
        layer.num_batches_tracked = None
    assert_close(*(layer(x) for layer in layers))
    assert_close(*(layer.state_dict() for layer in layers))
