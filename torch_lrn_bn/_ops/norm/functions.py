"""The derivatives of a norm's functional op and of its grad op, which graphs hold.

Each has a named tuple of its arguments, with the names in `SAVED` and a method `norm()`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._compat import is_transformed
from ..dispatch import Tensors
from ..function import Context, Gradients, Inputs, OpFunction
from . import backward
from .axes import attach_statistics
from .kind import SAVED, NormCall, Saved
from .tail import backward_keeps, own_tail
from .terms import GradTerms, Terms


def _call(a: Any) -> NormCall:
    tail = own_tail(a.side_input, a.negative_slopes, a.activation, a.negative_slope)
    return NormCall(a.x, a.scale, a.offset, a.norm(), tail)


def _saved(a: NamedTuple) -> Saved:
    return tuple(getattr(a, name, None) for name in SAVED)


def setup_for(arguments: Any) -> Callable[..., None]:
    """A `NormFunction`'s `setup_context`, which Dynamo takes only as a plain function."""

    def setup_context(ctx: Context, inputs: Inputs, output: Tensors) -> None:
        x, scale, offset, norm, tail = call = _call(a := arguments(*inputs))
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        of_statistics = not norm.of_input and (a.mean.requires_grad or a.variance.requires_grad)
        # The copies survive a later update of running statistics, but carry no derivatives.
        takes_given = of_statistics or (not norm.of_input and is_transformed())
        statistics = (a.mean, a.variance) if takes_given else output[-2:]
        tensors = (x, scale, offset, tail.side_input, tail.slopes)
        wanted = (*[t is not None and t.requires_grad for t in tensors], of_statistics)
        backward.save(ctx, call, (output[0], *statistics, None, None, None), wanted)
        ctx.names = a._fields[: len(inputs)]

    return setup_context


class NormFunction(OpFunction):
    """The op's first result is y, and its last two are the mean and the variance that it used."""

    _arguments: ClassVar[Any]

    @staticmethod
    def backward(ctx: Context, dy: Tensor | None, *_: None) -> Gradients:
        gradients = () if dy is None else backward.gradients(ctx, dy)
        named = dict(zip(SAVED, gradients, strict=False))
        return tuple(named.get(name) for name in ctx.names)

    @classmethod
    def _tangents(cls, inputs: Inputs, output: Tensors, tangents: Inputs) -> Gradients:
        x, _, _, norm, tail = _call(a := cls._arguments(*inputs))
        if norm.of_input:
            mean, variance = attach_statistics(norm.axes, x, *output[-2:])
        else:
            mean, variance = a.mean, a.variance
        _, _, reads_y = backward_keeps(tail, needs_x=True)
        saved = (*_saved(a)[:5], mean, variance, output[0] if reads_y else None, None, None)
        terms = Terms(norm, saved, tail.activation, tail.negative_slope)
        return terms.output_tangent(_saved(cls._arguments(*tangents))), *[None] * len(output[1:])


class NormGradFunction(OpFunction):
    """The op's results are the gradients of the first three in `SAVED`, or of the first five."""

    _arguments: ClassVar[Any]

    @classmethod
    def _terms(cls, inputs: Inputs) -> GradTerms:
        a = cls._arguments(*inputs)
        return GradTerms(a.norm(), a.y_backprop, _saved(a), a.activation, a.negative_slope)

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensors) -> None:
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))  # type: ignore[arg-type]
        ctx.rest = tuple(None if isinstance(value, Tensor) else value for value in inputs)

    @classmethod
    def backward(cls, ctx: Context, *grads: Tensor) -> Gradients:
        pairs = zip(ctx.saved_tensors, ctx.rest, strict=True)
        terms = cls._terms(tuple(number if tensor is None else tensor for tensor, number in pairs))
        dside, dslopes = grads[3:] or (None, None)
        dside = dside if dside is not None and dside.dim() > 1 else None  # or it was not computed
        bars = terms.input_gradients((*grads[:3], dside, dslopes))
        named = dict(zip(("y_backprop", *SAVED), bars, strict=False))
        needed = zip(cls._arguments._fields, ctx.needs_input_grad, strict=False)
        return tuple(named.get(name) if is_needed else None for name, is_needed in needed)

    @classmethod
    def _tangents(cls, inputs: Inputs, output: Tensors, tangents: Inputs) -> Tensors:
        dot = cls._arguments(*tangents)
        dots = cls._terms(inputs).output_tangents(dot.y_backprop, _saved(dot))
        return tuple(
            torch.zeros_like(y) if dot is None or dot.shape != y.shape else dot.to(y.dtype)
            for dot, y in zip(dots, output, strict=False)
        )
