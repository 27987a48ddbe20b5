"""The tensor that stands for a norm's output until its add and activation arrive.

The plan says that they will. If anything else comes instead, the placeholder turns into the tensor
that the unfused model would have had, or where that is too late, raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .. import _compat
from .._graph.calls import METADATA
from .._memory.block import Block, is_saving, open_blocks, other_hooks
from .._ops.arguments import is_autocast
from .._ops.norm.call import finish
from .._ops.norm.kind import NormCall
from .._ops.norm.model_tail import tail_of, takes_slopes, with_tail
from .._ops.norm.steps import PRELU, Step, classify, slopes_of

_METADATA_READERS = {
    reader if callable(reader) else reader.__get__
    for reader in (getattr(Tensor, name) for name in METADATA)
}


class AutogradState(NamedTuple):
    """What no_grad, an autograd.Function's forward and checkpointing change."""

    grad: bool
    forward_grad: bool
    saved_tensor_hooks: object


def autograd_state() -> AutogradState:
    return AutogradState(torch.is_grad_enabled(), _compat.forward_grad_is_enabled(), other_hooks())


def _unplanned(event: str) -> NoReturn:
    raise RuntimeError(
        f"{event}, in code that convert() did not see when it fused that layer with its "
        "activation. Call convert() again with the model set up as it is now, or with fuse=False."
    )


class _Promise(NamedTuple):
    """What a placeholder stands for: the call, and a side input once one has been added."""

    call: NormCall
    original_keeps_input: bool
    state: AutogradState
    saves_memory: bool
    versions: int
    side_input: Tensor | None = None

    def takes(self, side_input: Any, is_first_operand: bool) -> bool:
        x = self.call.x
        return (
            self.side_input is None
            and type(side_input) is type(x)
            and side_input.layout == torch.strided
            and not side_input.is_nested
            and side_input.shape == x.shape
            and side_input.dtype == self.call.norm.output_dtype(x)
            and side_input.device == x.device
            # A sum has the memory layout and the metadata of its first operand.
            and (is_first_operand or (type(x) is Tensor and side_input.stride() == x.stride()))
        )

    def takes_prelu(self, slopes: Any) -> bool:
        if type(slopes) not in (Tensor, nn.Parameter) or not takes_slopes(self.call, slopes):
            return False
        x = self.call.x
        dtype = self.call.norm.output_dtype(x)
        if is_autocast(x) and dtype != torch.float64:
            return dtype == torch.get_autocast_dtype(x.device.type)
        return dtype == slopes.dtype

    def plus(self, side_input: Tensor) -> "_Promise":
        versions = self.versions + _compat.version_of(side_input)
        return _Promise(*self[:-2], versions, side_input)

    def fulfil(self, step: Step | None, slopes: Tensor | None = None) -> Tensor:
        if _versions(self.call) + _compat.version_of(self.side_input) != self.versions:
            _unplanned("An input of a norm or of its add was modified in place")
        call = self.call
        if step is not None or self.side_input is not None:
            call = with_tail(
                call, tail_of(self.side_input, step, slopes), self.original_keeps_input
            )
        if self.saves_memory and not is_saving():  # the layer's own block has closed
            with Block():
                return finish(call)
        return finish(call)


def _versions(call: NormCall) -> int:
    version_of = _compat.version_of
    return version_of(call.x) + version_of(call.scale) + version_of(call.offset)


def wait_for_activation(call: NormCall, original_keeps_input: bool) -> Tensor:
    call = NormCall(*call[:3], call.norm.started(call), call.tail)
    state, saves_memory = autograd_state(), bool(open_blocks) and is_saving()
    return _placeholder(_Promise(call, original_keeps_input, state, saves_memory, _versions(call)))


def _placeholder(promise: _Promise) -> Tensor:
    x = promise.call.x
    dtype = promise.call.norm.output_dtype(x)
    tensor = _compat.make_wrapper_tensor(Placeholder, x.shape, dtype=dtype, device=x.device)
    tensor.promise = promise
    return tensor


class Placeholder(Tensor):
    promise: _Promise

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (step := classify(func, args, kwargs)) is not None:
            operands = (args[0], slopes_of(args, kwargs)) if step is PRELU else args
            count = 2 if step is PRELU or step.name == "add" else 1
            if (result := _take_step(step, *operands[:count])) is not None:
                return result
        elif func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return args[0].promise.call.norm.output_dtype(args[0].promise.call.x)
        elif func in _METADATA_READERS:
            return func(args[0].promise.call.x, *args[1:], **kwargs)
        _settle_all((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        _unplanned("A norm's output went straight to native code")


def _take_step(step: Step, first: Any, second: Any = None) -> Tensor | None:
    is_first = type(first) is Placeholder
    waiting, other = (first, second) if is_first else (second, first)
    if type(waiting) is not Placeholder or waiting.promise.state != autograd_state():
        return None
    promise = waiting.promise
    if step.name == "identity":
        return waiting
    if promise.call.norm.objection_to(step):
        return None
    if step.name == "add":
        _settle_all(other)
        if other is waiting or (step.in_place and not is_first):
            return None
        if not promise.takes(other, is_first):
            return None
        if not step.in_place:
            return _placeholder(promise.plus(other))
        waiting.promise = promise.plus(other)
        return waiting
    if step is PRELU:
        is_taken = is_first and promise.takes_prelu(other)
        return promise.fulfil(step, other if other.dim() else other[None]) if is_taken else None
    result = promise.fulfil(step)
    if not step.in_place:
        return result
    _compat.become(waiting, result)
    return waiting


def _settle_all(value: object) -> None:
    """Turns each placeholder into a plain tensor, wherever the model has put that very object."""
    if type(value) is Placeholder:
        promise = value.promise
        in_function = not (_compat.forward_grad_is_enabled() or torch.is_inference_mode_enabled())
        if in_function and promise.state.grad:
            # Function.apply has already taken the placeholder for a tensor without a gradient.
            _unplanned("A norm's output went to an autograd.Function")
        with torch.set_grad_enabled(promise.state.grad):
            _compat.become(value, promise.fulfil(None))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _settle_all(item)
