"""Holds a converted model against its original, and counts what really ran fused."""

import copy

import reference
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_lrn_bn

CHANNELS = 4
ACTIVATION_NAMES = {code: [name] * bool(name) for name, code in reference.ACTIVATION_CODES.items()}


def batch(shape=(3, CHANNELS, 5, 5)):
    return 3 * torch.randn(shape, dtype=torch.float64)


def conv(kernel_size=1):
    return nn.Conv2d(CHANNELS, CHANNELS, kernel_size, padding=kernel_size // 2)


def norm(**options):
    return nn.BatchNorm2d(CHANNELS, **options)


def randomized(model):
    """In float64, with batch norm state that would show a mix-up, and values beyond ReLU6's 6."""
    for layer in model.double().modules():
        if isinstance(layer, nn.GroupNorm | nn.InstanceNorm2d | nn.PReLU):
            for parameter in layer.parameters():
                nn.init.normal_(parameter)
        if getattr(layer, "running_mean", None) is not None:
            nn.init.normal_(layer.running_mean, std=0.3)
            nn.init.uniform_(layer.running_var, 0.5, 2)
            for parameter in layer.parameters():
                nn.init.normal_(parameter, std=2)
    return model


def convert(model, **options):
    """The planner is tested on tensors that are too small to be worth waiting for."""
    return torch_lrn_bn.convert(model, min_elements=0, **options)


def pair(model):
    original = randomized(model)
    return original, convert(copy.deepcopy(original))


class FusedCalls(TorchDispatchMode):
    """Lists the forward calls of norm ops that had an add or an activation."""

    def __init__(self):
        super().__init__()
        self.patterns = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_lrn_bn" and "grad" not in op.name():
            named = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
            add = ["add"] if named.get("side_input") is not None else []
            is_prelu = named.get("negative_slopes") is not None
            if parts := add + (
                ["prelu"] if is_prelu else ACTIVATION_NAMES[named.get("activation", 0)]
            ):
                self.patterns.append(" + ".join(parts))
        return op(*args, **(kwargs or {}))


def fused_calls(model, *args, **kwargs):
    with FusedCalls() as calls:
        copy.deepcopy(model)(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
    return calls.patterns


def step(model, args, kwargs):
    """Everything that a forward and a backward pass produce or change."""
    torch.manual_seed(1)
    model.zero_grad()
    leaves = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(), args)
    inputs = tree_map_only(torch.Tensor, torch.clone, leaves)
    outputs = [y for y in tree_leaves(model(*inputs, **kwargs)) if y is not None]
    assert all(type(y) is torch.Tensor for y in outputs)
    losses = [(y * torch.randn(y.shape)).sum() for y in outputs if y.requires_grad]
    if losses:
        sum(losses).backward()
    return {
        "outputs": outputs,
        "inputs afterwards": inputs,
        "input gradients": tree_map_only(torch.Tensor, lambda x: x.grad, leaves),
        "gradients": [parameter.grad for parameter in model.parameters()],
        "state": list(model.state_dict().values()),
    }


def assert_same(original, converted, *args, **kwargs):
    args = args or (batch(),)
    for training in (True, False, True):
        expected = step(original.train(training), args, kwargs)
        actual = step(converted.train(training), args, kwargs)
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
