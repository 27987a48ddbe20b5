"""Gives an op the derivatives that an `autograd.Function` describes, in every mode."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from .. import _compat
from .._compat import OpOverload
from .dispatch import Kernel, call_below_autograd, is_plain_eager
from .standard import call_op, register_autograd_kernel

Gradients = tuple[Tensor | None, ...]
Inputs = tuple[Any, ...]  # an op's arguments, or their tangents, in the schema's order


class Context(FunctionCtx):
    """What autograd passes as `ctx`."""

    saved_tensors: Inputs
    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[object, ...]
    rest: Inputs  # what backward needs besides the saved tensors
    names: tuple[str, ...]  # of the arguments
    call: list[Inputs]


class OpFunction(torch.autograd.Function):
    """The derivatives of `_op`, whose arguments `apply` takes.

    `apply` calls the op, whose Autograd kernel runs `setup_context` and records `backward`.
    Forward mode uses `_tangents(inputs, output, tangents)`.
    """

    _op: ClassVar[OpOverload]
    _registered: ClassVar[type]
    _tangents: ClassVar[Kernel]

    @classmethod
    def apply(cls, *args: object, **kwargs: object) -> Any:
        if cls is cls._registered:
            return cls._op(*args, **kwargs)
        return super().apply(*args, **kwargs)  # a user's subclass, with derivatives of its own


def backward_is_differentiated() -> bool:
    """In a backward pass: whether its own derivative may be asked for."""
    return torch.is_grad_enabled() or _compat.is_transformed()


def call_grad_op(op: OpOverload, *args: object) -> Any:
    return op(*args) if backward_is_differentiated() else call_below_autograd(op, *args)


def needs_derivative(args: Inputs) -> bool:
    if _compat.is_transformed():
        return torch.is_grad_enabled() or _compat.forward_grad_is_enabled()
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)


def _primal(value: object) -> object:
    return forward_ad.unpack_dual(value, level=0).primal if isinstance(value, Tensor) else value


def kernel_of(function: type[OpFunction]) -> Callable[..., Any]:
    """An Autograd kernel made of `function`, whose graph nodes are named after it.

    At that key `torch.func` presents one level at a time, as it does to torch's own ops, and
    tracers see the op rather than the Function. `forward` runs outside the recording, which turns
    both grad modes off: the outer levels of nested transforms must see them as the caller set them.
    """

    def forward(ctx: Context, *inputs_then_call: list[Inputs]) -> object:
        ctx.call = inputs, output = inputs_then_call[-1]
        function.setup_context(ctx, inputs, output)
        return output

    def backward(ctx: Context, *grads: Tensor) -> Gradients:
        return (*function.backward(ctx, *grads), None)

    def jvp(ctx: Context, *tangents: Tensor | None) -> object:
        inputs, output = ctx.call
        # torch turns forward mode off in here, which would make jvp(jvp(f)) silently zero.
        with _compat.set_forward_grad_enabled(True):
            return function._tangents(tuple(map(_primal, inputs)), output, tangents[:-1])

    record = _compat.single_level_apply(
        function.__name__, forward=forward, backward=backward, jvp=jvp
    )

    def kernel(*args: object) -> object:
        output = call_below_autograd(function._op, *args)
        if not needs_derivative(args):
            return output
        call = [args, output]
        try:
            if not _compat.is_transformed():
                return record(*args, call)
            with _compat.allow_single_level():
                return record(*args, call)
        finally:
            call.clear()  # the graph must hold only what setup_context saved

    return kernel


def register(function: type[OpFunction], kernel: Kernel | None = None) -> Callable[..., Any]:
    """Returns a callable that does what the op does given all its arguments, with less overhead."""
    op, run = function._op, kernel or kernel_of(function)
    function._registered = function
    function.forward = staticmethod(lambda *args: call_below_autograd(op, *args))  # type: ignore[method-assign]
    register_autograd_kernel(op, run)
    return lambda *args: run(*args) if is_plain_eager(args) else call_op(op, *args)


def register_without_derivative(op: OpOverload) -> None:
    """Makes asking for a derivative of `op` an error, where torch's default would give zeros."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{op.name()} has no derivative")

    class NoDerivative(OpFunction):
        _op = op
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = _tangents = staticmethod(refuse)

    register(NoDerivative)
