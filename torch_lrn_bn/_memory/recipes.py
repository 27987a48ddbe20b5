"""A recipe computes an output again for backward, in place of keeping it.

That is exact only if nothing has written to the output. The backend proves so from its graph where
it can. Anywhere else a `Watch` keeps the output until the model has let go of it, and checksums
show whether it is still what the recipe gives.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _compat
from .._compat import version_of
from . import checksums
from .kept import Fate, Holder, KeptMemory
from .tally import Share


class _Sighting:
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
        return self._counter.new_empty(0).set_(storage, 0, (self._elements,), (1,))


class Recipe:
    """Computes an output again, and holds it until each of its `uses` has had it.

    Args:
        borrowed: The inputs that stock's backward would let the model overwrite. None if it is
            proved that nothing writes to the output or to any input.
        lets_go: From its first use on it holds the output in place of the inputs, which nothing
            else may need any more.
        is_slow: It holds its output even for a use that asks in passing.
    """

    def __init__(
        self,
        output: Tensor,
        compute: Callable[..., Tensor],
        inputs: Sequence["KeptMemory | Use"],
        borrowed: Sequence["KeptMemory | Use"] | None,
        lets_go: bool = False,
        is_slow: bool = False,
    ) -> None:
        self.compute, self.inputs, self.borrowed = compute, inputs, borrowed
        self.lets_go, self.is_slow = lets_go, is_slow
        self.work: int = 1 + sum(saved.work for saved in inputs)  # the most calls that it takes
        self.share = Share(output.nbytes)
        self.stream = torch.cuda.current_stream(output.device) if output.is_cuda else None
        self.uses: weakref.WeakSet[Use] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[Use] = weakref.WeakSet()
        self.output: Tensor | None = None
        self.elements, self._strides = output.numel(), output.stride()
        self._identity: object = (output.dtype, version_of(output))
        self._watch: Callable[[], Watch | None] = lambda: None
        self.last: _Sighting | None = None  # where the output may still be
        self._checksum: Tensor | None = None
        self._checked_in: int | None = None
        if borrowed is not None and checksums.are_at_hand(output):
            self._checksum = checksums.checksum(output, self.elements)

    def use_for(self, tensor: Tensor, in_passing: bool = False) -> "Use | None":
        """Of a tensor on the output's storage. None if it no longer shows that output."""
        if (tensor.dtype, version_of(tensor)) != self._identity:
            return None
        if (watch := self._watch()) is None and self.borrowed is not None:
            watch = Watch(self, tensor)
            self._watch = weakref.ref(watch)
        if watch is not None and watch.fate is not Fate.OPEN:
            return None
        use = Use(self, tensor, watch)
        if self.is_slow or not in_passing:
            self.uses.add(use)
        return use

    def withdraw(self) -> None:
        """The uses that it has will get the kept output, and it takes no more."""
        self.inputs, self.borrowed, self._identity = (), (), None

    def gives(self, output: Tensor) -> bool:
        """A device is not waited for: there, backward compares."""
        if self.stream is None:
            found = checksums.checksum(output, self.elements)
        else:
            with torch.cuda.stream(self.stream):
                found = checksums.checksum(output, self.elements)
        if self._checksum is not None and checksums.are_at_hand(output):
            return torch.equal(found, self._checksum)
        self._checksum = found
        return True

    def serve(self, use: "Use", in_passing: bool) -> Tensor:
        """It is computed on the stream that first made it, which any other waits for."""
        stream = self.stream
        if stream is None or stream == (current := torch.cuda.current_stream(stream.device)):
            return self._serve(use, in_passing)
        with torch.cuda.stream(stream):
            output = self._serve(use, in_passing)
        current.wait_stream(stream)
        output.record_stream(current)
        return output

    def _serve(self, use: "Use", in_passing: bool) -> Tensor:
        holds = self.is_slow or (use in self.uses and not in_passing)
        if (output := self.output) is None:
            with torch.no_grad():
                output = self._found_or_computed(in_passing=not holds)
            if holds:
                self.waiting = self.uses.copy()
        if holds and self.inputs:
            self.waiting.discard(use)
            if self.lets_go and _compat.frees_the_graph():
                self.inputs = self.borrowed = ()
            self.output = output if self.waiting or not self.inputs else None
        return output

    def _found_or_computed(self, in_passing: bool) -> Tensor:
        if self.last is not None and (found := self.last.find()) is not None:
            is_watched = self._checksum is not None and checksums.are_at_hand(found)
            if not is_watched or self.gives(found):
                return found
        output = self.compute(*(saved.get(in_passing) for saved in self.inputs))
        output = output if type(output) is Tensor else output.as_subclass(Tensor)
        if output.stride() != self._strides:  # torch may take another kernel without grad mode
            output = output.new_empty_strided(output.shape, self._strides).copy_(output)
        is_checked = _compat.is_in_backward() and self._checked_in == _compat.backward_pass_id()
        if self._checksum is not None and not is_checked:
            checksums.require_same(checksums.checksum(output, self.elements), self._checksum)
            self._checked_in = _compat.backward_pass_id()
        self.last = _Sighting(output, self.elements)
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
                self.fate, recipe.last = Fate.SEALED, _Sighting(self.kept.tensor, recipe.elements)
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
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def fate(self) -> Fate:
        return Fate.SEALED if self.watch is None else self.watch.fate

    def get(self, in_passing: bool = False) -> Tensor:
        """`in_passing` is for a recipe that runs long before the output's own uses do."""
        kept = self.watch and self.watch.kept
        output = kept.get() if kept else self.recipe.serve(self, in_passing)
        return output.as_strided(*self.view)
