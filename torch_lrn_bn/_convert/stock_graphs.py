"""The layers that torch.nn has no class for, as torch.fx modules that need only torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .._ops.activations import ACTIVATIONS, activation_code
from .._ops.arguments import channel_dim_of
from .._ops.channel_norms import LayerNorm, ResponseNorm


def is_channels_last(layer: Any) -> bool:
    return channel_dim_of(layer.data_format) == -1


class _Builder:
    """Offers the input as (N, C, L), and gives a result of that shape the input's shape."""

    def __init__(self, channels_last: bool) -> None:
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.channel_dim = -1 if channels_last else 1

    def argument(self, name: str, *default: object) -> Any:
        return self.tracer.create_proxy("placeholder", name, default, {})

    def flatten(self, x: Any) -> Any:
        self.channels_first = x.movedim(self.channel_dim, 1)
        return self.channels_first.unsqueeze(-1).flatten(2).contiguous()

    def unflatten(self, y: Any) -> Any:
        return y.reshape_as(self.channels_first).movedim(1, self.channel_dim)

    def module(self, result: Any, children: dict[str, Any], name: str) -> nn.Module:
        self.graph.output(result.node)
        return fx.GraphModule(children, self.graph, name)


def fused_norm(
    norm: nn.Module, channels_last: bool, activation: str | None, negative_slope: float | Tensor
) -> nn.Module:
    builder = _Builder(channels_last)
    x, side_input = builder.argument("x"), builder.argument("side_input", None)
    y: Any = builder.tracer.create_proxy("call_module", "norm", (builder.flatten(x),), {})
    # A graph cannot branch. This is the tensor itself, or 0 for None.
    side_input = builder.tracer.create_proxy("call_function", getattr, (side_input, "real", 0), {})
    side_input.node.meta["is_wrapped"] = True  # unpickling traces the module again
    y = builder.unflatten(y) + side_input
    members: dict[str, Any] = {"norm": norm}
    if isinstance(negative_slope, nn.Parameter):
        members["negative_slope"] = negative_slope
        slopes: Any = builder.tracer.create_proxy("get_attr", "negative_slope", (), {})
        y = F.prelu(y.movedim(builder.channel_dim, 1), slopes).movedim(1, builder.channel_dim)
    else:
        y = ACTIVATIONS[activation_code(activation)].value(y, float(negative_slope))
    name = "FusedGroupNorm" if isinstance(norm, nn.GroupNorm) else "FusedBatchNorm"
    return builder.module(y, members, name)


def channel_norm(layer: Any) -> nn.Module:
    """It has the layer's own parameters, under their names."""
    builder = _Builder(is_channels_last(layer))
    given = builder.argument("x")
    members = {name: v for name in ("weight", "bias") if (v := getattr(layer, name)) is not None}
    # The product with a float32 tensor widens 16 bits alone.
    x = builder.flatten(given) * given.new_ones(1, dtype=torch.float32)
    weight, bias = (
        builder.tracer.create_proxy("get_attr", name, (), {}).unsqueeze(-1)
        if name in members
        else missing  # type: ignore[attr-defined]
        for name, missing in (("weight", 1), ("bias", 0))
    )
    if layer._kind is ResponseNorm:
        lengths = x.norm(dim=2, keepdim=True)
        y = x + weight * x * (lengths / (lengths.mean(1, keepdim=True) + layer.eps)) + bias
    else:
        x = x - x.mean(1, keepdim=True) if layer._kind is LayerNorm else x
        y = x * (x.square().mean(1, keepdim=True) + layer.eps).rsqrt() * weight + bias
    y = ACTIVATIONS[activation_code(layer.activation)].value(y, layer.negative_slope)
    return builder.module(builder.unflatten(y).type_as(given), members, type(layer).__name__)


def lrn(
    before: int, after: int, bias: float, alpha: float, beta: float, channels_last: bool
) -> nn.Module:
    builder = _Builder(channels_last)
    x = builder.flatten(builder.argument("input"))
    windows = F.pad(x * x, (0, 0, before, after)).unfold(1, before + after + 1, 1)
    y = x * torch.pow(windows.sum(-1) * alpha + bias, -beta)
    return builder.module(builder.unflatten(y), {}, "LRN")
