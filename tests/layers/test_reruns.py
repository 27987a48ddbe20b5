"""Each batch is counted once, whichever of a checkpoint's runs does it."""

import copy
import gc

import pytest
import torch
from equivalence import batch, conv, convert, norm, randomized
from torch import nn
from torch.utils.checkpoint import checkpoint


class CountsOnTheSecondRun(torch.autograd.Function):
    """A checkpoint that turns tracking off for its first run, as fairscale's does."""

    @staticmethod
    def forward(ctx, model, x):
        ctx.model, layers = model, [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
        ctx.save_for_backward(x)
        for tracks in False, True:
            for layer in layers:
                layer.track_running_stats = tracks
            if not tracks:
                y = model(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.model(x).backward(dy)
        return None, x.grad


def in_a_backward_hook(model, x):
    def hook(gradient):
        model(gradient)

    (y := x.sin()).register_hook(hook)
    return y


CALLS = {
    "counts on the second run": (CountsOnTheSecondRun.apply, CountsOnTheSecondRun.apply),
    "only in a backward hook": (in_a_backward_hook, in_a_backward_hook),
    "torch's checkpoint": (
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_statistics_are_stocks(name, momentum):
    original = randomized(nn.Sequential(conv(), norm(momentum=momentum), nn.ReLU()))
    models, batches = (original, convert(copy.deepcopy(original))), [batch() for _ in range(3)]
    for model, call in zip(models, CALLS[name], strict=True):
        for x in batches:
            call(model, x.clone().requires_grad_()).square().sum().backward()
        assert model[1].num_batches_tracked == 3
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("save_memory", [False, True])
def test_a_spent_graph_holds_no_tensor(save_memory):
    def tensors():
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    model = nn.Sequential(conv(), norm(), nn.ReLU(), conv()).double()
    convert(model, save_memory=save_memory)
    total, counts = 0, []
    for _ in range(4):
        loss = model(batch()).sum()
        loss.backward()
        total += loss
        counts.append(tensors())
    assert counts[1] == counts[3]
