"""Group norm's ops: their derivatives, fake kernels, vmap rules and standard forms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import OpOverload
from .activations import ACTIVATIONS, DEFAULT_SLOPE
from .arguments import FLOATS, statistics_dtype
from .checks import Checks
from .dispatch import Named, Tensors, ops
from .function import register
from .group_norm import GroupNorm
from .norm.functions import NormFunction, NormGradFunction, setup_for
from .rules import example_channel_dim, register_rules
from .standard import activated, cast, channels_first, like_input, number, spread

_op, _grad = ops.fused_group_norm.default, ops.fused_group_norm_grad.default
_PARAMETERS = ("scale", "offset", "negative_slopes", "forward_scale")


class Arguments(NamedTuple):
    x: Tensor
    num_groups: int
    scale: Tensor | None
    offset: Tensor | None
    epsilon: float = 1e-5
    channel_dim: int = -1
    side_input: Tensor | None = None
    activation: int = 0
    negative_slope: float = DEFAULT_SLOPE
    negative_slopes: Tensor | None = None
    widens: bool = False

    def norm(self) -> GroupNorm:
        return GroupNorm(
            self.epsilon, self.channel_dim, num_groups=self.num_groups, widens=self.widens
        )


class GradArguments(NamedTuple):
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
    widens: bool

    def has_dz(self) -> bool:
        return self.side_grad and (self.side_input is not None or self.y is not None)

    def norm(self) -> GroupNorm:
        return GroupNorm(
            self.epsilon, self.channel_dim, num_groups=self.num_groups, widens=self.widens
        )


class FusedGroupNormFunction(NormFunction):
    """`apply` takes the arguments of `torch.ops.torch_lrn_bn.fused_group_norm`.

    Backward calls `fused_group_norm_grad`. It keeps `x` and small vectors. With both a side input
    and an activation it also keeps `y` for ReLU and ReLU6, and the side input for the others.
    """

    _op, _arguments = _op, Arguments
    setup_context = staticmethod(setup_for(Arguments))


class FusedGroupNormGradFunction(NormGradFunction):
    _op, _arguments = _grad, GradArguments


def _check(op: str, a: Arguments | GradArguments, **statistics: Tensor) -> Checks:
    checks = Checks(op, "x", a.x, a.channel_dim, a.widens)
    checks.parameters(True, scale=a.scale, offset=a.offset, negative_slope=a.negative_slopes)
    checks.require(checks.channel_dim != 0, "channel_dim must not be 0, which is the batch")
    checks.require(
        a.num_groups > 0 and checks.channels % a.num_groups == 0,
        f"num_groups must be positive and divide the {checks.channels} channels (data_format "
        f"chooses their axis), but got {a.num_groups}",
    )
    checks.have((a.x.shape[0], a.num_groups), FLOATS, **statistics)
    checks.like_main(side_input=a.side_input)
    return checks


def _like_y(a: Arguments | GradArguments) -> Tensor:
    return torch.empty_like(a.x, dtype=a.norm().output_dtype(a.x))


def _fake_results(a: Arguments) -> Tensors:
    _check("fused_group_norm", a)
    mean = a.x.new_empty((a.x.shape[0], a.num_groups), dtype=torch.float64)
    return _like_y(a), mean, torch.empty_like(mean)


def _fake_output(*arguments: Any) -> Tensor:
    *leading, mean, variance, widens = arguments
    a = Arguments(*leading)._replace(widens=widens)
    _check("fused_group_norm", a, mean=mean, variance=variance)
    return _like_y(a)


def _fake_gradients(a: GradArguments) -> Tensors:
    checks = _check("fused_group_norm_grad", a, mean=a.mean, variance=a.variance)
    checks.parameters(True, forward_scale=a.forward_scale)
    checks.like_main(y_backprop=a.y_backprop, y=a.y)

    def gradient_for(parameter: Tensor | None, size: int) -> Tensor:
        if parameter is None:
            return a.x.new_empty(size, dtype=statistics_dtype(a.x))
        return parameter.new_empty(parameter.shape)

    return (
        torch.empty_like(a.x),
        gradient_for(a.scale, checks.channels),
        gradient_for(a.offset, checks.channels),
        _like_y(a) if a.has_dz() else a.x.new_empty(0),
        gradient_for(a.negative_slopes, 0),
    )


def _merged(op: OpOverload, args: Named) -> Named:
    """Under vmap the mapped axis joins the batch, so every parameter gets a row for each sample."""
    x = args["x"]
    channels = x.shape[1 + example_channel_dim(op, "x", args)]

    def merge(name: str, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if name in _PARAMETERS and value.dim() == 2:
            length = channels if name == "negative_slopes" and value.shape[1] == 1 else -1
            value = value.to(statistics_dtype(x)).unsqueeze(1).expand(*x.shape[:2], length)
        return value.flatten(0, 1) if value.dim() > 2 else value.new_empty(())  # which it refuses

    return {name: merge(name, value) for name, value in args.items()}


def _map_as_samples(op: OpOverload, args: Named) -> Tensor | Tensors:
    results, sizes = op(**_merged(op, args)), args["x"].shape[:2]
    if isinstance(results, Tensor):
        return results.unflatten(0, sizes)
    return tuple(result.unflatten(0, sizes) for result in results)


def _map_gradients(op: OpOverload, args: Named) -> Tensors:
    x = args["x"]
    sizes, channels = x.shape[:2], x.shape[1 + example_channel_dim(op, "x", args)]
    for name, value in ("scale", 1), ("offset", 0):
        if args[name] is None:
            args[name] = x.new_full((sizes[0], channels), value, dtype=statistics_dtype(x))

    def apart(result: Tensor, like: Tensor | None) -> Tensor:
        if result.dim() == 1 or like is None:  # it was not computed
            return result.expand(sizes[0], 0)
        result = result.unflatten(0, sizes)
        return (result.sum(1).sum_to_size(like.shape) if like.dim() == 2 else result).to(like.dtype)

    likes = (x, args["scale"], args["offset"], args["y_backprop"], args["negative_slopes"])
    return tuple(map(apart, op(**_merged(op, args)), likes))


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, -1)


def _before_activation(normalized: Tensor, a: Arguments | GradArguments) -> Tensor:
    z = normalized if a.scale is None else normalized * spread(a.scale, normalized)
    z = z if a.offset is None else z + spread(a.offset, z)
    return z if a.side_input is None else z + channels_first(a.side_input, a.channel_dim)


def _standard_form(a: Arguments) -> Tensors:
    x = channels_first(a.x, a.channel_dim)
    values = _by_group(x, a.num_groups)
    mean = values.mean(2, keepdim=True)
    variance = (values - mean).square().mean(2, keepdim=True)
    normalized = (values - mean) * (variance + number(a.epsilon, x)).rsqrt()
    z = _before_activation(normalized.reshape_as(x), a)
    y = activated(z, a.activation, a.negative_slope, a.negative_slopes)
    return like_input(y, x if a.widens else a.x, a.channel_dim), *(
        v.detach()[:, :, 0].double() for v in (mean, variance)
    )


def _standard_grad(a: GradArguments) -> Tensors:
    dy, x = channels_first(a.y_backprop, a.channel_dim), channels_first(a.x, a.channel_dim)
    inverse_std = (cast(a.variance, x.dtype)[..., None] + number(a.epsilon, x)).rsqrt()
    normalized = (_by_group(x, a.num_groups) - cast(a.mean, x.dtype)[..., None]) * inverse_std
    forward = a if a.forward_scale is None else a._replace(scale=a.forward_scale)
    z = _before_activation(normalized.reshape_as(x), forward)
    z = z if a.y is None else channels_first(a.y, a.channel_dim)

    def gradient_for(parameter: Tensor | None, terms: Tensor) -> Tensor:
        sums = terms.unsqueeze(-1).flatten(2).sum(2)
        if parameter is None:
            return sums.sum(0)
        return cast(sums.sum_to_size(parameter.shape), parameter.dtype)

    if (slopes := a.negative_slopes) is None:
        dz, dslopes = ACTIVATIONS[a.activation].gradient(dy, z, a.negative_slope), x.new_empty(0)
    else:
        dz = torch.where(z > 0, dy, dy * spread(slopes, x))
        dslopes = gradient_for(slopes, torch.where(z > 0, 0.0, dy * z))
    weighted = _by_group(dz if a.scale is None else dz * spread(a.scale, x), a.num_groups)
    tilt = (weighted * normalized).mean(2, keepdim=True)
    dx = (weighted - weighted.mean(2, keepdim=True) - normalized * tilt) * inverse_std
    return (
        like_input(dx.reshape_as(x), a.x, a.channel_dim),
        gradient_for(a.scale, dz * normalized.reshape_as(x)),
        gradient_for(a.offset, dz),
        like_input(dz.clone(), a.y_backprop, a.channel_dim) if a.has_dz() else a.x.new_empty(0),
        dslopes,
    )


call_fused_group_norm = register(FusedGroupNormFunction)
register(FusedGroupNormGradFunction)
register_rules(_op, _fake_results, _map_as_samples, _standard_form, arguments=Arguments)
register_rules(_grad, _fake_gradients, _map_gradients, _standard_grad, arguments=GradArguments)
register_rules(ops._fused_group_norm_output.default, _fake_output, _map_as_samples)
