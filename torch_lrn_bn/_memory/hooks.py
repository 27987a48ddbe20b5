"""The hooks for saved tensors, and what they know in each thread."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .kept import Fate, Holder, Kept, KeptMemory, is_kept, is_whole, plain
from .recipes import Recipe, Use, Watch
from .tally import Tally, give_deferred_notices

RECIPE = "torch_lrn_bn.recipe"  # in the metadata of a norm's node: a weak reference


@dataclass
class Packed:
    """What autograd holds in a tensor's place."""

    source: Kept | Use
    keeps_alive: Recipe | None = None


class Offer(NamedTuple):
    """From a norm: compute(*inputs) is its output."""

    compute: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


class Listener:
    """Learns what a planned call saves and offers, and decides afterwards what is kept."""

    def __init__(self, takes_offers: bool) -> None:
        self.takes_offers = takes_offers
        self.offer: Offer | None = None
        self.packed: list[Packed] = []
        self.tensors: list[Tensor] = []


class _State(threading.local):
    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self.recipes = weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Recipe]]()
        self.watches = weakref.WeakKeyDictionary[Watch, None]()  # the unsettled ones, in order
        self.newest: Recipe | None = None  # a norm's, until its own saved tensors come
        self.listener: Listener | None = None


state = _State()


def note(obstacle: str) -> None:
    for tally in state.tallies:
        tally.obstacle = obstacle


def settle(pass_has_ended: bool = False) -> None:
    """Frees each watched output that can no longer come to differ from its recipe's."""
    for watch in list(state.watches):
        if watch.settle(pass_has_ended):
            del state.watches[watch]
        if watch.fate is not Fate.OPEN:
            watch.recipe.share.counts(watch.kept is None)


def use_of(tensor: Tensor) -> Use | None:
    """Of a plain tensor that a norm has offered a recipe for."""
    reference = state.recipes.get(tensor.untyped_storage())
    recipe = reference() if reference else None
    use = recipe.use_for(tensor) if recipe else None
    if use is not None and use.watch is not None:
        state.watches[use.watch] = None
    return use


def _use_of_a_cast(tensor: Tensor, memory: Tensor) -> Use | None:
    """Under autocast, what a convolution saves may be a cast of a norm's output."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not is_whole(memory):
        return None
    reference = getattr(node.next_functions[0][0], "metadata", {}).get(RECIPE)
    norm = reference() if reference else None
    output = norm.original.find() if norm and norm.strides == memory.stride() else None
    if output is None or output.device != memory.device:
        return None
    if (source := use_of(output.as_strided(memory.shape, memory.stride()).detach())) is None:
        return None
    recipe = Recipe(memory, functools.partial(Tensor.to, dtype=memory.dtype), [source], [source])
    state.recipes[memory.untyped_storage()] = weakref.ref(recipe)
    return use_of(memory)


def source_for(tensor: Tensor) -> Kept | Use:
    if isinstance(tensor, Parameter) or (memory := plain(tensor)) is None:
        return Kept(tensor)
    if (use := use_of(memory) or _use_of_a_cast(tensor, memory)) is not None:
        use.recipe.share.join(state.tallies)
        return use
    if not is_kept(memory, Holder.OP):
        for tally in state.tallies:
            tally.kept += memory.nbytes
    return KeptMemory(memory, Holder.OP)


def _pack(tensor: Tensor) -> Packed:
    if state.watches:
        settle()
    # A norm's recipe then lives just as long as its own saved tensors do.
    source = source_for(tensor) if state.listener is None else Kept(tensor)
    packed, state.newest = Packed(source, state.newest), None
    for tally in state.tallies:
        tally.has_packed = True
    if state.listener is not None:
        state.listener.packed.append(packed)
        state.listener.tensors.append(tensor)
    return packed


def _unpack(packed: Packed) -> Tensor:
    give_deferred_notices()
    return packed.source.get()


@functools.cache
def hooks() -> tuple[Callable[[Tensor], Packed], Callable[[Packed], Tensor]]:
    """Dynamo would compile them where it has left an op, such as an LSTM, to run eagerly."""
    return torch.compiler.disable(_pack), torch.compiler.disable(_unpack)
