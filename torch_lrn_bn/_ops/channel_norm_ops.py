"""The ops of layer norm, RMS norm and GRN: derivatives, fakes, vmap rules and standard forms."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._compat import OpOverload
from .arguments import statistics_dtype
from .channel_norm_formulas import formulas_of
from .channel_norms import ChannelNorm, ClampedRmsNorm, LayerNorm, ResponseNorm, RmsNorm
from .checks import Checks
from .dispatch import Named, Tensors
from .function import Context, Gradients, Inputs, OpFunction, register
from .norm import backward
from .norm.kind import NormCall
from .norm.tail import NO_TAIL, Tail
from .rules import register_rules
from .standard import cast

_Kind = type[ChannelNorm]


def _call(kind: _Kind, arguments: Inputs) -> NormCall:
    x, scale, offset, epsilon, channel_dim, *rest = arguments
    if kind is ResponseNorm:
        return NormCall(x, scale, offset, kind(epsilon, channel_dim, widens=rest[0]), NO_TAIL)
    activation, negative_slope, widens, *clamps = rest
    norm = (ClampedRmsNorm if any(clamps) else kind)(epsilon, channel_dim, widens=widens)
    return NormCall(x, scale, offset, norm, Tail(None, None, activation, negative_slope))


def _setup_for(kind: _Kind) -> Callable[..., None]:
    """Dynamo takes a `setup_context` only as a plain function."""

    def setup_context(ctx: Context, inputs: Inputs, output: Tensor) -> None:
        wanted = [tensor is not None and tensor.requires_grad for tensor in inputs[:3]]
        results = (output, None, None, None, None, None)
        backward.save(ctx, _call(kind, inputs), results, (*wanted, False, False, False))

    return setup_context


class _NormFunction(OpFunction):
    _kind: ClassVar[_Kind]

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        return backward.gradients(ctx, dy)[:3] + (None,) * 6  # torch drops those left over

    @classmethod
    def _tangents(cls, inputs: Inputs, output: Tensor, tangents: Inputs) -> Tensor:
        return formulas_of(_call(cls._kind, inputs)).output_tangent(tangents).to(output.dtype)


class FusedLayerNormFunction(_NormFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_layer_norm`.

    Backward calls `fused_layer_norm_grad`, and keeps only `x` and the parameters.
    """

    _kind, _op = LayerNorm, LayerNorm.op
    setup_context = staticmethod(_setup_for(LayerNorm))


class FusedRMSNormFunction(_NormFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_rms_norm`.

    Backward calls `fused_rms_norm_grad`, and keeps only `x` and the parameters.
    """

    _kind, _op = RmsNorm, RmsNorm.op
    setup_context = staticmethod(_setup_for(RmsNorm))


class GlobalResponseNormFunction(_NormFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.global_response_norm`.

    Backward calls `global_response_norm_grad`, and keeps only `x` and the parameters.
    """

    _kind, _op = ResponseNorm, ResponseNorm.op
    setup_context = staticmethod(_setup_for(ResponseNorm))


class _GradFunction(OpFunction):
    _kind: ClassVar[_Kind]

    @staticmethod
    def setup_context(ctx: Context, inputs: Inputs, output: Tensors) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.rest = tuple(inputs[4:])

    @classmethod
    def backward(cls, ctx: Context, *bars: Tensor) -> Gradients:
        dy, *tensors = ctx.saved_tensors
        formulas = formulas_of(_call(cls._kind, (*tensors, *ctx.rest)))
        grads = (formulas.output_tangent(bars), *formulas.gradient_tangents(dy, None, bars))
        wanted = zip(grads, ctx.needs_input_grad, strict=False)
        return *(grad if is_wanted else None for grad, is_wanted in wanted), *[None] * len(ctx.rest)

    @classmethod
    def _tangents(cls, inputs: Inputs, output: Tensors, tangents: Inputs) -> Tensors:
        formulas = formulas_of(_call(cls._kind, inputs[1:]))
        dots = formulas.gradient_tangents(inputs[0], tangents[0], tangents[1:])
        return tuple(dot.to(result.dtype) for dot, result in zip(dots, output, strict=True))


class FusedLayerNormGradFunction(_GradFunction):
    _kind, _op = LayerNorm, LayerNorm.grad_op


class FusedRMSNormGradFunction(_GradFunction):
    _kind, _op = RmsNorm, RmsNorm.grad_op


class GlobalResponseNormGradFunction(_GradFunction):
    _kind, _op = ResponseNorm, ResponseNorm.grad_op


def _check(op: OpOverload, call: NormCall) -> Checks:
    x, scale, offset, norm, _ = call
    checks = Checks(op.name().partition("::")[2], "x", x, norm.channel_dim, norm.widens)
    checks.parameters(scale=scale, offset=offset)
    is_batch = isinstance(norm, ResponseNorm) and checks.channel_dim == 0
    checks.require(not is_batch, "channel_dim must not be 0, which is the batch")
    return checks


def _gradient_dtypes(call: NormCall) -> list[torch.dtype]:
    return [statistics_dtype(call.x) if tensor is None else tensor.dtype for tensor in call[:3]]


def _map_one_by_one(op: OpOverload, args: Named) -> Tensor | Tensors:
    """Each example may have parameters of its own, and has their gradients."""
    results = [
        op(**{name: v[index] if isinstance(v, Tensor) else v for name, v in args.items()})
        for index in range(len(args["x"]))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(map(torch.stack, zip(*results, strict=True)))


def _register(
    function: type[_NormFunction], grad_function: type[_GradFunction]
) -> Callable[..., Tensor]:
    kind = function._kind

    def fake(*arguments: Any) -> Tensor:
        checks = _check(kind.op, _call(kind, arguments))
        return torch.empty_like(checks.main, dtype=checks.output_dtype)

    def fake_grad(dy: Tensor, *arguments: Any) -> Tensors:
        checks = _check(kind.grad_op, call := _call(kind, arguments))
        checks.like_main(y_backprop=dy)
        vectors = (dy.new_empty(checks.channels, dtype=d) for d in _gradient_dtypes(call)[1:])
        return torch.empty_like(call.x), *vectors

    def standard(*arguments: Any) -> Tensor:
        call = _call(kind, arguments)
        return cast(formulas_of(call).output(), call.norm.output_dtype(call.x))

    def standard_grad(dy: Tensor, *arguments: Any) -> Tensors:
        call = _call(kind, arguments)
        return tuple(map(cast, formulas_of(call).gradients(dy), _gradient_dtypes(call)))

    register_rules(kind.op, fake, _map_one_by_one, standard)
    register_rules(kind.grad_op, fake_grad, _map_one_by_one, standard_grad)
    register(grad_function)
    return register(function)


call_layer_norm = _register(FusedLayerNormFunction, FusedLayerNormGradFunction)
call_rms_norm = _register(FusedRMSNormFunction, FusedRMSNormGradFunction)
call_response_norm = _register(GlobalResponseNormFunction, GlobalResponseNormGradFunction)
