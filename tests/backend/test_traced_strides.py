"""The backend gives eager mode's strides after calls that torch traces with others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CALLS = {
    "group norm": (4, lambda x: F.group_norm(x, 2)),
    "checkpointed roll": (4, lambda x: checkpoint(lambda x: x.roll(1, 2), x, use_reentrant=False)),
    "roll": (4, lambda x: x.roll(1, 2)),
    "channel shuffle": (4, nn.ChannelShuffle(2)),
    "unpooling": (4, lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "log sigmoid": (4, F.logsigmoid),
    "rrelu": (4, nn.RReLU()),
    "reflection": (5, nn.ReflectionPad3d(1)),
    "replication": (5, nn.ReplicationPad3d(1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_follows_keeps_eager_modes_strides(name):
    rank, first = CALLS[name]
    conv = getattr(nn, f"Conv{rank - 2}d")(4, 4, 3, padding=1, dtype=torch.float64)
    x = torch.randn(2, *[8] * (rank - 2), 4, dtype=torch.float64).movedim(-1, 1).requires_grad_()

    def function(x):
        y = first(x)
        plain = y.clone(memory_format=torch.contiguous_format)
        return (
            F.dropout(conv(y)),
            F.instance_norm(y),
            (y + F.batch_norm(plain, None, None, training=True)).relu(),
            checkpoint(conv, y, use_reentrant=False),
        )

    def step(call):
        torch.manual_seed(1)
        outputs = call(x)
        return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), (x, conv.weight))

    torch.compiler.reset()
    compiled = torch.compile(function, backend="torch_lrn_bn", options={"channels_last": True})
    (outputs, gradients), (expected, expected_gradients) = step(compiled), step(function)
    torch.testing.assert_close(outputs, expected, check_stride=True)
    torch.testing.assert_close(gradients, expected_gradients)
