"""The two ways to save a tensor: keep it, or keep a recipe for it.

An output that has since been written to has another version or storage than its recipe knows.
Writes that change neither show in sampled values.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _compat, _samples
from .._compat import version_of


def plain(tensor: Tensor) -> Tensor | None:
    """The same memory and version counter, where it is a strided view and no more."""
    if type(tensor) is not Tensor:
        if not _compat.has_no_ops_of_its_own(tensor):
            return None
        tensor = tensor.as_subclass(Tensor).detach()
    return tensor if _compat.is_only_its_memory(tensor) else None


class Kept:
    """A saved tensor. Hooks switch off autograd's own check for changes, so this repeats it."""

    work = 0

    def __init__(self, tensor: Tensor) -> None:
        # An op's own output would make a cycle through its grad_fn.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version_of(tensor)

    def get(self, in_passing: bool = False) -> Tensor:
        if (version := version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at "
                f"version {version}; expected version {self.version} instead."
            )
        return self.tensor


class _Sighting:
    """Finds a tensor again for as long as something else keeps its memory alive and unchanged."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage, self.bytes = weakref.ref(tensor.untyped_storage()), tensor.nbytes
        self.version, self.elements = version_of(tensor), tensor.numel()
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)  # which leaves it the version counter alone

    def shows(self, tensor: Tensor) -> bool:
        is_same = tensor.untyped_storage() is self.storage() and tensor.dtype == self._counter.dtype
        return is_same and version_of(tensor) == self.version

    def find(self) -> Tensor | None:
        storage = self.storage()
        if storage is None or version_of(self._counter) != self.version:
            return None
        if storage.nbytes() < self.bytes:
            return None
        return self._counter.new_empty(0).set_(storage, 0, (self.elements,), (1,))


class Recipe:
    """Computes an output again, and holds it until each of its `uses` has had it.

    Args:
        lets_go: From its first use on it holds the output in place of the inputs, which nothing
            else may need any more.
        is_slow: It holds its output even for a use that asks in passing.
    """

    def __init__(
        self,
        output: Tensor,
        compute: Callable[..., Tensor],
        inputs: Sequence["Kept | Use"],
        lets_go: bool = False,
        is_slow: bool = False,
    ) -> None:
        self.compute, self.inputs = compute, inputs
        self.lets_go, self.is_slow = lets_go, is_slow
        self.work: int = 1 + sum(saved.work for saved in inputs)  # the most calls that it takes
        self.bytes, self.is_saved = output.nbytes, False  # by some op, for its backward
        self.strides = output.stride()
        self.seen, self.places = _Sighting(output), _samples.places_in(output)
        self.sample = self.sample_of(output) if _samples.are_at_hand(output) else None
        self.stream = torch.cuda.current_stream(output.device) if output.is_cuda else None
        self.uses: weakref.WeakSet[Use] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[Use] = weakref.WeakSet()
        self.output: Tensor | None = None

    def sample_of(self, tensor: Tensor) -> Tensor:
        return _samples.sample(tensor, self.seen.elements, self.places)

    def use_for(self, tensor: Tensor, in_passing: bool = False) -> "Use | None":
        """None if the tensor no longer shows that output."""
        if not self.seen.shows(tensor):
            return None
        sample = self.sample_of(tensor)
        if self.sample is not None and not _samples.are_same(sample, self.sample):
            return None
        use = Use(self, tensor, sample if self.sample is None else self.sample)
        if self.is_slow or not in_passing:
            self.uses.add(use)
        return use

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
                self.inputs = ()
            self.output = output if self.waiting or not self.inputs else None
        return output

    def _found_or_computed(self, in_passing: bool) -> Tensor:
        found, sample = self.seen.find(), self.sample
        if found is not None and (
            sample is None or _samples.are_same(self.sample_of(found), sample)
        ):
            return found
        output = self.compute(*(saved.get(in_passing) for saved in self.inputs))
        output = output if type(output) is Tensor else output.as_subclass(Tensor)
        if output.stride() != self.strides:  # torch may take another kernel without grad mode
            output = output.new_empty_strided(output.shape, self.strides).copy_(output)
        self.seen = _Sighting(output)
        return output


class Use:
    """A saved view of an output that has a recipe."""

    def __init__(self, recipe: Recipe, tensor: Tensor, sample: Tensor) -> None:
        self.recipe, self.sample = recipe, sample
        self.work: int = recipe.work
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def get(self, in_passing: bool = False) -> Tensor:
        """`in_passing` is for a recipe that runs long before the output's own uses do."""
        output = self.recipe.serve(self, in_passing)
        _samples.require_same(self.recipe.sample_of(output), self.sample)
        return output.as_strided(*self.view)
