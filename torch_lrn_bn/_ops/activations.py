"""The table of activations. The kernels' own is csrc/core/activation.h."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULT_SLOPE = 0.01
# Takes the value before the activation, and the negative slope.
Formula = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Spelling:
    """A call that means the activation, if its arguments are as `requires` says."""

    function: Callable[..., Tensor]
    parameters: Mapping[str, object] = field(default_factory=dict)  # after the input, with defaults
    requires: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Activation:
    name: str | None
    code: int
    value: Formula  # in torch's ops
    flat: Formula | None = None  # where no gradient passes, not even an infinite one
    slope: Formula | None = None  # elsewhere; None is 1
    curvature: Formula | None = None  # None is 0
    spellings: tuple[Spelling, ...] = ()
    module: type[nn.Module] | None = None  # calls the first spelling with its own attributes

    @property
    def is_mask(self) -> bool:
        """Whether the derivative is 0 or 1, and can be told from the output too."""
        return self.flat is not None and self.slope is None

    def gradient(self, dy: Tensor, z: Tensor, negative_slope: float) -> Tensor:
        if self.slope is not None:
            dy = dy * self.slope(z, negative_slope)
        return dy if self.flat is None else torch.where(self.flat(z, negative_slope), 0.0, dy)


def _gated_slope(z: Tensor, u: Tensor, du: Tensor | int) -> Tensor:
    """Of z * sigmoid(u), as is the next."""
    return u.sigmoid() * (1 + z * du * (-u).sigmoid())


def _gated_curvature(z: Tensor, u: Tensor, du: Tensor | int, ddu: Tensor | int) -> Tensor:
    gate, rest = u.sigmoid(), (-u).sigmoid()
    return gate * rest * (2 * du + z * (ddu + du * du * (rest - gate)))


def _tanh_terms(z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """GELU's tanh form is z * sigmoid(u). Returns z, u and u's two derivatives."""
    z = _near(z)
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    return z, z * (linear + cubic * z * z), linear + 3 * cubic * z * z, 6 * cubic * z


def _near(z: Tensor) -> Tensor:
    """Further out both GELUs are straight, and powers of z would overflow."""
    return z.clamp(-40, 40)


def _density(z: Tensor) -> Tensor:
    return (-0.5 * _near(z).square()).exp() / math.sqrt(2 * math.pi)


_INPLACE = {"inplace": False}
_BOUNDS, _SIX = {"min_val": -1, "max_val": 1}, {"min_val": 0, "max_val": 6}
_SLOPE, _APPROXIMATE = {"negative_slope": DEFAULT_SLOPE}, {"approximate": "none"}

ACTIVATIONS = (
    Activation(None, 0, lambda z, _: z),
    Activation(
        "relu",
        1,
        lambda z, _: F.relu(z),
        flat=lambda z, _: z <= 0,
        spellings=(
            Spelling(F.relu, _INPLACE),
            *map(Spelling, (torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)),
        ),
        module=nn.ReLU,
    ),
    Activation(
        "relu6",
        2,
        lambda z, _: F.hardtanh(z, 0.0, 6.0),
        flat=lambda z, _: (z <= 0) | (z >= 6),
        spellings=(
            Spelling(F.hardtanh, _BOUNDS | _INPLACE, _SIX),
            Spelling(F.hardtanh_, _BOUNDS, _SIX),
            Spelling(F.relu6, _INPLACE),
        ),
        module=nn.ReLU6,
    ),
    Activation(
        "leaky_relu",
        3,
        lambda z, slope: F.leaky_relu(z, slope),
        slope=lambda z, slope: torch.full_like(z, slope).masked_fill(z > 0, 1),
        spellings=(Spelling(F.leaky_relu, _SLOPE | _INPLACE), Spelling(F.leaky_relu_, _SLOPE)),
        module=nn.LeakyReLU,
    ),
    Activation(
        "silu",
        4,
        lambda z, _: F.silu(z),
        slope=lambda z, _: _gated_slope(z, z, 1),
        curvature=lambda z, _: _gated_curvature(z, z, 1, 0),
        spellings=(Spelling(F.silu, _INPLACE),),
        module=nn.SiLU,
    ),
    Activation(
        "hardswish",
        5,
        lambda z, _: F.hardswish(z),
        flat=lambda z, _: z <= -3,
        slope=lambda z, _: torch.where(z >= 3, 1.0, z / 3 + 0.5),
        curvature=lambda z, _: (z.abs() < 3).to(z.dtype) / 3,
        spellings=(Spelling(F.hardswish, _INPLACE),),
        module=nn.Hardswish,
    ),
    Activation(
        "gelu",
        6,
        lambda z, _: F.gelu(z),
        slope=lambda z, _: 0.5 * (1 + (z / math.sqrt(2)).erf()) + z * _density(z),
        curvature=lambda z, _: (2 - _near(z).square()) * _density(z),
        spellings=(Spelling(F.gelu, _APPROXIMATE, _APPROXIMATE),),
        module=nn.GELU,
    ),
    Activation(
        "gelu_tanh",
        7,
        lambda z, _: F.gelu(z, approximate="tanh"),
        slope=lambda z, _: _gated_slope(*_tanh_terms(z)[:3]),
        curvature=lambda z, _: _gated_curvature(*_tanh_terms(z)),
        spellings=(Spelling(F.gelu, _APPROXIMATE, {"approximate": "tanh"}),),
        module=nn.GELU,
    ),
)

_CODES = {activation.name: activation.code for activation in ACTIVATIONS}
NO_ACTIVATION, RELU, LEAKY_RELU = _CODES[None], _CODES["relu"], _CODES["leaky_relu"]
MASKS = tuple(activation.code for activation in ACTIVATIONS if activation.is_mask)


def activation_code(name: str | None) -> int:
    try:
        return _CODES[name]
    except (KeyError, TypeError):
        names = ", ".join(map(repr, _CODES))
        raise ValueError(f"activation must be one of {names}, but got {name!r}") from None
