"""Gives an output a recipe, where that costs less memory than it frees."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx.node import map_aggregate

from .hooks import Packed, note, state, use_of, watched
from .kept import Borrowed, Holder, Kept, KeptMemory, is_kept, plain
from .recipes import Recipe, Use

# A residual output needs the one before it. These bound the recursion and what is alive at once.
_MOST_WORK_FOR_A_NORM = 32
_MOST_WORK_FOR_A_CHEAP_OP = 8
NO_GRADIENT = "its norms need no gradient, so backward keeps nothing of theirs"
_FEWEST_ELEMENTS = 257  # of a cheap op's result
_BLANK: Any = object()  # a tensor's place among an op's arguments

# Recipes for cheap ops live as long as their outputs, within one graph, or as their uses.
Held = weakref.WeakKeyDictionary[UntypedStorage, Recipe]


def offer_recipe(
    edges: Sequence[object],
    output: Tensor,
    compute: Callable[..., Tensor],
    x: Tensor,
    side_input: Tensor | None,
    saves_side_input: bool = False,
) -> None:
    """From a Function that saves `x`, where `is_saving()`: compute(x[, side_input]) is `output`.

    `edges` are its `next_functions`.
    """
    if not edges:  # it records nothing, as under no_grad, so x would not be kept
        note(NO_GRADIENT)
        return
    given = (output, x) if side_input is None else (output, x, side_input)
    tensors = [memory for memory in map(plain, given) if memory is not None]
    if len(tensors) < len(given):
        note("its tensors are of a subclass with ops of its own")
        return
    note("no op keeps a norm's output as the norm made it: it is cast or overwritten first")
    output, *operands = tensors
    uses = [use_of(tensor) for tensor in operands]
    borrows = side_input is not None and not saves_side_input
    if borrows and not (uses[1] or is_kept(operands[1], Holder.OP)):
        return  # a recipe must keep nothing more alive
    if sum(use.work for use in uses if use) < _MOST_WORK_FOR_A_NORM:
        is_safe = (True, state.is_proved or not borrows)
        inputs = list(map(_input, uses, operands, is_safe))
        borrowed = None if state.is_proved else inputs[1:] if borrows else []
        state.newest = Recipe(output, compute, inputs, borrowed)
        state.recipes[output.untyped_storage()] = weakref.ref(state.newest)


def _input(use: Use | None, tensor: Tensor, is_safe: bool) -> KeptMemory | Use:
    return use or (KeptMemory(tensor, Holder.OTHER) if is_safe else Borrowed(tensor))


def tensors_in(arguments: object) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)  # type: ignore[type-var]
    return [value for value in found if isinstance(value, Tensor)]


@dataclass(frozen=True)
class CheapOp:
    """A pure function of a graph, whose result may get a recipe."""

    name: str
    function: Callable[..., Tensor]
    stays_unchanged: Sequence[bool]  # of each tensor that it is given: nothing can overwrite it
    result_stays_unchanged: bool
    may_be_saved: bool  # its result, by a later op

    def as_function(self) -> Callable[..., object]:
        """A graph can call a function, but no method of an object."""

        def cheap_op(held: Held, *args: object, **kwargs: object) -> object:
            packed = state.packed = list[Packed]()
            try:
                result = self.function(*args, **kwargs)
            finally:
                state.packed = None
            if type(result) is Tensor and result.numel() >= _FEWEST_ELEMENTS:
                self._offer(held, result, packed, args, kwargs)
            return result

        return cheap_op

    def _offer(
        self,
        held: Held,
        result: Tensor,
        packed: list[Packed],
        args: object,
        kwargs: Mapping[str, object],
    ) -> None:
        tensors = [plain(tensor) for tensor in tensors_in((args, kwargs))]
        operands = [tensor for tensor in tensors if tensor is not None]
        if len(operands) != len(self.stays_unchanged) or not _is_all_its_own(result, operands):
            return
        own = [(each, each.source.tensor) for each in packed if isinstance(each.source, Kept)]
        compute = _computation(self.function, args, kwargs, result.device.type)
        for each, tensor in own if self.name.startswith("max_pool") else ():
            if tensor.dtype == torch.int64 and tensor.shape == result.shape:
                both = getattr(torch.nn.functional, f"{self.name}_with_indices")
                with_indices = _computation(both, args, kwargs, result.device.type)
                pooling = _MaxPooling(with_indices, result.dtype)
                if recipe := self._recipe(tensor, pooling.indices, operands, op_saves=True):
                    _redirect(each, tensor, recipe, tensor.untyped_storage())
                    compute = pooling.output
        if recipe := self._recipe(result, compute, operands, op_saves=bool(packed)):
            # Letting go of what the op itself keeps would free nothing.
            storages = [tensor.untyped_storage() for _, tensor in own if plain(tensor) is not None]
            recipe.lets_go = any(each.untyped_storage() not in storages for each in operands)
            held[result.untyped_storage()] = recipe
            state.recipes[result.untyped_storage()] = weakref.ref(recipe)
            for each, tensor in own:
                _redirect(each, tensor, recipe, result.untyped_storage())

    def _recipe(
        self, output: Tensor, compute: Callable[..., Tensor], operands: list[Tensor], op_saves: bool
    ) -> Recipe | None:
        inputs: list[KeptMemory | Use] = []
        borrowed: list[KeptMemory | Use] = []
        owned = transient = 0  # bytes that only it keeps alive, and that only it makes again
        for tensor, is_safe in zip(operands, self.stays_unchanged, strict=True):
            if (use := use_of(tensor, in_passing=not op_saves)) is not None:
                transient += 0 if use.recipe.share.is_saved else use.recipe.share.bytes
            elif not is_safe and 16 * _span(tensor) * tensor.itemsize <= output.nbytes:
                tensor, is_safe = _copy(tensor), True
                owned += tensor.untyped_storage().nbytes()
            elif not is_kept(tensor, Holder.OP):
                if not is_safe:
                    return None
                owned += 0 if is_kept(tensor, Holder.RECIPE) else tensor.untyped_storage().nbytes()
            inputs.append(_input(use, tensor, is_safe))
            borrowed += [] if is_safe else inputs[-1:]
        # What it owns is alive beside the output, for a gain only if some op saves that.
        most_owned = 3 * output.nbytes // 4 if self.may_be_saved else 0
        # The output's gradient will take as much as the transient ones, just after them.
        is_worse = owned > most_owned or transient > output.nbytes
        if is_worse or sum(saved.work for saved in inputs) >= _MOST_WORK_FOR_A_CHEAP_OP:
            return None
        for saved in inputs:
            if isinstance(saved, KeptMemory):
                saved.holder = Holder.RECIPE
        is_proved = self.result_stays_unchanged and not borrowed
        return Recipe(
            output, compute, inputs, None if is_proved else borrowed, True, "pool" in self.name
        )


def _span(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which choose torch's kernel and so its rounding."""
    memory = tensor.detach().as_strided((_span(tensor),), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def _is_all_its_own(result: Tensor, operands: list[Tensor]) -> bool:
    """Whether it fills a storage that no operand shares."""
    if plain(result) is None:
        return False
    storage = result.untyped_storage()
    is_new = all(tensor.untyped_storage() is not storage for tensor in operands)
    return is_new and storage.nbytes() == result.nbytes


def _redirect(packed: Packed, tensor: Tensor, recipe: Recipe, storage: UntypedStorage) -> None:
    """For what an op saved of its own results, before they had recipes."""
    is_output = plain(tensor) is not None and tensor.untyped_storage() is storage
    if is_output and (use := watched(recipe.use_for(tensor))) is not None:
        packed.source = use
        recipe.share.join(state.tallies)
        for tally in state.tallies:
            tally.kept -= tensor.nbytes


class _MaxPooling:
    """It is slow, so the call that gives the output again keeps the indices, which are due next."""

    def __init__(self, with_indices: Callable[..., Tensor], dtype: torch.dtype) -> None:
        # Autocast widens the input of some of torch's poolings, but not of their twins here.
        self._with_indices = lambda x: with_indices(x.to(dtype))
        self._indices: Tensor | None = None

    def output(self, x: Tensor) -> Tensor:
        output, self._indices = self._with_indices(x)
        return output

    def indices(self, x: Tensor) -> Tensor:
        indices, self._indices = self._indices, None
        return self._with_indices(x)[1] if indices is None else indices


def _computation(
    function: Callable[..., Tensor], args: Any, kwargs: Any, device: str
) -> Callable[..., Tensor]:
    """The call as a function of its tensors, which it does not hold, under the present autocast."""
    blanks: Any = map_aggregate((args, kwargs), lambda v: _BLANK if isinstance(v, Tensor) else v)
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def compute(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        args, kwargs = map_aggregate(blanks, lambda v: next(given) if v is _BLANK else v)
        with torch.autocast(*autocast):
            return function(*args, **kwargs)

    return compute
