"""Tries one call, forward and backward, on stand-in tensors, and notes the memory that it takes.

Fake tensors would not show a kernel's working memory, which depends on the processor, the thread
count and the release of torch.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.autograd.profiler import record_function

from ... import _compat
from ..._generators import ScratchTorchGenerators
from ..._memory.calls import Modes, items_in, with_items
from ..._memory.kept import is_whole, span_of
from ..._ops.function import Context

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Form:
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    is_leaf: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        kind = (tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf)
        return cls((*tensor.shape,), tensor.stride(), *kind)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from its first element to its last."""
        return span_of(self.shape, self.stride) * self.dtype.itemsize

    @functools.cached_property
    def gradient(self) -> "Form":
        """A dense one in the same layout."""
        stride = self.stride
        if self.extent != self.nbytes:
            stride = torch.empty_like(self.on("meta")).stride()
        return replace(self, stride=stride, requires_grad=False, is_leaf=True)

    def on(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Placed:
    """A tensor that a call gives. Memories are numbered: those that it was given, then new ones."""

    form: Form
    memory: int
    is_whole: bool = False
    is_operand: bool = False  # the very tensor, and no view of it


class Backward(NamedTuple):
    gradients: Sequence[Placed | None]  # of the operands, given those of the outputs
    sizes: Sequence[int]  # of the new memories
    peak: int


class Probe(NamedTuple):
    result: object  # with a `Placed` for each tensor
    written: Mapping[int, Form]  # operands. They count as outputs, after the result's own tensors.
    saved: Sequence[Placed]  # in the order in which autograd packs them
    sizes: Sequence[int]
    peak: int
    unexplained: int  # bytes that it holds for backward in some other way
    incoming: tuple[Form | None, ...]  # the gradients that `backward` was given
    backward: Backward


@dataclass(frozen=True)
class Call:
    """Its arguments have a `Form` for each tensor."""

    function: Callable[..., object]
    arguments: Any = field(compare=False)
    may_draw: bool
    modes: Modes
    text: str  # of the arguments, and of the thread count

    @classmethod
    def of(cls, function: Callable[..., object], arguments: object, may_draw: bool) -> "Call":
        text = repr((arguments, torch.get_num_threads()))
        return cls(function, arguments, may_draw, Modes.now(), text)


def apart(work: Callable[[], _Result]) -> _Result:
    """In a new thread, which the caller's profiler, hooks and modes do not reach."""
    outcome = Future[_Result]()  # an executor would refuse once the main thread has ended

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="torch_lrn_bn planner")
    thread.start()
    thread.join()
    return outcome.result()


def _filled(form: Form) -> Tensor:
    """Ones, or for what may be indices zeros."""
    tensor, dtype = form.on(form.device), form.dtype
    is_one = dtype.is_floating_point or dtype.is_complex or dtype == torch.bool
    tensor.as_strided((span_of(form.shape, form.stride),), (1,)).fill_(is_one)
    return tensor


class _StandIn(torch.autograd.Function):
    """Unlike a leaf it may be overwritten, and it notes its gradient as that arrives."""

    @staticmethod
    def forward(ctx: Context, anchor: Tensor, form: Form, note: Callable[[Tensor], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.rest = (note,)
        return _filled(form)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[None, None, None]:
        ctx.rest[0](gradient)
        return None, None, None


def _stand_in(form: Form, note: Callable[[Tensor], None]) -> Tensor:
    with torch.set_grad_enabled(form.requires_grad):
        return _StandIn.apply(torch.empty(0, requires_grad=True), form, note)


class _Memories:
    def __init__(self, given: Sequence[Tensor | None]) -> None:
        self._given, self.sizes = given, list[int]()
        self._numbers = {t.untyped_storage(): n for n, t in enumerate(given) if t is not None}

    def place(self, tensor: Tensor) -> Placed:
        if (storage := tensor.untyped_storage()) not in self._numbers:
            self._numbers[storage] = len(self._given) + len(self.sizes)
            self.sizes.append(storage.nbytes())
        is_operand = any(tensor is given for given in self._given)
        return Placed(Form.of(tensor), self._numbers[storage], is_whole(tensor), is_operand)


def _forward(call: Call, operands: list[Tensor]) -> tuple[Probe, list[Tensor]]:
    versions, saved = list(map(_compat.version_of, operands)), list[Tensor]()

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    args, kwargs = with_items(call.arguments, Form, operands)
    with call.modes.again(), saved_tensors_hooks(pack, lambda t: t), record_function("forward"):
        result = call.function(*args, **kwargs)
    written = {
        n: Form.of(t) for n, t in enumerate(operands) if _compat.version_of(t) != versions[n]
    }
    memories, tensors = _Memories(operands), items_in(result, Tensor)
    result = with_items(result, Tensor, map(memories.place, tensors)) if tensors else result
    placed = list(map(memories.place, saved))
    saved.clear()
    outputs = [tensor for tensor in tensors if not any(tensor is given for given in operands)]
    probe = Probe(result, written, placed, memories.sizes, 0, 0, (), Backward((), (), 0))
    return probe, outputs + [operands[number] for number in written]


def _try(call: Call, incoming: tuple[Form | None, ...] | None) -> Probe:
    forms, found = items_in(call.arguments, Form), dict[int, Tensor]()
    operands = [_stand_in(form, partial(found.__setitem__, n)) for n, form in enumerate(forms)]
    probe, outputs = _forward(call, operands)
    if incoming is None:
        incoming = tuple(Form.of(y).gradient if y.requires_grad else None for y in outputs)
    given = [None if form is None else _filled(form) for form in incoming]
    pairs = [(y, dy) for y, dy in zip(outputs, given, strict=False) if dy is not None]
    if pairs:
        with record_function("backward"):
            torch.autograd.backward([y for y, _ in pairs], [dy for _, dy in pairs])
    memories = _Memories(given)
    dxs = (found.get(number) for number in range(len(operands)))
    placed = [None if dx is None else memories.place(dx) for dx in dxs]
    found.clear()
    return probe._replace(incoming=incoming, backward=Backward(placed, memories.sizes, 0))


@functools.lru_cache(maxsize=8192)
def probe(call: Call, incoming: tuple[Form | None, ...] | None = None) -> Probe | None:
    """None if the call refuses the stand-ins. By default, gradients lie as the outputs do.

    With none at all, it tries only the forward call.
    """
    generators = ScratchTorchGenerators() if call.may_draw else contextlib.nullcontext()
    with generators, _compat.allocations_by_range(("forward", "backward")) as changes:
        try:
            found = _try(call, incoming)
        except Exception:
            return None
    forward, backward = ([*accumulate(each, initial=0)] for each in changes)
    return found._replace(
        peak=max(forward),
        unexplained=max(forward[-1] - sum(found.sizes), 0),
        backward=found.backward._replace(peak=max(backward)),
    )
