"""`save_memory`: what saves one of this package's outputs gets a recipe for it instead.

The recipe hangs on the output's `grad_fn`, so views find it through their base, and an output that
has since been written to has either another `grad_fn` or another version.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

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
        self.address = output.untyped_storage().data_ptr()
        self.uses: weakref.WeakSet[_Use] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[_Use] = weakref.WeakSet()
        self.output: Tensor | None = None

    def describes(self, tensor: Tensor) -> bool:
        return (
            version_of(tensor) == self.version
            and tensor.dtype == self.dtype
            and tensor.untyped_storage().data_ptr() == self.address
        )

    def serve(self, use: "_Use") -> Tensor:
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

    def __init__(self, recipe: _Recipe, tensor: Tensor) -> None:
        self.recipe, self.chain = recipe, recipe.chain
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        self.keeps_alive: object = None
        recipe.uses.add(self)

    def get(self) -> Tensor:
        return self.recipe.serve(self).as_strided(*self.view)


class _State(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.newest: _Recipe | None = None
        self.kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


_state = _State()


def _recipe_of(tensor: Tensor) -> _Recipe | None:
    reference = getattr(base_of(tensor).grad_fn, "output_recipe", None)
    recipe = reference and reference()
    return recipe if recipe is not None and recipe.describes(tensor) else None


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _save(tensor: Tensor) -> _Kept | _Use:
    recipe = _recipe_of(tensor) if _is_ordinary(tensor) else None
    return _Kept(tensor) if recipe is None else _Use(recipe, tensor)


def _pack(tensor: Tensor) -> _Kept | _Use:
    saved = _save(tensor)
    if isinstance(saved, _Kept) and _is_ordinary(tensor):
        _state.kept[tensor.untyped_storage().data_ptr()] = saved
    # The layer's own saved tensors come next. Its recipe then lives just as long as they do.
    saved.keeps_alive, _state.newest = _state.newest, None
    return saved


def _unpack(saved: _Kept | _Use) -> Tensor:
    return saved.get()


def _is_free(tensor: Tensor, is_saved: bool) -> bool:
    """Whether a recipe can have it without keeping anything more alive."""
    if not _is_ordinary(tensor):
        return False
    if (recipe := _recipe_of(tensor)) is not None:
        return recipe.chain < _LONGEST_CHAIN
    kept = _state.kept.get(tensor.untyped_storage().data_ptr())
    return is_saved or (kept is not None and kept.version == version_of(tensor))


def is_saving() -> bool:
    if torch.compiler.is_dynamo_compiling() or _state.depth == 0:
        return False
    return saved_tensor_hooks() == (_pack, _unpack)


def offer_recipe(
    ctx: Any,
    output: Tensor,
    compute: Callable[..., Tensor],
    x: Tensor,
    side_input: Tensor | None,
    saves_side_input: bool = False,
) -> None:
    """From a Function that saves `x`, where `is_saving()`: compute(x[, side_input]) is `output`."""
    if not (_is_ordinary(x) and _is_ordinary(output) and any(ctx.needs_input_grad)):
        return
    if (recipe := _recipe_of(x)) is not None and recipe.chain >= _LONGEST_CHAIN:
        return
    if side_input is None or _is_free(side_input, saves_side_input):
        inputs = [_save(tensor) for tensor in (x, side_input) if tensor is not None]
        _state.newest = _Recipe(output, compute, inputs)
        ctx.output_recipe = weakref.ref(_state.newest)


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
    if torch.compiler.is_dynamo_compiling() or is_transformed() or saved_tensor_hooks() is not None:
        yield
        return
    _state.depth += 1
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _state.depth -= 1
        _state.newest = None
