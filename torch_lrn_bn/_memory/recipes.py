"""A recipe computes an output again for backward, in place of keeping it.

That is exact only if nothing has written to the output. The backend proves so from its graph for
each recipe that it plans. Anywhere else a `Watch` keeps the output until the model has let go of
it, and checksums show whether it is still what the recipe gives.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _compat
from .._compat import version_of
from . import checksums
from .kept import Fate, Holder, Kept, KeptMemory
from .tally import Share

_numbers = itertools.count()  # a recipe's inputs have lower ones


class Sighting:
    """Finds a tensor again for as long as something else keeps its memory alive and unchanged."""

    def __init__(self, tensor: Tensor, elements: int) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._version, self._elements = version_of(tensor), elements
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)  # which leaves it the version counter alone

    def find(self) -> Tensor | None:
        storage = self._storage()
        if storage is None or version_of(self._counter) != self._version:
            return None
        if storage.nbytes() < self._elements * self._counter.itemsize:
            return None
        found = self._counter.detach()
        found.data = found.new_empty(0).set_(storage, 0, (self._elements,), (1,))
        return found


class Recipe:
    """Computes an output again, and holds it until each of its `uses` has had it.

    Args:
        borrowed: The inputs that stock's backward would let the model overwrite. None if it is
            proved that nothing writes to the output or to any input.
        share: Given for a planned recipe. From its first use on, such a one holds its output in
            place of its inputs, which nothing else may need any more.
    """

    def __init__(
        self,
        output: Tensor,
        compute: Callable[..., Tensor],
        inputs: Sequence["Kept | Use"],
        borrowed: Sequence["KeptMemory | Use"] | None,
        share: Share | None = None,
    ) -> None:
        self.compute, self.inputs, self.borrowed = compute, inputs, borrowed
        self.is_planned, self.number = share is not None, next(_numbers)
        # The most calls that it takes, where no plan bounds them.
        self.work: int = 1 if share else 1 + sum(saved.work for saved in inputs)
        self.share = share or Share(output.nbytes)
        self.stream = torch.cuda.current_stream(output.device) if output.is_cuda else None
        self.uses: weakref.WeakSet[Use] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[Use] = weakref.WeakSet()
        self.output: Tensor | None = None
        self.elements, self.strides = output.numel(), output.stride()
        self._identity: object = (output.dtype, version_of(output))
        self._watch: Callable[[], Watch | None] = lambda: None
        self.original: Sighting | None = None  # of a norm's output, for a cast of it
        self.last: Sighting | None = None  # where the output may still be
        self._checksum: Tensor | None = None
        self._checked_in: int | None = None
        if borrowed is not None and checksums.are_at_hand(output):
            self._checksum = checksums.checksum_of_first(self.elements, output)

    def is_shown_by(self, tensor: Tensor) -> bool:
        """Of a tensor on the output's storage, as far as autograd can tell."""
        return (tensor.dtype, version_of(tensor)) == self._identity

    def use_for(self, tensor: Tensor) -> "Use | None":
        if not self.is_shown_by(tensor):
            return None
        if (watch := self._watch()) is None and self.borrowed is not None:
            watch = Watch(self, tensor)
            self._watch = weakref.ref(watch)
        if watch is not None and watch.fate is not Fate.OPEN:
            return None
        self.uses.add(use := Use(self, tensor, watch))
        return use

    def withdraw(self) -> None:
        """The uses that it has will get the kept output, and it takes no more."""
        self.inputs, self.borrowed, self._identity = (), (), None

    def gives(self, output: Tensor) -> bool:
        """A device is not waited for: there, backward compares."""
        if self.stream is None:
            found = checksums.checksum_of_first(self.elements, output)
        else:
            with torch.cuda.stream(self.stream):
                found = checksums.checksum_of_first(self.elements, output)
        if self._checksum is not None and checksums.are_at_hand(output):
            return torch.equal(found, self._checksum)
        self._checksum = found
        return True

    def serve(self, use: "Use | None") -> Tensor:
        """It is computed on the stream that first made it, which any other waits for."""
        stream = self.stream
        if stream is None or stream == (current := torch.cuda.current_stream(stream.device)):
            return self._serve(use)
        with torch.cuda.stream(stream):
            output = self._serve(use)
        current.wait_stream(stream)
        output.record_stream(current)
        return output

    def _serve(self, use: "Use | None") -> Tensor:
        if (output := self.output) is None:
            with torch.inference_mode(False), torch.no_grad():
                output = self._found_or_computed()
            self.waiting = self.uses.copy()
        if use is not None:
            self.waiting.discard(use)
        if self.is_planned and _compat.frees_the_graph():
            self.inputs = ()
        self.output = output if self.waiting or not self.inputs else None
        return output

    def _found_or_computed(self) -> Tensor:
        if self.last is not None and (found := self.last.find()) is not None:
            is_watched = self._checksum is not None and checksums.are_at_hand(found)
            if not is_watched or self.gives(found):
                return found
        output = self.compute(*(saved.get() for saved in self.inputs))
        output = output if type(output) is Tensor else output.as_subclass(Tensor)
        if output.stride() != self.strides:  # torch may take another kernel without grad mode
            output = output.new_empty_strided(output.shape, self.strides).copy_(output)
        is_checked = _compat.is_in_backward() and self._checked_in == _compat.backward_pass_id()
        if self._checksum is not None and not is_checked:
            checksums.require_same(
                checksums.checksum_of_first(self.elements, output), self._checksum
            )
            self._checked_in = _compat.backward_pass_id()
        self.last = None if self.is_planned else Sighting(output, self.elements)
        return output


class Watch:
    """Keeps an output for its uses until it, and all that its recipe has borrowed, are sealed."""

    def __init__(self, recipe: Recipe, output: Tensor) -> None:
        self.recipe, self.fate = recipe, Fate.OPEN
        self.kept: KeptMemory | None = KeptMemory(output, Holder.OTHER)

    def settle(self, pass_has_ended: bool) -> bool:
        """Returns whether there is nothing more to wait for.

        After the forward pass no op saves the output any more, so it is sealed as it stands.
        """
        recipe = self.recipe
        assert self.kept is not None
        if self.fate is Fate.OPEN:
            self.fate = self.kept.fate()
            if self.fate is Fate.OPEN and pass_has_ended:
                self.fate, recipe.last = Fate.SEALED, Sighting(self.kept.tensor, recipe.elements)
            if self.fate is Fate.SEALED and not recipe.gives(self.kept.tensor):
                self.fate = Fate.CHANGED
        if self.fate is Fate.OPEN:
            return False
        fates = {self.fate, *(saved.fate() for saved in recipe.borrowed or ())}
        if Fate.CHANGED in fates:
            recipe.withdraw()
        elif fates == {Fate.SEALED}:
            self.kept = None
        return self.kept is None or Fate.CHANGED in fates


class Use:
    """A saved view of an output that has a recipe."""

    def __init__(self, recipe: Recipe, tensor: Tensor, watch: Watch | None) -> None:
        self.recipe, self.watch = recipe, watch
        self.work: int = recipe.work
        self.due: list[Recipe] = []  # those of all that its call has saved, until they are computed
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def __del__(self) -> None:
        """An output does not wait for a use that will never come, as by a recipe that had none."""
        (recipe := self.recipe).waiting.discard(self)
        if recipe.inputs and not recipe.waiting:
            recipe.output = None

    def fate(self) -> Fate:
        return Fate.SEALED if self.watch is None else self.watch.fate

    def get(self) -> Tensor:
        if kept := self.watch and self.watch.kept:
            return kept.get().as_strided(*self.view)
        if self.recipe.is_planned:
            missing = _missing([self.recipe, *self.due])
            self.due.clear()
            while missing:
                missing.pop().serve(None)
        return self.recipe.serve(self).as_strided(*self.view)


def _missing(recipes: list[Recipe]) -> list[Recipe]:
    """The planned ones that have to be computed for these, last first. A chain may be long."""
    found: dict[int, Recipe] = {}
    while recipes:
        recipe = recipes.pop()
        if recipe.is_planned and recipe.output is None and recipe.number not in found:
            found[recipe.number] = recipe
            recipes += (source.recipe for source in recipe.inputs if isinstance(source, Use))
    return [found[number] for number in sorted(found, reverse=True)]
