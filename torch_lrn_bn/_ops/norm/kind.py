"""What a kind of norm has to provide."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..arguments import statistics_dtype
from ..function import Gradients
from .axes import Axes
from .running_stats import UNTRACKED, Tracking
from .steps import PRELU, Step
from .tail import Tail

# Plain tuples, as making a named one takes as long as a small kernel.
Saved = tuple[Any, ...]
SAVED = (
    *("x", "scale", "offset", "side_input", "negative_slopes"),
    *("mean", "variance", "y", "forward_scale", "total_count"),
)
# y; the mean and the variance that it used; copies of scale and offset, or None; the peers' count.
Results = tuple[Any, ...]
Wanted = tuple[bool, ...]  # the gradients of the first five, and those of given statistics
Peers = tuple[Any, int]  # a process group, or in a graph its name, and its size

KINDS_BY_NAME: dict[str, type["Norm"]] = {}


class _Settings(NamedTuple):
    epsilon: float
    channel_dim: int
    of_input: bool = True  # whether it takes statistics, or normalises by the running ones
    tracking: Tracking = UNTRACKED
    num_groups: int = 1
    widens: bool = False  # y is float32 though x has 16 bits, as under CUDA's autocast
    peers: Peers | None = None
    taken: Results | None = None  # once started: mean, variance, and the peers' count


class Norm(_Settings):
    """A norm's settings and state for one call. Each kind is a subclass."""

    __slots__ = ()
    name: ClassVar[str]  # by which a graph holds it
    takes_activation: ClassVar[bool] = True
    takes_side_input: ClassVar[bool] = True  # and a PReLU's slopes, and a mask from its output

    def __init_subclass__(cls) -> None:
        KINDS_BY_NAME[cls.name] = cls

    @classmethod
    def objection_to(cls, step: Step) -> str | None:
        """Why its kernels cannot take that in."""
        if not cls.takes_activation:
            return f"{cls.name} takes no add or activation"
        if not cls.takes_side_input and (step.name == "add" or step is PRELU):
            return f"{cls.name} takes no {step.name}"
        return None

    def axes(self, x: Tensor) -> Axes:
        """What it reduces over."""
        raise NotImplementedError

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return statistics_dtype(x) if self.widens else x.dtype

    def forward(self, call: "NormCall") -> Results:
        """One eager op, with all side effects."""
        raise NotImplementedError

    def output(self, call: "NormCall", mean: Tensor, variance: Tensor) -> Tensor:
        """The same output again, to the bit."""
        raise NotImplementedError

    def in_steps(self, call: "NormCall") -> Tensor:
        """The call as several ops, for whatever traces or transforms it."""
        raise NotImplementedError

    def started(self, call: "NormCall") -> "Norm":
        """Has the call's side effects, or raises its errors. Returns a norm that has none."""
        return self

    def gradients(
        self, dy: Tensor, saved: Saved, activation: int, negative_slope: float, wanted: Wanted
    ) -> Gradients:
        """Of the first five, and of given statistics. Those that are not wanted may be anything."""
        raise NotImplementedError


class NormCall(NamedTuple):
    """activation(norm(x) * scale + offset + side_input). In a graph, nodes stand for tensors."""

    x: Tensor
    scale: Tensor | None
    offset: Tensor | None
    norm: Norm
    tail: Tail
