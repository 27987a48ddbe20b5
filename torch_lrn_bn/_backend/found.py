"""What the first pass finds in a graph, and whether there are kernels for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, fx

from .._graph.backend_report import NO_CUDA_KERNELS
from .._graph.kinds import Kind
from .._memory.calls import items_in
from .._native.cuda import is_left_to_torch
from .._ops.arguments import FLOATS
from .._ops.norm.kind import NormCall


class Derived(NamedTuple):
    """A scale or an offset that a new node has to make."""

    function: Callable[..., Tensor]
    arguments: tuple[object, ...]


class FoundNorm(NamedTuple):
    call: NormCall
    kind: Kind | None = None  # if it is a call of torch's function
    parts: tuple[fx.Node, ...] = ()  # where it is written in several calls: those before the last
    derived: tuple[Derived | None, Derived | None] = (None, None)  # for the call's scale and offset
    stock_keeps_x: bool = True

    @property
    def moved_state(self) -> Sequence[object]:
        return self.call.norm.tracking[:3] if self.call.norm.of_input else ()

    @property
    def reads(self) -> Sequence[object]:
        arguments = [derived.arguments for derived in self.derived if derived]
        return *self.call[:3], *self.call.norm.tracking[:2], *items_in(arguments, fx.Node)


class FoundLrn(NamedTuple):
    x: fx.Node
    options: tuple[object, ...]


Found = FoundNorm | FoundLrn | str  # a text says why a norm has to stay
ALREADY_OURS = "it is one of this package's ops"


def missing_kernel(x: Tensor | None) -> str | None:
    if x is None:
        return "its input or output is no ordinary tensor, or is reshaped in place"
    if x.is_cuda and is_left_to_torch(x.device):
        return NO_CUDA_KERNELS
    if x.device.type not in ("cpu", "cuda"):
        return f"there is no kernel for {x.device.type}"
    return None if x.dtype in FLOATS else f"there is no kernel for {x.dtype}"
