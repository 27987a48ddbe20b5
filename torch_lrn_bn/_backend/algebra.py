"""Writes what a graph computes from one tensor in a normal form, whatever its operands' order.

Every expression is a `Product`: a number times powers of atoms, one kind of which is a sum.
"""

import contextlib
import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .._graph.calls import is_torchs, name_of_call, names
from .._memory.calls import items_in
from .effects import Effect, effect_of
from .values import tensor_of, value_of

Axes = tuple[int, ...]
# No norm is longer, and the work on an expression may double with each call.
_MOST_DEPTH, _MOST_CALLS = 30, 100


@dataclass(frozen=True)
class Product:
    coefficient: float
    powers: frozenset[tuple[object, float]] = frozenset()

    @property
    def atom(self) -> object:
        """None unless it is just one."""
        is_one = self.coefficient == 1 and [power for _, power in self.powers] == [1]
        return next(iter(self.powers))[0] if is_one else None


@dataclass(frozen=True)
class Operand:
    """A tensor or a symbolic number that is not worked out from the input."""

    node: fx.Node


@dataclass(frozen=True)
class Sum:
    terms: frozenset[Product]


@dataclass(frozen=True)
class Reduction:
    name: str  # "mean", "sum" or "unbiased mean"
    of: Product
    axes: Axes


@dataclass(frozen=True)
class AtLeast:
    of: Product
    least: float


class Unknown(Exception):
    """The expression is none that a norm is written in."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


def of(atom: object) -> Product:
    return Product(1, frozenset({(atom, 1)}))


X = of("the input")


def times(*factors: Product) -> Product:
    powers: dict[object, float] = {}
    for atom, power in (pair for factor in factors for pair in factor.powers):
        require(powers.get(atom, 0) * power >= 0)  # x / x is not 1 at 0
        powers[atom] = powers.get(atom, 0) + power
    return Product(math.prod(f.coefficient for f in factors), frozenset(powers.items()))


def raised(base: Product, exponent: float) -> Product:
    require(exponent in (2, 1, 0.5, -0.5, -1) and base.coefficient != 0)
    require(exponent == int(exponent) or base.atom is not None)  # sqrt(x^2) is not x
    powers = frozenset((atom, power * exponent) for atom, power in base.powers)
    return Product(base.coefficient**exponent, powers)


def terms_of(value: Product) -> list[Product]:
    atom, factor = Product(1, value.powers).atom, Product(value.coefficient)
    return [times(term, factor) for term in atom.terms] if isinstance(atom, Sum) else [value]


def plus(*values: Product) -> Product:
    terms = Counter(t for value in values for t in terms_of(value) if t != Product(0))
    require(max(terms.values(), default=0) == 1)
    return next(iter(terms)) if len(terms) == 1 else of(Sum(frozenset(terms)))


def mean(value: Product, axes: Axes) -> Product:
    return of(Reduction("mean", value, axes))


def centered(value: Product, axes: Axes) -> Product:
    return plus(value, times(Product(-1), mean(value, axes)))


def length(value: Product, axes: Axes) -> Product:
    return raised(of(Reduction("sum", raised(value, 2), axes)), 0.5)


def _constant(value: object) -> float:
    require(type(value) in (int, float))
    return value  # type: ignore[return-value]


CASTS = names("to type_as float double half bfloat16")


class Expressions:
    """Of the nodes that come from `x`. A method `_name` takes the arguments of torch's `name`."""

    def __init__(self, x: fx.Node) -> None:
        self._x, self._example = x, value_of(x)
        self._values: dict[fx.Node, Any] = {x: X}  # None for an operand
        self._sizes: dict[fx.Node, int] = {}  # as trees
        self._depth, self._has_widened = 0, False

    def __getitem__(self, node: fx.Node) -> Any:
        """None unless it is a known function of x."""
        if node not in self._values:
            self._values[node] = None
            if node > self._x and self._depth < _MOST_DEPTH and (rule := self._rule(node)):
                self._depth += 1
                with contextlib.suppress(Unknown, OverflowError):
                    self._values[node] = self._evaluate(node, rule)
                self._depth -= 1
        return self._values[node]

    def parts_of(self, node: fx.Node) -> set[fx.Node]:
        """The nodes between x and this one."""
        sources = [s for s in node.all_input_nodes if s is not self._x and self[s] is not None]
        return {part for source in sources for part in (source, *self.parts_of(source))}

    def _rule(self, node: fx.Node) -> Callable[..., object] | None:
        name = "cast" if name_of_call(node) in CASTS else name_of_call(node)
        rule = getattr(self, f"_{name}", None) if name in _RULES and is_torchs(node) else None
        return rule if rule and effect_of(node) in (Effect.FRESH, Effect.VIEW) else None

    def _evaluate(self, node: fx.Node, rule: Callable[..., object]) -> object:
        sources = [s for s in items_in((node.args, node.kwargs), fx.Node) if self[s] is not None]
        self._sizes[node] = 1 + sum(self._sizes.get(source, 0) for source in sources)
        require(sources and self._sizes[node] <= _MOST_CALLS)
        if name_of_call(node) in CASTS:
            return rule(self[node.all_input_nodes[0]], tensor_of(node))
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        try:
            inspect.signature(rule).bind(*args, **kwargs)
        except TypeError:
            raise Unknown from None
        return rule(*args, **kwargs)

    def _operand(self, node: fx.Node) -> Any:
        return self[node] or of(Operand(node))

    def _axes(self, dim: object, keepdim: object = True) -> Axes:
        dims = dim if isinstance(dim, list | tuple) else [dim]
        require(keepdim is True and dims and all(type(axis) is int for axis in dims))
        return tuple(sorted(axis % self._example.dim() for axis in dims))

    def _cast(self, value: Product | None, result: Tensor | None) -> Product | None:
        """One that rounds more than x's own dtype does is no part of a norm."""
        require(result is not None and result.device == self._example.device)
        assert result is not None
        require(torch.promote_types(self._example.dtype, result.dtype) == result.dtype)
        self._has_widened |= result.dtype != self._example.dtype
        return value if result.is_floating_point() else None

    def _getitem(self, values: object, index: object) -> Product:
        require(isinstance(values, tuple) and type(index) is int)
        return values[index]  # type: ignore[index]

    def _add(self, input: object, other: object) -> Product:
        return plus(_product(input), _product(other))

    def _sub(self, input: object, other: object) -> Product:
        return plus(_product(input), times(Product(-1), _product(other)))

    def _mul(self, input: object, other: object) -> Product:
        return times(_product(input), _product(other))

    def _div(self, input: object, other: object) -> Product:
        return times(_product(input), raised(_product(other), -1))

    _truediv = _div

    def _addcmul(self, input: Product, tensor1: Product, tensor2: Product) -> Product:
        return plus(input, times(tensor1, tensor2))

    def _pow(self, input: object, exponent: object) -> Product:
        return raised(_product(input), _constant(exponent))

    def _square(self, input: Product) -> Product:
        return raised(input, 2)

    def _sqrt(self, input: Product) -> Product:
        return raised(input, 0.5)

    def _rsqrt(self, input: Product) -> Product:
        return raised(input, -0.5)

    def _reciprocal(self, input: Product) -> Product:
        return raised(input, -1)

    def _clamp(self, input: Product, min: object) -> Product:
        return of(AtLeast(input, _constant(min)))

    _clamp_min = _clamp

    def _mean(self, input: Product, dim: object, keepdim: object = False) -> Product:
        return mean(input, self._axes(dim, keepdim))

    def _sum(self, input: Product, dim: object, keepdim: object = False) -> Product:
        return of(Reduction("sum", input, self._axes(dim, keepdim)))

    def _var(
        self,
        input: Product,
        dim: object,
        unbiased: object = None,
        keepdim: object = False,
        *,
        correction: object = None,
    ) -> Product:
        axes = self._axes(dim, keepdim)
        name = "mean" if 0 in (unbiased, correction) else "unbiased mean"
        return of(Reduction(name, raised(centered(input, axes), 2), axes))

    def _std(
        self,
        input: Product,
        dim: object,
        unbiased: object = None,
        keepdim: object = False,
        *,
        correction: object = None,
    ) -> Product:
        return raised(self._var(input, dim, unbiased, keepdim, correction=correction), 0.5)

    def _var_mean(
        self,
        input: Product,
        dim: object,
        unbiased: object = None,
        keepdim: object = False,
        *,
        correction: object = None,
    ) -> tuple[Product, Product]:
        variance = self._var(input, dim, unbiased, keepdim, correction=correction)
        return variance, self._mean(input, dim, keepdim)

    def _norm(
        self, input: Product, p: object = 2, dim: object = None, keepdim: object = False
    ) -> Product:
        require(p in (2, "fro"))
        return length(input, self._axes(dim, keepdim))

    def _linalg_vector_norm(
        self, x: Product, ord: object = 2, dim: object = None, keepdim: object = False
    ) -> Product:
        return self._norm(x, ord, dim, keepdim)

    def _normalize(
        self, input: Product, p: object = 2, dim: object = 1, eps: object = 1e-12
    ) -> Product:
        return self._div(input, self._clamp(self._norm(input, p, dim, True), eps))

    def _layer_norm(
        self,
        input: Product,
        normalized_shape: object,
        weight: object = None,
        bias: object = None,
        eps: object = 1e-5,
    ) -> Product:
        scaled = self._rms_norm(centered(input, self._axes(-1)), normalized_shape, weight, eps)
        return scaled if bias is None else self._add(scaled, bias)

    def _rms_norm(
        self, input: Product, normalized_shape: object, weight: object = None, eps: object = None
    ) -> Product:
        require(isinstance(normalized_shape, list | tuple) and len(normalized_shape) == 1)
        # The default goes by a dtype that a cast may change, and for 16 bits by torch's release.
        if eps is None and self._example.itemsize > 2 and not self._has_widened:
            eps = torch.finfo(self._example.dtype).eps
        padded = self._add(mean(raised(input, 2), self._axes(-1)), eps)
        return times(input, raised(padded, -0.5), _product(1 if weight is None else weight))


def _product(value: object) -> Product:
    return value if isinstance(value, Product) else Product(_constant(value))


REDUCTIONS = names(
    "mean sum var std var_mean norm linalg_vector_norm normalize layer_norm rms_norm"
)
_RULES = REDUCTIONS | names(
    "cast getitem add sub mul div truediv addcmul pow square sqrt rsqrt reciprocal clamp clamp_min"
)
