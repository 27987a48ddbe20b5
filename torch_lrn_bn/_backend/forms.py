"""Tells which norm over channels an expression of algebra.py is, or why it only looks like one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from .._compat import size_hint
from .._ops.channel_norms import LayerNorm, ResponseNorm, RmsNorm, normalize_as_norm
from .._ops.norm.kind import Norm
from .algebra import (
    AtLeast,
    Axes,
    Operand,
    Product,
    Reduction,
    Sum,
    Unknown,
    X,
    centered,
    length,
    mean,
    of,
    raised,
    require,
    terms_of,
    times,
)
from .values import is_finite, value_of


class Form(NamedTuple):
    """norm(x) * scale + offset, where the last two are products of operands."""

    norm: Norm
    scale: Product
    offset: Product | None


def _atoms_in(value: Product) -> Iterator[object]:
    for atom, _ in value.powers:
        yield atom
        if isinstance(atom, Sum):
            yield from (inner for term in atom.terms for inner in _atoms_in(term))
        elif isinstance(atom, Reduction | AtLeast):
            yield from _atoms_in(atom.of)


def _split(term: Product) -> tuple[Product, Product]:
    """Into its number and its operands, and the rest."""
    given = frozenset(pair for pair in term.powers if isinstance(pair[0], Operand))
    return Product(term.coefficient, given), Product(1, term.powers - given)


def _divisor_of(core: Product) -> tuple[Any, float]:
    divisors = [pair for pair in core.powers if pair[1] < 0]
    require(len(divisors) == 1)
    return divisors[0]


def _axes_in(atom: object) -> list[Axes]:
    """From the outermost reduction inwards."""
    return [inner.axes for inner in _atoms_in(of(atom)) if isinstance(inner, Reduction)]


def _epsilon(padded: object, statistic: Product) -> Any:
    """What has been added to the statistic: a number, or a symbolic one's node."""
    terms = terms_of(of(padded))
    require(statistic in terms and len(terms) <= 2)
    added = next((term for term in terms if term != statistic), Product(0.0))
    require(not added.powers or isinstance(added.atom, Operand))
    epsilon = added.atom.node if isinstance(added.atom, Operand) else float(added.coefficient)
    require(is_finite(epsilon) and guard_or_false(value_of(epsilon) >= 0))
    return epsilon


def _pixel_norm(core: Product, x: Tensor) -> tuple[Norm, float]:
    """With a number that it is multiplied by."""
    divisor, power = _divisor_of(core)
    axes = next(iter(_axes_in(divisor)), ())
    require(len(axes) == 1)
    rest = Product(1, core.powers - {(divisor, power)})
    if isinstance(divisor, AtLeast):
        require(
            (rest, power, divisor.of) == (X, -1, length(X, axes)) and 0 <= divisor.least < 1e100
        )
        channels = size_hint(x.shape[axes[0]])
        require(statically_known_true(x.shape[axes[0]] == channels) and channels > 0)
        return normalize_as_norm(divisor.least, axes[0], channels)
    require(power == -0.5 and rest in (X, centered(X, axes)))
    epsilon = _epsilon(divisor, mean(raised(rest, 2), axes))
    return (RmsNorm if rest == X else LayerNorm)(epsilon, axes[0]), 1


def _response_norm(core: Product, x: Tensor) -> Norm:
    divisor, _ = _divisor_of(core)
    axes = next(iter(_axes_in(divisor)), ())
    require(len(axes) == 1 and axes != (0,))
    lengths = length(X, tuple(axis for axis in range(1, x.dim()) if axis not in axes))
    require(core == times(X, lengths, raised(of(divisor), -1)))
    return ResponseNorm(_epsilon(divisor, mean(lengths, axes)), axes[0])


def form_of(value: Product, x: Tensor) -> Form:
    """Raises `Unknown` if it is no norm."""
    terms = [_split(term) for term in terms_of(value) if term != X]
    offsets = [given for given, core in terms if not core.powers]
    require(len(offsets) <= 1 and len(terms) == len(offsets) + 1)
    scale, core = next(pair for pair in terms if pair[1].powers)
    norm, factor = (_response_norm(core, x), 1) if X in terms_of(value) else _pixel_norm(core, x)
    return Form(norm, times(scale, Product(factor)), offsets[0] if offsets else None)


def difference_from_a_norm(value: Product) -> str | None:
    """Of an expression that is none. None unless it divides x by a spread along one axis."""
    core = _split(value)[1]
    try:
        divisor, power = _divisor_of(core)
    except Unknown:
        return None
    rest, inner = Product(1, core.powers - {(divisor, power)}), [*_atoms_in(of(divisor))]
    spreads = [a for a in inner if isinstance(a, Reduction) and len(a.axes) == 1]
    spreads = [a for a in spreads if a.of in (raised(X, 2), raised(centered(X, a.axes), 2))]
    if not spreads or rest not in (X, centered(X, spreads[0].axes)):
        return None
    if spreads[0].name == "unbiased mean":
        return "its variance is unbiased"
    if rest == X and spreads[0].of != raised(X, 2):
        return "it divides by the deviation without taking off the mean"
    if power == -1 and raised(of(spreads[0]), 0.5) in terms_of(of(divisor)):
        return "it adds its epsilon outside the square root"
    return "its arithmetic is not that of a layer norm, an RMS norm or F.normalize"
