"""Carries out a plan, while a forward pass runs.

A value that is computed again several times has a recipe for each time, and whatever needs it holds
one of them. So each is freed when its last holder is, which is when the plan says.
"""

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, fx
from torch.autograd.graph import saved_tensors_hooks

from .._compat import version_of
from .calls import Modes, items_in, with_items
from .checksums import checksum_of_storage
from .hooks import Listener, Offer, Packed, source_for, state, use_of
from .kept import Checked, Holder, Kept, KeptMemory, copy_of, is_ordinary, is_whole, plain
from .recipes import Recipe, Use
from .tally import Share

Versions = Mapping[int, int]  # by value: which of its recipes serves. Any other value is kept.


class Holding(enum.Enum):
    """How a recipe gets an operand."""

    PLAIN = "nothing writes to it"
    CHECKED = "code beyond the graph could write to it, which is then an error"
    RECIPE = "it may be overwritten, so it is computed again"
    COPY = "it is small"
    OWN = "it is a norm's vector, of which the norm makes a copy"
    NONE = "it cannot"

    @property
    def reads_memory(self) -> bool:
        return self in (Holding.PLAIN, Holding.CHECKED, Holding.RECIPE)


class Product(NamedTuple):
    """A value that a call makes, and that is computed again."""

    value: int
    is_result: bool
    position: int  # among the result's tensors, or among those that the call saves
    recipes: Sequence[Versions]


class Order(NamedTuple):
    """For one call."""

    products: Sequence[Product]
    holdings: Sequence[Holding]
    saved: Versions
    is_norm: bool
    is_left_to_the_hooks: bool


class _Hole:
    """A tensor's place among a call's arguments."""


class _Made(NamedTuple):
    value: int
    recipes: list[Recipe]
    served: list[weakref.ref[Packed]]  # what ops have saved of it


class _Seal:
    """Holds a memory that has left its graph, for as long as the model can write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.memory, self._checksum = KeptMemory(tensor, Holder.OTHER), checksum_of_storage(tensor)

    def is_broken(self) -> bool:
        tensor = self.memory.tensor
        is_counted = version_of(tensor) != self.memory.version
        return is_counted or not checksum_of_storage(tensor).equal(self._checksum)


class Run:
    """The recipes of the graphs of one plan. Whatever differs from what was planned for is kept."""

    def __init__(self) -> None:
        self._orders: Mapping[fx.Node, Order] = {}
        self._made = weakref.WeakKeyDictionary[UntypedStorage, _Made]()
        self._seals: dict[UntypedStorage, _Seal] = {}

    def graph(
        self, function: Callable[..., object], orders: Mapping[fx.Node, Order], *inputs: object
    ) -> object:
        self._orders = orders
        return function(self, *inputs)

    def seal(self, outputs: object, is_learning: bool) -> None:
        """As a graph ends: those that have a recipe, or all that a plan could give one."""
        for y in _ordinary(items_in(outputs, Tensor)) if is_learning or self._made else ():
            storage = y.untyped_storage()
            if is_learning or (storage in self._made and storage not in self._seals):
                self._seals[storage] = _Seal(y)

    def sealed(self) -> list[Tensor]:
        return [seal.memory.tensor for seal in self._seals.values()]

    def written(self, inputs: Sequence[object] | None) -> list[UntypedStorage]:
        """Checks a graph's inputs and what the model has let go of, or else all, for the last time.

        What has been written to has no recipe any more.
        """
        if not (self._seals or self._made):
            return []
        taken = {x.untyped_storage() for x in _ordinary(inputs or ())}
        written = [each for each in taken - self._seals.keys() if self._made.pop(each, None)]
        for storage, seal in list(self._seals.items()):
            is_last = inputs is None or not seal.memory.is_within_reach()
            if (is_last or storage in taken) and seal.is_broken():
                self._keep(seal.memory.tensor)
                self._seals[storage] = _Seal(seal.memory.tensor)
                written.append(storage)
            if is_last:
                del self._seals[storage]
        return written

    def _keep(self, tensor: Tensor) -> None:
        """After a write that autograd has not seen, stock's backward reads the new values."""
        made = self._made.pop(tensor.untyped_storage(), None)
        if made is None or not (made.recipes[0].is_shown_by(tensor) and _has_its_memory(tensor)):
            return
        for reference in made.served:
            if (packed := reference()) is not None and isinstance(packed.source, Use):
                packed.source = Kept(tensor.as_strided(*packed.source.view))

    def call(
        self, node: fx.Node, function: Callable[..., object], args: Any, kwargs: Any
    ) -> object:
        if (order := self._orders.get(node)) is None:
            return function(*args, **kwargs)
        # All this comes first, as the call may overwrite its first operand.
        operands = items_in((args, kwargs), Tensor) if order.products else []
        inputs, version = (
            self._inputs(order, operands),
            version_of(operands[0] if operands else None),
        )
        repetition = _Repetition(function, (args, kwargs)) if inputs and not order.is_norm else None
        listener = state.listener = Listener(takes_offers=not order.is_left_to_the_hooks)
        try:
            result = function(*args, **kwargs)
        finally:
            state.listener = None
        for product, sources in zip(order.products, inputs, strict=False):
            is_in_place = bool(operands) and version_of(operands[0]) != version
            if product.is_result:
                made, others = items_in(result, Tensor), operands[is_in_place:]
            else:
                made, others = listener.tensors, operands + items_in(result, Tensor)
            compute = _offered(listener.offer, operands, order.holdings) if order.is_norm else None
            if repetition is not None:
                compute = functools.partial(repetition.give, product, is_in_place)
            for output in made[product.position :][:1]:
                if compute is not None and _is_all_its_own(output, others):
                    self._add(product.value, output, compute, sources)
        self._serve(listener, order.saved)
        return result

    def _use(self, tensor: Tensor, versions: Versions) -> Use | None:
        made = self._made.get(tensor.untyped_storage())
        if made is None or versions.get(made.value, len(made.recipes)) >= len(made.recipes):
            return None
        return made.recipes[versions[made.value]].use_for(tensor)

    def _inputs(self, order: Order, operands: Sequence[Tensor]) -> list[list[list[Kept | Use]]]:
        """For each recipe of each product. None at all if an operand cannot be had again."""
        tensors = [memory for memory in map(plain, operands) if memory is not None]
        if not order.products or len(tensors) != len(order.holdings):
            return []
        read = [
            pair for pair in zip(tensors, order.holdings, strict=True) if pair[1] is not Holding.OWN
        ]
        kept = functools.cache(lambda index: _kept(*read[index]))
        inputs: Any = [
            [
                [
                    (how.reads_memory and self._use(tensor, versions)) or kept(index)
                    for index, (tensor, how) in enumerate(read)
                ]
                for versions in product.recipes
            ]
            for product in order.products
        ]
        return [] if any(None in sources for each in inputs for sources in each) else inputs

    def _add(
        self,
        value: int,
        output: Tensor,
        compute: Callable[..., Tensor],
        inputs: Sequence[Sequence[Kept | Use]],
    ) -> None:
        share = Share(output.nbytes)
        recipes = [Recipe(output, compute, sources, None, share) for sources in inputs]
        self._made[output.untyped_storage()] = _Made(value, recipes, [])
        self._seals.pop(output.untyped_storage(), None)

    def _serve(self, listener: Listener, versions: Versions) -> None:
        """What the call has saved."""
        due: list[Recipe] = []
        for packed, tensor in zip(listener.packed, listener.tensors, strict=True):
            memory = plain(tensor) if versions else None
            if memory is None or (use := self._use(memory, versions)) is None:
                packed.source = source_for(tensor)
                continue
            packed.source, use.due = use, due
            self._made[memory.untyped_storage()].served.append(weakref.ref(packed))
            due.append(use.recipe)
            use.recipe.share.join(state.tallies)


def _ordinary(values: Sequence[object]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and is_ordinary(x) and x.numel()]


def _has_its_memory(tensor: Tensor) -> bool:
    """Offloading frees a storage while its tensors live on."""
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


def _kept(tensor: Tensor, how: Holding) -> Kept | Use | None:
    if not _has_its_memory(tensor):
        return None
    if how is Holding.PLAIN:
        return use_of(tensor) or KeptMemory(tensor, Holder.OTHER)
    if how is Holding.COPY:
        return Kept(copy_of(tensor))
    return Checked(tensor) if how is Holding.CHECKED else None


def _is_all_its_own(output: Tensor, others: Sequence[Tensor]) -> bool:
    if plain(output) is not output or not is_whole(output):
        return False
    return all(tensor.untyped_storage() is not output.untyped_storage() for tensor in others)


def _offered(
    offer: Offer | None, operands: Sequence[Tensor], holdings: Sequence[Holding]
) -> Callable[..., Tensor] | None:
    images = [id(t) for t, how in zip(operands, holdings, strict=True) if how is not Holding.OWN]
    return offer.compute if offer and images == list(map(id, offer.inputs)) else None


class _Repetition:
    """A call as a function of its tensors, which it does not hold.

    It records a gradient as the first call did, or torch might take another kernel.
    """

    def __init__(self, function: Callable[..., object], arguments: object) -> None:
        self._function, self._modes = function, Modes.now()
        self._recorded = [tensor.requires_grad for tensor in items_in(arguments, Tensor)]
        self._holes = with_items(arguments, Tensor, itertools.repeat(_Hole()))

    def give(self, product: Product, is_in_place: bool, *tensors: Tensor) -> Tensor:
        count, saved = itertools.count(), list[Tensor]()

        def pack(tensor: Tensor) -> None:
            if not product.is_result and next(count) == product.position:
                saved.append(tensor.detach())

        with self._modes.again(), saved_tensors_hooks(pack, _never_unpacked):
            given = [tensor.detach() for tensor in tensors]
            for tensor, is_recorded in zip(given, self._recorded, strict=True):
                tensor.requires_grad = is_recorded
            given[:is_in_place] = [tensor.clone() for tensor in given[:is_in_place]]
            args, kwargs = with_items(self._holes, _Hole, given)
            result = self._function(*args, **kwargs)
        return (
            items_in(result, Tensor)[product.position].detach()
            if product.is_result
            else saved.pop()
        )


def _never_unpacked(_: None) -> Tensor:
    raise AssertionError("a repeated call has no backward pass")
