"""Every tensor argument of every op, with its memory freed, cut short or on another device."""

import random

import pytest
import torch
from kernel_cases import ops, scramble

import torch_lrn_bn
from torch_lrn_bn._compat import native_op_names

CHANNELS = 3
FULL_SIZE = {"input", "input_grads", "input_image", "output_image", "features", "gradients"}
FULL_SIZE |= {"x", "y", "y_backprop", "side_input"}
SPECIAL = {
    "num_batches_tracked": lambda: torch.tensor(3),
    "total_count": lambda: torch.tensor(8.0, dtype=torch.float64),
    "gathered_moments": lambda: torch.ones(2, 1 + 2 * CHANNELS, dtype=torch.float64),
    "gathered_sums": lambda: torch.ones(2, 2 * CHANNELS, dtype=torch.float64),
}
NUMBERS = {"channel_dim": 1, "activation": 1, "exponential_avg_factor": 0.5, "radius_after": 1}
BY_TYPE = {"int": 1, "float": 0.1, "Optional[float]": 0.1, "bool": True}


def arguments(op, victim, rng):
    """Valid ones, with every optional tensor that may go with `victim`."""
    named = {}
    for argument in op._schema.arguments:
        name, kind = argument.name, str(argument.type)
        if "Tensor" not in kind:
            named[name] = NUMBERS[name] if name in NUMBERS else BY_TYPE[kind]
        elif name in SPECIAL:
            named[name] = SPECIAL[name]()
        else:
            shape = (2, CHANNELS, 4) if name in FULL_SIZE else (CHANNELS,)
            named[name] = scramble(torch.rand(shape) + 1, rng)
    if {"y", "side_input"} <= named.keys():
        named["side_input" if victim == "y" else "y"] = None
    if "num_groups" in named:
        named |= {name: torch.ones(2, 1) for name in ("mean", "variance") if name in named}
    if "activation" in named and "negative_slopes" in named:
        named |= {"activation": 3} if victim == "negative_slopes" else {"negative_slopes": None}
    return named


def reach(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (tensor.storage_offset() + last + 1) * tensor.itemsize


DAMAGES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0) is None or tensor,
    "short": lambda tensor: tensor.untyped_storage().resize_(reach(tensor) - 1) is None or tensor,
    "meta": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", sorted(native_op_names()))
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_op_refuses_and_changes_nothing(name, damage, mode):
    op, rng = getattr(ops, name).default, random.Random(0)
    victims = [a.name for a in op._schema.arguments if "Tensor" in str(a.type)]
    if damage == "meta" and len(victims) == 1:
        assert op(
            **arguments(op, None, rng) | {victims[0]: torch.ones(2, 3, device="meta")}
        ).is_meta
        return
    for victim in victims * 4:
        named = arguments(op, victim, rng)
        op(**named)
        others = {n: t for n, t in named.items() if isinstance(t, torch.Tensor) and n != victim}
        before = {n: tensor.clone() for n, tensor in others.items()}
        named[victim] = DAMAGES[damage](named[victim])
        message = "must be on the device" if damage == "meta" else "freed or shrunk"
        with mode(), pytest.raises(RuntimeError, match=message):
            op(**named)
        torch.testing.assert_close(others, before, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("victim", ["x", "weight", "bias", "running_mean", "running_var"])
def test_a_layer_refuses_a_freed_tensor(victim, fused, training):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(CHANNELS), torch.nn.ReLU()).train(training)
    layer, x = torch_lrn_bn.convert(model, fuse=fused, min_elements=0)[0], torch.randn(4, CHANNELS)
    (x if victim == "x" else getattr(layer, victim)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        model(x)
    assert layer.num_batches_tracked == 0


def test_backward_refuses_a_weight_that_was_freed_after_forward():
    layer = torch_lrn_bn.nn.FusedBatchNorm(CHANNELS)
    y = layer(torch.randn(4, CHANNELS))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"scale .* freed or shrunk"):
        y.sum().backward()


@pytest.mark.parametrize("channels", [2**62 + 16, 2**61, 2**59])
def test_an_empty_tensor_with_too_many_channels(channels):
    x, vector = torch.empty(0, channels), torch.ones(1).expand(channels)
    for call in (
        lambda: ops._fused_batch_norm_grad(
            x, x, None, vector, vector, 0.1, 1, False, None, 0, 0.0, parameter_grads=False
        ),
        lambda: ops._fused_batch_norm_output(x, None, None, None, 0.1, 1, 0, 0.0, vector, vector),
        lambda: ops._batch_norm_moments(x, 1),
    ):
        with pytest.raises(RuntimeError, match="too many"):
            call()
