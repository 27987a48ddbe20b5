"""What a kind of norm has to provide."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .running_stats import Tracking
from .tail import Tail

# Plain tuples, as making a named one takes as long as a small kernel.
Saved = tuple[Any, ...]
SAVED = (
    *("x", "scale", "offset", "side_input", "negative_slopes"),
    *("mean", "variance", "y", "forward_scale"),
)
# y; the mean and the variance that it used; copies of scale and offset, or None; the peers' count.
Results = tuple[Any, ...]
Wanted = tuple[bool, ...]  # the gradients of the first five, and those of given statistics


class Norm(Protocol):
    """A norm's settings and state for one call, as a named tuple."""

    @property
    def epsilon(self) -> float: ...

    @property
    def channel_dim(self) -> int: ...

    @property
    def groups(self) -> int | None:
        """In each sample, or 0 for one a channel. None where a mean spans the whole batch."""

    @property
    def of_input(self) -> bool:
        """Whether it takes statistics of its input. Else it normalises by the running ones."""

    @property
    def tracking(self) -> Tracking: ...

    @property
    def peers(self) -> object:
        """The processes that it shares its statistics with, or None."""

    def output_dtype(self, x: Tensor) -> torch.dtype: ...

    def forward(
        self, x: Tensor, scale: Tensor | None, offset: Tensor | None, tail: Tail
    ) -> Results:
        """One eager op, with all side effects."""

    def unstarted(self) -> "Norm":
        """Without the tensors that `started` gave it."""

    def output(
        self,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        tail: Tail,
        mean: Tensor,
        variance: Tensor,
    ) -> Tensor:
        """The same output again, to the bit."""

    def in_steps(self, call: "NormCall") -> Tensor:
        """The call as several ops, for whatever traces or transforms it, or to synchronise."""

    def started(self, call: "NormCall") -> "Norm":
        """Has the call's side effects, or raises its errors. Returns a norm that has none."""

    def gradients(
        self,
        dy: Tensor,
        saved: Saved,
        count: Tensor | None,
        activation: int,
        negative_slope: float,
        wanted: Wanted,
    ) -> tuple[Any, ...]:
        """In the order of `Wanted`. Those that are not wanted may be anything."""


class NormCall(NamedTuple):
    """activation(norm(x) * scale + offset + side_input). In a graph, nodes stand for tensors."""

    x: Tensor
    scale: Tensor | None
    offset: Tensor | None
    norm: Norm
    tail: Tail
