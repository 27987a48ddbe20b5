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
CHANNEL_DIMS = {"NHWC": -1, "NCHW": 1}
EPSILON, SLOPE = 1e-3, -0.3


@dataclass
class Case:
    """`kinds` has a letter a tensor: full size, a channel vector, or a positive channel vector."""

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
        }
        tensors = (makers[kind]().to(device, dtype) for kind in self.kinds)
        return tuple(tensor.requires_grad_(requires_grad) for tensor in tensors)

    def through_ops(self, *tensors):
        result = self.op(*self.op_args(*tensors))
        return result[0] if self.op is ops.fused_batch_norm else result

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
            negative_slope=SLOPE,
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


CASES = list(_cases())


def _parametrize(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: f"{c.name}-{c.data_format}")


every_case = _parametrize(CASES)
# For checks of Python code that treats the two formats alike.
one_format = _parametrize([c for c in CASES if c.data_format == "NCHW" or "relu" in str(c.op)])


def flat(result):
    parts = result if isinstance(result, tuple) else (result,)
    return torch.cat([part.flatten() for part in parts])
