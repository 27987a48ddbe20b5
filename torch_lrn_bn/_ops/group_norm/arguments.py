"""The ops' arguments by name, each in its schema's order."""

from typing import NamedTuple

from torch import Tensor


class Arguments(NamedTuple):
    """Of `fused_group_norm`."""

    x: Tensor
    num_groups: int
    scale: Tensor | None
    offset: Tensor | None
    epsilon: float
    channel_dim: int
    side_input: Tensor | None
    activation: int
    negative_slope: float
    negative_slopes: Tensor | None


class GradArguments(NamedTuple):
    """Of `fused_group_norm_grad`."""

    y_backprop: Tensor
    x: Tensor
    num_groups: int
    scale: Tensor | None
    mean: Tensor
    variance: Tensor
    epsilon: float
    channel_dim: int
    offset: Tensor | None
    side_input: Tensor | None
    activation: int
    negative_slope: float
    negative_slopes: Tensor | None
    y: Tensor | None
    side_grad: bool
    forward_scale: Tensor | None

    def has_dz(self) -> bool:
        return self.side_grad and (self.side_input is not None or self.y is not None)
