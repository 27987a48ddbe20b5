"""One small call of every op in every mode and format, with its float64 formula."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import pytest
import reference
import torch

import torch_lrn_bn as tlb

ops = torch.ops.torch_lrn_bn
SHAPES = {"NHWC": (2, 2, 1, 3), "NCHW": (2, 3, 1, 2)}
GROUP_SHAPES = {"NHWC": (2, 2, 1, 4), "NCHW": (2, 4, 1, 2)}
CHANNEL_DIMS = {"NHWC": -1, "NCHW": 1}
EPSILON, SLOPE = 1e-3, -0.3


@dataclass
class Case:
    """`kinds` has a letter a tensor: full size, a channel vector, a positive channel vector or one
    value. Capitals are for two groups: full size, a vector, one a sample, a mean and a variance.
    """

    name: str
    data_format: str
    kinds: str
    op: Callable
    op_args: Callable
    formula: Callable
    function: Callable | None = None  # where the public function can make the same call

    def inputs(self, device="cpu", dtype=torch.float64, requires_grad=True):
        makers = {
            "f": lambda: torch.randn(SHAPES[self.data_format]),
            "v": lambda: 3 * torch.randn(3),  # wide enough to reach both ends of ReLU6
            "p": lambda: torch.rand(3) + 0.5,
            "1": lambda: torch.randn(1),
            "F": lambda: torch.randn(GROUP_SHAPES[self.data_format]),
            "V": lambda: 3 * torch.randn(4),
            "S": lambda: 3 * torch.randn(2, 4),
            "M": lambda: torch.randn(2, 2),
            "P": lambda: torch.rand(2, 2) + 0.5,
        }
        tensors = (makers[kind]().to(device, dtype) for kind in self.kinds)
        return tuple(tensor.requires_grad_(requires_grad) for tensor in tensors)

    def through_ops(self, *tensors):
        result = self.op(*self.op_args(*tensors))
        if self.op is ops.fused_group_norm_grad:
            return tuple(part for part in result if part.numel())
        return result[0] if self.op in (ops.fused_batch_norm, ops.fused_group_norm) else result

    def call(self, *tensors):
        return (self.function or self.through_ops)(*tensors)


def _lrn_cases(data_format, after):
    dim, numbers = CHANNEL_DIMS[data_format], (1, 1.5, 0.7, 0.75)
    options = (*numbers, dim, after)

    def case(name, kinds, tensors_of):
        return Case(
            f"{name}-{'symmetric' if after is None else 'lopsided'}-{kinds}",
            data_format,
            kinds,
            getattr(ops, name),
            lambda *t: (*tensors_of(t), *options),
            lambda *t: getattr(reference, name)(*tensors_of(t), *options),
            (lambda *t: getattr(tlb, name)(*tensors_of(t), *numbers, data_format))
            if after is None
            else None,
        )

    yield case("lrn", "f", tuple)
    yield case("lrn_grad", "fff", tuple)
    yield case("lrn_grad", "ff", lambda t: (*t, None))


def _batch_norm_case(data_format, training, activation, has_side, affine=True):
    dim, code = CHANNEL_DIMS[data_format], reference.ACTIVATION_CODES[activation]

    def split(tensors):
        rest = iter(tensors)
        x = next(rest)
        parameters = (next(rest), next(rest)) if affine else (None, None)
        statistics = (None, None) if training else (next(rest), next(rest))
        return (x, *parameters, *statistics), next(rest, None)

    def op_args(*tensors):
        first, side = split(tensors)
        return *first, EPSILON, dim, training, 1.0, side, code, SLOPE

    def formula(*tensors):
        (x, scale, offset, *statistics), side = split(tensors)
        parameters = (scale, offset) if affine else (torch.ones(3), torch.zeros(3))
        return reference.batch_norm(
            x, *parameters, *statistics, EPSILON, dim, side, activation, SLOPE
        )

    def function(*tensors):
        first, side = split(tensors)
        return tlb.fused_batch_norm(
            *first,
            EPSILON,
            data_format,
            training,
            side_input=side,
            activation=activation,
            **reference.slope_option(activation, SLOPE),
        ).y

    kinds = "f" + "vv" * affine + "vp" * (not training) + "f" * has_side
    name = f"bn-{'train' if training else 'eval'}-{activation}-{kinds}"
    return Case(name, data_format, kinds, ops.fused_batch_norm, op_args, formula, function)


def _batch_norm_grad_case(data_format, training, activation):
    dim, code = CHANNEL_DIMS[data_format], reference.ACTIVATION_CODES[activation]

    def formula(dy, x, scale, mean, variance, offset=None):
        if activation:
            z = reference.batch_norm(x, scale, offset, mean, variance, EPSILON, dim)
            dy = dy * reference.activation_slope(z, activation, SLOPE)
        return reference.batch_norm_grad(dy, x, scale, mean, variance, EPSILON, dim, training)

    def function(*tensors):
        return tuple(tlb.fused_batch_norm_grad(*tensors, EPSILON, data_format, training))

    return Case(
        f"bn_grad-{'train' if training else 'eval'}-{activation}",
        data_format,
        "ffvvp" + "v" * bool(activation),
        ops.fused_batch_norm_grad,
        lambda *t: (*t[:5], EPSILON, dim, training, t[5] if activation else None, code, SLOPE),
        formula,
        None if activation else function,
    )


def _prelu_case(data_format, training, slopes, has_side):
    dim = CHANNEL_DIMS[data_format]

    def split(x, scale, offset, slopes, *rest):
        statistics = (None, None) if training else rest[:2]
        return (x, scale, offset, *statistics), slopes, rest[-1] if has_side else None

    def op_args(*tensors):
        first, slopes, side = split(*tensors)
        return *first, EPSILON, dim, training, 1.0, side, 3, SLOPE, False, slopes

    def formula(*tensors):
        first, slopes, side = split(*tensors)
        return reference.prelu(reference.batch_norm(*first, EPSILON, dim, side), slopes, dim)

    def function(*tensors):
        first, slopes, side = split(*tensors)
        tail = {"side_input": side, "activation": "leaky_relu", "negative_slope": slopes}
        return tlb.fused_batch_norm(*first, EPSILON, data_format, training, **tail).y

    kinds = "fvv" + slopes + "vp" * (not training) + "f" * has_side
    return Case(
        f"bn-prelu-{kinds}", data_format, kinds, ops.fused_batch_norm, op_args, formula, function
    )


def _group_norm_cases(data_format, activation, vectors, has_side, slopes=""):
    dim, code = CHANNEL_DIMS[data_format], reference.ACTIVATION_CODES[activation]

    def split(tensors):
        rest = iter(tensors)
        return [
            next(rest) if is_given else None for is_given in (1, vectors, vectors, has_side, slopes)
        ]

    def activate(z, leaks):
        return (
            reference.activate(z, activation, SLOPE)
            if leaks is None
            else reference.prelu(z, leaks, dim)
        )

    def op_args(*tensors):
        x, scale, offset, side, leaks = split(tensors)
        return x, 2, scale, offset, EPSILON, dim, side, code, SLOPE, leaks

    def formula(*tensors):
        x, scale, offset, side, leaks = split(tensors)
        return activate(reference.group_norm(x, 2, scale, offset, EPSILON, dim, side), leaks)

    def function(*tensors):
        x, scale, offset, side, leaks = split(tensors)
        tail = {
            "side_input": side,
            "activation": activation,
            **reference.slope_option(activation, leaks if slopes else SLOPE),
        }
        return tlb.fused_group_norm(x, 2, scale, offset, EPSILON, data_format, **tail)

    def grad_args(dy, mean, variance, *tensors):
        x, scale, offset, side, leaks = split(tensors)
        return dy, x, 2, scale, mean, variance, EPSILON, dim, offset, side, code, SLOPE, leaks

    def grad_formula(dy, mean, variance, *tensors):
        x, scale, offset, side, leaks = split(tensors)
        z = reference.group_norm(x, 2, scale, offset, EPSILON, dim, side, (mean, variance))
        dz = dy * torch.func.grad(lambda z: activate(z, leaks).sum())(z)
        grads = reference.group_norm_grad(dz, x, 2, scale, offset, (mean, variance), EPSILON, dim)
        dslopes = [reference.parameter_grad(dy * z.clamp(max=0), leaks, dim)] if slopes else []
        return *grads, *[dz] * has_side, *dslopes

    kinds = "F" + vectors + "F" * has_side + slopes
    yield Case(
        f"gn-{activation}-{kinds}",
        data_format,
        kinds,
        ops.fused_group_norm,
        op_args,
        formula,
        function,
    )
    if activation in (None, "leaky_relu", "silu"):
        name, op = f"gn_grad-{activation}-{kinds}", ops.fused_group_norm_grad
        yield Case(name, data_format, "FMP" + kinds, op, grad_args, grad_formula)


def _channel_norm_cases(kind, data_format, activation=None, vectors="vv"):
    dim, epsilon = CHANNEL_DIMS[data_format], 0.7 if kind == "clamped" else EPSILON
    name = "global_response_norm" if kind == "response" else f"fused_{kind}_norm"
    name = name.replace("clamped", "rms")
    tail = () if kind == "response" else (reference.ACTIVATION_CODES[activation], SLOPE)
    options = (epsilon, dim, *tail, False, *[kind == "clamped"] * ("rms" in name))
    missing = [None] * (2 - len(vectors))

    def formula(*tensors):
        return reference.channel_norm(kind, *tensors, *missing, epsilon, dim, activation, SLOPE)

    def function(*tensors):
        more = {"activation": activation, **reference.slope_option(activation, SLOPE)}
        return getattr(tlb, name)(*tensors, *missing, epsilon, data_format, **more if tail else {})

    def grad_formula(dy, *tensors):
        return torch.func.vjp(formula, *tensors)[1](dy.double())

    def args(*tensors):
        return *tensors, *missing, *options

    label, public = f"{kind}-{activation}-{vectors}", None if kind == "clamped" else function
    yield Case(label, data_format, "f" + vectors, getattr(ops, name), args, formula, public)
    if not missing:
        op = getattr(ops, f"{name}_grad")
        yield Case(f"grad-{label}", data_format, "ffvv", op, args, grad_formula)


def _cases():
    def unchanged(*tensors):
        return tensors

    yield Case("relu", "NHWC", "f", ops.relu, unchanged, torch.relu, tlb.relu)
    yield Case(
        "relu_grad", "NHWC", "ff", ops.relu_grad, unchanged, lambda g, x: g * (x > 0), tlb.relu_grad
    )
    for data_format, after in product(SHAPES, (None, 0)):
        yield from _lrn_cases(data_format, after)
    for data_format, training in product(SHAPES, (True, False)):
        # The Python code treats the two formats alike, and the kernels have tests of their own.
        names = reference.NAMES if data_format == "NCHW" else reference.NAMES[:3]
        for activation, has_side in product(names, (False, True)):
            yield _batch_norm_case(data_format, training, activation, has_side)
        yield _batch_norm_case(data_format, training, "relu", False, affine=False)
        for activation in names[:1] + names[2:]:
            yield _batch_norm_grad_case(data_format, training, activation)
    yield _prelu_case("NHWC", True, "v", False)
    yield _prelu_case("NCHW", True, "1", True)
    yield _prelu_case("NCHW", False, "v", False)
    for index, activation in enumerate(reference.NAMES):
        yield from _group_norm_cases(
            "NCHW", activation, ("VV", "SV", "VS")[index % 3], index % 2 == 1
        )
    yield from _group_norm_cases("NHWC", "silu", "SS", True)
    yield from _group_norm_cases("NHWC", "leaky_relu", "VV", False, "V")
    yield from _group_norm_cases("NCHW", "leaky_relu", "VV", True, "1")
    yield next(_group_norm_cases("NCHW", "relu", "", False))
    yield from _channel_norm_cases("layer", "NCHW", "gelu")
    yield from _channel_norm_cases("layer", "NHWC")
    yield from _channel_norm_cases("rms", "NCHW", "leaky_relu")
    yield from _channel_norm_cases("rms", "NHWC", "relu", "")
    yield from _channel_norm_cases("clamped", "NCHW", "silu")
    yield from _channel_norm_cases("response", "NCHW")
    yield from _channel_norm_cases("response", "NHWC", None, "v")


CASES = list(_cases())


def _parametrize(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: f"{c.name}-{c.data_format}")


every_case = _parametrize(CASES)
# For checks of Python code that treats the two formats alike.
one_format = _parametrize([c for c in CASES if c.data_format == "NCHW" or "relu" in str(c.op)])


def flat(result):
    parts = result if isinstance(result, tuple) else (result,)
    return torch.cat([part.flatten() for part in parts])
