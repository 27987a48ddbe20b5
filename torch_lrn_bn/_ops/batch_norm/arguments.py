"""The ops' arguments by name, each in its schema's order."""

from typing import Any, NamedTuple

from torch import Tensor

from ..activations import DEFAULT_SLOPE


class Arguments(NamedTuple):
    """Of `fused_batch_norm`."""

    x: Tensor
    scale: Tensor | None
    offset: Tensor | None
    mean: Any = None
    variance: Any = None
    epsilon: float = 1e-4
    channel_dim: int = -1
    is_training: bool = True
    exponential_avg_factor: float = 1.0
    side_input: Tensor | None = None
    activation: int = 0
    negative_slope: float = DEFAULT_SLOPE
    float64_reserves: bool = False
    negative_slopes: Tensor | None = None


class GradArguments(NamedTuple):
    """Of `fused_batch_norm_grad`."""

    y_backprop: Tensor
    x: Tensor
    scale: Tensor | None
    mean: Tensor
    variance: Tensor
    epsilon: float
    channel_dim: int
    is_training: bool
    offset: Tensor | None
    activation: int
    negative_slope: float
    forward_scale: Tensor | None
