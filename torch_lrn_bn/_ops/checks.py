"""The native kernels' checks, for fake and meta tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import check
from .activations import ACTIVATIONS, LEAKY_RELU

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)


class Checks:
    """Holds the other arguments of one call against its main tensor."""

    def __init__(self, op: str, name: str, main: Tensor, channel_dim: int | None = None) -> None:
        self.op, self.name, self.main = op, name, main
        integers = " or an integer dtype" if channel_dim is None else ""
        self.require(
            main.dtype in (_FLOATS + _INTEGERS if integers else _FLOATS),
            f"{name} must have dtype float32, float64, float16 or bfloat16{integers}, but got "
            f"{main.dtype}",
        )
        if channel_dim is not None:
            rank = main.dim()
            self.require(rank >= 2, f"{name} must have at least 2 dimensions, but got rank {rank}")
            self.require(
                -rank <= channel_dim < rank,
                f"channel_dim must be in [{-rank}, {rank - 1}], but got {channel_dim}",
            )
            self.channel_dim, self.channels = channel_dim % rank, main.shape[channel_dim]

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise RuntimeError(f"{self.op}: {message}")

    def _shape(self, name: str, tensor: Tensor, shape: Any, meaning: Callable[[], str]) -> None:
        def message() -> str:
            return f"{self.op}: {name} must have {meaning()}, but got {tuple(tensor.shape)}"

        check(tensor.dim() == len(shape), message)
        for size, expected in zip(tensor.shape, shape, strict=True):
            check(size == expected, message)

    def like_main(self, **tensors: Tensor | None) -> None:
        main = self.main
        for name, tensor in tensors.items():
            if tensor is not None:
                self._shape(
                    name, tensor, main.shape, lambda: f"{self.name}'s shape, {tuple(main.shape)}"
                )
                self.require(
                    tensor.dtype == main.dtype,
                    f"{name} must have the dtype of {self.name}, {main.dtype}, but got "
                    f"{tensor.dtype}",
                )

    def channel_vectors(self, *also: torch.dtype, **tensors: Tensor | None) -> None:
        def meaning() -> str:
            return (
                f"shape ({self.channels},), one value a channel on axis {self.channel_dim} of "
                f"{self.name} {tuple(self.main.shape)} (data_format chooses the axis)"
            )

        for name, tensor in tensors.items():
            if tensor is not None:
                self._shape(name, tensor, (self.channels,), meaning)
                self._parameter_dtype(name, tensor, *also)

    def _parameter_dtype(self, name: str, tensor: Tensor, *also: torch.dtype) -> None:
        self.require(
            tensor.dtype in (torch.float32, self.main.dtype, *also),
            f"{name} must have dtype float32 or that of {self.name}, {self.main.dtype}, "
            f"but got {tensor.dtype}",
        )

    def channel_matrices(self, **tensors: Tensor | None) -> None:
        """One value a channel, for all samples or for each."""
        shape = (self.main.shape[0], self.channels)
        for name, tensor in tensors.items():
            if tensor is not None and tensor.dim() == 2:
                self._shape(name, tensor, shape, lambda: f"shape {shape[1:]} or {shape}")
                self._parameter_dtype(name, tensor)
            else:
                self.channel_vectors(**{name: tensor})

    def slopes(self, slopes: Tensor | None, activation: int, by_sample: bool = False) -> None:
        if slopes is None:
            return
        needs = "a tensor for negative_slope needs the activation leaky_relu (3)"
        self.require(activation == LEAKY_RELU, needs)
        if slopes.shape == (1,):
            self._parameter_dtype("negative_slope", slopes)
        else:
            (self.channel_matrices if by_sample else self.channel_vectors)(negative_slope=slopes)

    def groups(self, num_groups: int, **statistics: Tensor) -> None:
        self.require(self.channel_dim != 0, "channel_dim must not be 0, which is the batch")
        check(
            num_groups > 0 and self.channels % num_groups == 0,
            lambda: (
                f"{self.op}: num_groups must be positive and divide the {self.channels} "
                f"channels on axis {self.channel_dim} of {self.name} {tuple(self.main.shape)} "
                f"(data_format chooses the axis), but got {num_groups}"
            ),
        )
        shape = (self.main.shape[0], num_groups)
        for name, tensor in statistics.items():
            self._shape(name, tensor, shape, lambda: f"shape {shape}")
            self._parameter_dtype(name, tensor, *_FLOATS)

    def norm_options(self, epsilon: float, activation: int, negative_slope: float) -> None:
        self.require(
            0 <= epsilon < math.inf, f"epsilon must be finite and non-negative, but got {epsilon}"
        )
        self.require(
            0 <= activation < len(ACTIVATIONS),
            f"activation must be from 0 to {len(ACTIVATIONS) - 1}, but got {activation}",
        )
        self.finite(negative_slope=negative_slope)

    def finite(self, **values: float) -> None:
        for name, value in values.items():
            self.require(abs(value) < math.inf, f"{name} must be finite, but got {value}")
