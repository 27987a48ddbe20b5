"""The hooks for saved tensors, and what they know in each thread."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._compat import version_of
from .saved import Kept, Recipe, Use, plain


@dataclass
class Packed:
    """What autograd holds in a tensor's place."""

    source: Kept | Use
    keeps_alive: Recipe | None = None
    on_unpack: Callable[[], None] | None = None


@dataclass
class Tally:
    """What has happened within one block."""

    bytes: int = 0
    last: weakref.ref[Packed] | None = None
    obstacle: str | None = None  # the likely cause, should nothing be saved


class Keepers:
    """Tells whether memory is alive for backward already."""

    def __init__(self) -> None:
        self._by_address: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()

    def add(self, kept: Kept) -> None:
        self._by_address[kept.tensor.untyped_storage().data_ptr()] = kept

    def __contains__(self, tensor: Tensor) -> bool:
        kept = self._by_address.get(tensor.untyped_storage().data_ptr())
        return kept is not None and kept.version == version_of(tensor)


class _State(threading.local):
    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self.recipes: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Recipe]]
        self.recipes = weakref.WeakKeyDictionary()
        self.newest: Recipe | None = None  # a norm's, until its own saved tensors come
        self.kept_by_ops, self.kept_by_recipes = Keepers(), Keepers()
        self.packed: list[Packed] | None = None  # while someone listens
        self.is_in_dead_end = False  # what is saved now is freed before backward


state = _State()


def note(obstacle: str) -> None:
    for tally in state.tallies:
        tally.obstacle = obstacle


def set_dead_end(is_in: bool) -> None:
    state.is_in_dead_end = is_in


def use_of(tensor: Tensor, in_passing: bool = False) -> Use | None:
    """Of a plain tensor."""
    reference = state.recipes.get(tensor.untyped_storage())
    recipe = reference() if reference else None
    return recipe.use_for(tensor, in_passing) if recipe else None


def count_as_saved(recipe: Recipe) -> None:
    if not recipe.is_saved:
        recipe.is_saved = True
        for tally in state.tallies:
            tally.bytes += recipe.bytes


def _source_for(tensor: Tensor) -> Kept | Use:
    if (memory := plain(tensor)) is None:
        return Kept(tensor)
    if (use := use_of(memory)) is not None:
        count_as_saved(use.recipe)
        return use
    # A parameter's `data` may be another by backward, as under sharding and offloading.
    kept = Kept(tensor if isinstance(tensor, Parameter) else memory)
    if not state.is_in_dead_end:
        state.kept_by_ops.add(kept)
    return kept


def _pack(tensor: Tensor) -> Packed:
    # A norm's recipe then lives just as long as its own saved tensors do.
    packed, state.newest = Packed(_source_for(tensor), state.newest), None
    for tally in state.tallies:
        tally.last = weakref.ref(packed)
    if state.packed is not None:
        state.packed.append(packed)
    return packed


def _unpack(packed: Packed) -> Tensor:
    if packed.on_unpack is not None:
        packed.on_unpack()
    return packed.source.get()


@functools.cache
def hooks() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Dynamo would compile them where it has left an op, such as an LSTM, to run eagerly."""
    return torch.compiler.disable(_pack), torch.compiler.disable(_unpack)
