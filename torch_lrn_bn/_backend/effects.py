"""What a call is known to do to memory. Whatever is not listed here may do anything."""

import enum
import operator
from collections.abc import Sequence

import torch
from torch import fx

from .._compat import is_plain_fake
from .._graph.calls import (
    DROPOUTS,
    FRESH,
    IN_PLACE_OPERATORS,
    METADATA,
    VIEWS,
    is_torchs,
    name_of_call,
    names,
    writes_in_place,
)
from .._ops.dispatch import ops
from .values import value_of


class Effect(enum.Enum):
    FRESH = "writes nothing, and returns new memory or a number"
    VIEW = "writes nothing, and may return the memory of its first argument"
    IN_PLACE = "writes to its first argument alone, and returns it"
    UNKNOWN = "may write to, keep or return any tensor, and change any mode"


EFFECT = "torch_lrn_bn.effect"  # the mark on a call that a pass has added
_WRITERS = FRESH | DROPOUTS | names("zero fill copy bernoulli uniform normal")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def _parts(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else (value,)


def _is_numbers(value: object) -> bool:
    return all(isinstance(part, _NUMBERS) for part in _parts(value))


def _is_plain(value: object) -> bool:
    """A tensor subclass gives torch's functions a meaning of its own."""
    return all(isinstance(part, _NUMBERS) or is_plain_fake(part) for part in _parts(value))


def effect_of(node: fx.Node) -> Effect:
    if EFFECT in node.meta:
        return node.meta[EFFECT]
    operands = [value_of(operand) for operand in node.all_input_nodes]
    if not all(map(_is_plain, operands)) or "out" in node.kwargs:
        return Effect.UNKNOWN
    if node.target is ops.lrn.default:
        return Effect.FRESH
    if not is_torchs(node):
        return Effect.UNKNOWN
    if all(_is_numbers(value) for value in (value_of(node), *operands)):
        return Effect.FRESH
    if node.target is getattr:
        return Effect.FRESH if node.args[1] in METADATA else Effect.UNKNOWN
    name = name_of_call(node)
    has_subject = bool(node.args) and isinstance(node.args[0], fx.Node)
    if writes_in_place(node):
        is_known = node.target in IN_PLACE_OPERATORS or name.removesuffix("_") in _WRITERS
        return Effect.IN_PLACE if is_known and has_subject else Effect.UNKNOWN
    if name in FRESH:
        return Effect.FRESH
    return Effect.VIEW if name in VIEWS and has_subject else Effect.UNKNOWN


def keeps_modes(node: fx.Node) -> bool:
    """Of a call with unknown effects. Those that switch a mode, such as no_grad, give no value."""
    return is_torchs(node) and (value_of(node) is not None or node.target is operator.setitem)
