"""A `NormCall` as one node of Dynamo's graph, which holds only plain tuples."""

from typing import Any

import torch
from torch import Tensor

from .._compat import is_watched
from .batch_norm import BatchNorm
from .batch_norm.sync import Peers
from .group_norm import GroupNorm
from .norm.call import counting_once, record, run
from .norm.kind import Norm, NormCall
from .norm.running_stats import Tracking
from .norm.tail import Tail

_new = tuple.__new__  # spares a named tuple's Python frame


def as_plain_tuples(call: NormCall) -> tuple[Any, ...]:
    x, scale, offset, norm, tail = call
    fields: Any = norm
    plain = tuple((*field,) if isinstance(field, tuple) else field for field in fields)
    return x, scale, offset, plain, (*tail,)


def _norm_of(fields: tuple[Any, ...]) -> Norm:
    """Every kind begins with the same six fields."""
    epsilon, channel_dim, of_input, tracking, peers, groups, own = fields
    shared = (epsilon, channel_dim, of_input, _new(Tracking, tracking), peers and Peers(*peers))
    kind: Any = BatchNorm if groups is None else GroupNorm
    return _new(kind, (*shared, groups, own))


def from_plain_tuples(*parts: Any) -> NormCall:
    x, scale, offset, norm, tail = parts
    return NormCall(x, scale, offset, _norm_of(norm), Tail(*tail))


def run_in_graph(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    fields: tuple[Any, ...],
    plain_tail: tuple[Any, ...],
) -> Tensor:
    norm, tail = _norm_of(fields), _new(Tail, plain_tail)
    side_input, slopes, _, _, _ = tail
    trains = scale is not None and scale.requires_grad and torch.is_grad_enabled()
    is_usual = trains and norm.of_input and norm.peers is None and type(x) is Tensor
    if is_usual and not is_watched((x, scale, offset, side_input, slopes)):
        return record(x, scale, offset, side_input, slopes, (counting_once(norm), tail))
    return run(_new(NormCall, (x, scale, offset, norm, tail)))
