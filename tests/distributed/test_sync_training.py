"""Processes under DistributedDataParallel against the float64 formula on the whole batch."""

from dataclasses import dataclass

import pytest
import reference
import torch
import torch.distributed as dist
from gloo_ranks import needs_gloo, run_ranks, share
from torch.nn.parallel import DistributedDataParallel

from torch_lrn_bn.nn import SyncBatchNorm

pytestmark = needs_gloo
CHANNELS, STEPS, EPSILON = 5, 3, 1e-3


@dataclass
class Case:
    sizes: tuple[int, ...]
    plane: tuple[int, ...] = (3, 4)
    members: tuple[int, ...] | None = None  # the subgroup, within three processes
    data_format: str = "NCHW"
    activation: str | None = None
    slopes: tuple[float, ...] = ()  # a PReLU's
    side_input: bool = False
    momentum: float | None = 0.1
    mean: float = 0
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-10

    def batches(self):
        """x, the side input and y's gradient for each step."""
        sample = (CHANNELS, *self.plane) if self.data_format == "NCHW" else (*self.plane, CHANNELS)
        generator = torch.Generator().manual_seed(1)
        values = torch.randn(STEPS, 3, sum(self.sizes), *sample, generator=generator)
        values[:, 0] += self.mean
        return values.to(self.dtype)

    def parameters(self):
        dtype = torch.promote_types(self.dtype, torch.float32)
        return torch.tensor([[-1, 0, 1, 4, 0.5], [0.5, 1, 0, 3, -0.25]], dtype=dtype)


CASES = {
    "two even ranks": Case((4, 4)),
    "two uneven ranks": Case((1, 6), activation="relu"),
    "three uneven ranks": Case((5, 1, 3), activation="relu", side_input=True),
    "first rank empty": Case((0, 5), activation="relu6", side_input=True),
    "middle rank empty": Case((3, 0, 2), side_input=True, momentum=None),
    "one value a rank": Case((1, 1, 1), plane=()),
    "one value in all": Case((0, 1), plane=()),
    "channels last": Case((2, 3, 1), data_format="NHWC", activation="relu6"),
    "mean of 1000": Case((7, 2, 4), plane=(16, 16), mean=1000, dtype=torch.float32, tolerance=1e-4),
    "bfloat16": Case((3, 4), activation="relu", dtype=torch.bfloat16, tolerance=1e-2),
    "PReLU": Case((2, 0, 3), activation="leaky_relu", slopes=(0.25, -1, 0, 2, 3), side_input=True),
    "PReLU, one slope": Case((1, 4), data_format="NHWC", activation="leaky_relu", slopes=(0.5,)),
    "subgroup": Case((2, 5), members=(0, 2), activation="relu", side_input=True),
}


def train_on_share(rank, case):
    group = case.members and dist.new_group(case.members)
    if case.members:
        if rank not in case.members:
            return None
        rank = case.members.index(rank)
    options = {"data_format": case.data_format, "activation": case.activation}
    if case.slopes:
        options["negative_slope"] = torch.nn.Parameter(torch.tensor(case.slopes))
    layer = SyncBatchNorm(CHANNELS, EPSILON, case.momentum, process_group=group, **options)
    layer.weight, layer.bias = map(torch.nn.Parameter, case.parameters().unbind())
    layer.to(layer.weight.dtype)
    model = DistributedDataParallel(layer, process_group=group)
    steps = []
    for batch in case.batches():
        x, side, dy = (share(tensor, case.sizes, rank).requires_grad_() for tensor in batch)
        model.zero_grad()
        y = model(x, side if case.side_input else None)
        y.backward(dy)
        own = {"y": y.detach(), "dx": x.grad} | ({"dside": side.grad} if case.side_input else {})
        # DistributedDataParallel averages the ranks' parts.
        common = {"dscale": layer.weight.grad, "doffset": layer.bias.grad}
        common |= {"dslopes": layer.negative_slope.grad} if case.slopes else {}
        common = {name: grad * len(case.sizes) for name, grad in common.items()}
        steps.append((own, common | {name: value.clone() for name, value in layer.named_buffers()}))
    return steps


def expected_steps(case):
    dim = 1 if case.data_format == "NCHW" else -1
    running_mean, running_var = torch.zeros(CHANNELS).double(), torch.ones(CHANNELS).double()
    for step, (x, side, dy) in enumerate(case.batches().double(), 1):
        x, side, scale, offset, slopes = (
            tensor.double().clone().requires_grad_()
            for tensor in (x, side, *case.parameters(), torch.tensor(case.slopes))
        )
        added = side if case.side_input else None
        z = reference.batch_norm(x, scale, offset, epsilon=EPSILON, dim=dim, side=added)
        y = (
            reference.prelu(z, slopes, dim)
            if case.slopes
            else reference.activate(z, case.activation)
        )
        y.backward(dy)
        mean, variance = reference.moments(x.detach(), dim)
        count, weight = x.numel() // CHANNELS, case.momentum or 1 / step
        running_mean = running_mean.lerp(mean, weight)
        running_var = running_var.lerp(variance * count / max(count - 1, 1), weight)
        yield {
            "y": y.detach(),
            "dx": x.grad,
            "dside": side.grad,
            "dscale": scale.grad,
            "doffset": offset.grad,
            "dslopes": slopes.grad,
            "running_mean": running_mean,
            "running_var": running_var,
            "num_batches_tracked": torch.tensor(step).double(),
        }


@pytest.mark.parametrize("name", CASES)
def test_ranks_equal_one_process_on_the_whole_batch(name):
    case = CASES[name]
    results = run_ranks(3 if case.members else len(case.sizes), train_on_share, case)
    members = [steps for steps in results if steps is not None]
    assert len(members) == len(case.sizes)
    for expected, *ranks in zip(expected_steps(case), *members, strict=True):
        owns, commons = zip(*ranks, strict=True)
        for common in commons[1:]:
            torch.testing.assert_close(common, commons[0], rtol=0, atol=0)
        actual = {key: torch.cat([own[key] for own in owns]) for key in owns[0]} | commons[0]
        for key, value in actual.items():
            atol = case.tolerance * max(1, expected[key].abs().max().item())
            torch.testing.assert_close(
                {key: value.double()}, {key: expected[key]}, rtol=0, atol=atol
            )
