"""`save_memory`: what saves one of this package's outputs gets a recipe for it instead.

The recipe hangs on the output's `grad_fn`, so views find it through their base, and an output that
has since been written to has another `grad_fn`, version or storage. Writes that change none of
those show in sampled values.
"""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _compat, _samples
from ._compat import base_of, is_transformed, saved_tensor_hooks, version_of

# A residual output needs the one before it. This bounds the recursion and what is alive at once.
_LONGEST_CHAIN = 32


class _Kept:
    """A saved tensor. Hooks switch off autograd's own check for changes, so this repeats it."""

    chain = 0

    def __init__(self, tensor: Tensor) -> None:
        # An op's own output would make a cycle through its grad_fn.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version_of(tensor)
        self.keeps_alive: object = None

    def get(self) -> Tensor:
        if (version := version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at "
                f"version {version}; expected version {self.version} instead."
            )
        return self.tensor


class _Recipe:
    """Computes an output again, and holds it until each of its uses has had it."""

    def __init__(self, output: Tensor, compute: Callable[..., Tensor], inputs: list[Any]) -> None:
        self.compute, self.inputs = compute, inputs
        self.chain = 1 + max(saved.chain for saved in inputs)
        self.version, self.dtype = version_of(output), output.dtype
        self.storage, self.elements = weakref.ref(output.untyped_storage()), output.numel()
        self.places = _samples.places_in(output)
        self.sample = self.sample_of(output) if _samples.are_at_hand(output) else None
        self.stream = torch.cuda.current_stream(output.device) if output.is_cuda else None
        self.uses: weakref.WeakSet[_Use] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[_Use] = weakref.WeakSet()
        self.output: Tensor | None = None

    def sample_of(self, tensor: Tensor) -> Tensor:
        return _samples.sample(tensor, self.elements, self.places)

    def use_for(self, tensor: Tensor) -> "_Use | None":
        """None if the tensor no longer shows that output."""
        if (
            version_of(tensor) != self.version
            or tensor.dtype != self.dtype
            or tensor.untyped_storage() is not self.storage()
        ):
            return None
        sample = self.sample_of(tensor)
        if self.sample is None:
            return _Use(self, tensor, sample)
        return _Use(self, tensor, self.sample) if _samples.are_same(sample, self.sample) else None

    def serve(self, use: "_Use") -> Tensor:
        """It is computed on the stream that first made it, which any other waits for."""
        stream = self.stream
        if stream is None or stream == (current := torch.cuda.current_stream(stream.device)):
            return self._serve(use)
        with torch.cuda.stream(stream):
            output = self._serve(use)
        current.wait_stream(stream)
        output.record_stream(current)
        return output

    def _serve(self, use: "_Use") -> Tensor:
        output = self.output
        if output is None:
            with torch.no_grad():
                output = self.compute(*(saved.get() for saved in self.inputs))
            self.waiting = self.uses.copy()
        self.waiting.discard(use)
        self.output = output if self.waiting else None
        return output


class _Use:
    """A saved view of an output that has a recipe."""

    def __init__(self, recipe: _Recipe, tensor: Tensor, sample: Tensor) -> None:
        self.recipe, self.chain, self.sample = recipe, recipe.chain, sample
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        self.keeps_alive: object = None
        recipe.uses.add(self)

    def get(self) -> Tensor:
        output = self.recipe.serve(self)
        _samples.require_same(self.recipe.sample_of(output), self.sample)
        return output.as_strided(*self.view)


class _State(threading.local):
    def __init__(self) -> None:
        self.newest: _Recipe | None = None
        self.kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


_state = _State()
open_blocks: list[None] = []  # of all threads: a test that is quicker than `is_saving`


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and _compat.is_only_its_memory(tensor)


def _save(tensor: Tensor) -> _Kept | _Use:
    if not _is_ordinary(tensor):
        return _Kept(tensor)
    reference = getattr(base_of(tensor).grad_fn, "output_recipe", None)
    recipe = reference and reference()
    return (recipe and recipe.use_for(tensor)) or _Kept(tensor)


def _pack(tensor: Tensor) -> _Kept | _Use:
    saved = _save(tensor)
    if isinstance(saved, _Kept) and _is_ordinary(tensor):
        _state.kept[tensor.untyped_storage().data_ptr()] = saved
    # The layer's own saved tensors come next. Its recipe then lives just as long as they do.
    saved.keeps_alive, _state.newest = _state.newest, None
    return saved


def _unpack(saved: _Kept | _Use) -> Tensor:
    return saved.get()


@functools.cache
def _hooks() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Dynamo would compile them where it has left an op, such as an LSTM, to run eagerly."""
    return torch.compiler.disable(_pack), torch.compiler.disable(_unpack)


def _is_kept(tensor: Tensor) -> bool:
    kept = _state.kept.get(tensor.untyped_storage().data_ptr())
    return kept is not None and kept.version == version_of(tensor)


def is_saving() -> bool:
    if torch.compiler.is_dynamo_compiling() or not open_blocks:
        return False
    return saved_tensor_hooks() == _hooks()


def offer_recipe(
    ctx: Any,
    output: Tensor,
    compute: Callable[..., Tensor],
    x: Tensor,
    side_input: Tensor | None,
    saves_side_input: bool = False,
) -> None:
    """From a Function that saves `x`, where `is_saving()`: compute(x[, side_input]) is `output`."""
    tensors = [x] if side_input is None else [x, side_input]
    if not (any(ctx.needs_input_grad) and all(map(_is_ordinary, [output, *tensors]))):
        return
    inputs = [_save(tensor) for tensor in tensors]
    if any(saved.chain >= _LONGEST_CHAIN for saved in inputs):
        return
    # A recipe must keep nothing more alive.
    if side_input is None or saves_side_input or inputs[1].chain or _is_kept(side_input):
        _state.newest = _Recipe(output, compute, inputs)
        ctx.output_recipe = weakref.ref(_state.newest)


def _can_act() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    if missing := _compat.missing_for_saving_memory():
        message = f"this torch has no {missing[0]}, so save_memory() saves nothing"
        warnings.warn(message, stacklevel=4)
        return False
    return not is_transformed() and saved_tensor_hooks() is None


@contextlib.contextmanager
def save_memory() -> Iterator[None]:
    """Keeps no output of this package's batch norm or LRN for backward, but computes it again.

    Wrap the forward pass in it. Outputs, gradients and running statistics have the same bits as
    without it. It holds for the calling thread, and can be nested. It does nothing inside a
    checkpoint, other hooks for saved tensors, or a `torch.func` transform.

    Example:
        >>> with torch_lrn_bn.save_memory():
        ...     loss = criterion(model(x), target)
        >>> loss.backward()
    """
    if not _can_act():
        yield
        return
    open_blocks.append(None)
    try:
        with torch.autograd.graph.saved_tensors_hooks(*_hooks()):
            yield
    finally:
        open_blocks.pop()
        _state.newest = None
