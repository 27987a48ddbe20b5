"""Gives an output a recipe, where that costs less memory than it frees."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx.node import map_aggregate

from .. import _samples
from .hooks import Packed, count_as_saved, note, state, use_of
from .saved import Kept, Recipe, Use, plain

# A residual output needs the one before it. These bound the recursion and what is alive at once.
_MOST_WORK_FOR_A_NORM = 32
_MOST_WORK_FOR_A_CHEAP_OP = 8
_BLANK: Any = object()  # a tensor's place among an op's arguments

# Recipes for cheap ops live as long as their outputs, within one graph, or as their uses.
Held = weakref.WeakKeyDictionary[UntypedStorage, Recipe]


def offer_recipe(
    ctx: Any,
    output: Tensor,
    compute: Callable[..., Tensor],
    x: Tensor,
    side_input: Tensor | None,
    saves_side_input: bool = False,
) -> None:
    """From a Function that saves `x`, where `is_saving()`: compute(x[, side_input]) is `output`."""
    if not ctx.next_functions:  # it records nothing, as under no_grad, so x would not be kept
        return
    given = (output, x) if side_input is None else (output, x, side_input)
    tensors = [memory for memory in map(plain, given) if memory is not None]
    if len(tensors) < len(given):
        note("its tensors are of a subclass with ops of its own")
        return
    note("no op keeps a norm's output as the norm made it: it is cast or overwritten first")
    output, *operands = tensors
    inputs = [use_of(tensor) or Kept(tensor) for tensor in operands]
    # A recipe must keep nothing more alive.
    is_free = (
        len(inputs) == 1 or saves_side_input or inputs[1].work or operands[1] in state.kept_by_ops
    )
    if is_free and sum(saved.work for saved in inputs) < _MOST_WORK_FOR_A_NORM:
        state.newest = Recipe(output, compute, inputs)
        state.recipes[output.untyped_storage()] = weakref.ref(state.newest)


def tensors_in(arguments: object) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)  # type: ignore[type-var]
    return [value for value in found if isinstance(value, Tensor)]


@dataclass(frozen=True)
class CheapOp:
    """A pure function of a graph, whose result may get a recipe."""

    name: str
    function: Callable[..., Any]
    stays_unchanged: Sequence[bool]  # of each tensor that it is given: nothing can overwrite it
    may_be_saved: bool  # its result, by a later op

    def call(self, held: Held, *args: Any, **kwargs: Any) -> Any:
        packed: list[Packed] = []
        state.packed = packed
        try:
            result = self.function(*args, **kwargs)
        finally:
            state.packed = None
        if type(result) is Tensor and result.numel() > _samples.COUNT:
            self._offer(held, result, packed, args, kwargs)
        return result

    def _offer(
        self, held: Held, result: Tensor, packed: list[Packed], args: Any, kwargs: Mapping[str, Any]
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
                pooling = _MaxPooling(_computation(both, args, kwargs, result.device.type))
                if recipe := self._recipe(tensor, pooling.indices, operands, op_saves=True):
                    _redirect(each, tensor, recipe)
                    compute = pooling.output
        if recipe := self._recipe(result, compute, operands, op_saves=bool(packed)):
            # Letting go of what the op itself keeps would free nothing.
            storages = [tensor.untyped_storage() for _, tensor in own if plain(tensor) is not None]
            recipe.lets_go = any(each.untyped_storage() not in storages for each in operands)
            held[result.untyped_storage()] = recipe
            state.recipes[result.untyped_storage()] = weakref.ref(recipe)
            for each, tensor in own:
                _redirect(each, tensor, recipe)

    def _recipe(
        self, output: Tensor, compute: Callable[..., Tensor], operands: list[Tensor], op_saves: bool
    ) -> Recipe | None:
        inputs: list[Kept | Use] = []
        owned = transient = 0  # bytes that only it keeps alive, and that only it makes again
        for tensor, is_safe in zip(operands, self.stays_unchanged, strict=True):
            if (use := use_of(tensor, in_passing=not op_saves)) is not None:
                transient += 0 if use.recipe.is_saved else use.recipe.bytes
                inputs.append(use)
                continue
            if tensor not in state.kept_by_ops:
                if not is_safe and 16 * tensor.nbytes > output.nbytes:
                    return None
                tensor = tensor if is_safe else tensor.detach().clone()
                owned += 0 if tensor in state.kept_by_recipes else tensor.untyped_storage().nbytes()
            inputs.append(Kept(tensor))
        # What it owns is alive beside the output, for a gain only if some op saves that.
        most_owned = 3 * output.nbytes // 4 if self.may_be_saved else 0
        # The output's gradient will take as much as the transient ones, just after them.
        is_worse = owned > most_owned or transient > output.nbytes
        if is_worse or sum(saved.work for saved in inputs) >= _MOST_WORK_FOR_A_CHEAP_OP:
            return None
        for saved in inputs:
            if isinstance(saved, Kept) and saved.tensor not in state.kept_by_recipes:
                state.kept_by_recipes.add(saved)
        return Recipe(output, compute, inputs, lets_go=True, is_slow="pool" in self.name)


def _is_all_its_own(result: Tensor, operands: list[Tensor]) -> bool:
    """Whether it fills a storage that no operand shares."""
    if plain(result) is None:
        return False
    storage = result.untyped_storage()
    is_new = all(tensor.untyped_storage() is not storage for tensor in operands)
    return is_new and storage.nbytes() == result.nbytes


def _redirect(packed: Packed, tensor: Tensor, recipe: Recipe) -> None:
    """For what an op saved of its own results, before they had recipes."""
    if (use := recipe.use_for(tensor)) is not None:
        packed.source = use
        count_as_saved(recipe)


class _MaxPooling:
    """It is slow, so the call that gives the output again keeps the indices, which are due next."""

    def __init__(self, with_indices: Callable[..., Any]) -> None:
        self._with_indices = with_indices
        self._indices: Tensor | None = None

    def output(self, x: Tensor) -> Tensor:
        output, self._indices = self._with_indices(x)
        return output

    def indices(self, x: Tensor) -> Tensor:
        indices, self._indices = self._indices, None
        return self._with_indices(x)[1] if indices is None else indices


def _computation(
    function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], device: str
) -> Callable[..., Tensor]:
    """The call as a function of its tensors, which it does not hold, under the present autocast."""
    blanks = map_aggregate((args, dict(kwargs)), lambda v: _BLANK if isinstance(v, Tensor) else v)
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def compute(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        args, kwargs = map_aggregate(blanks, lambda v: next(given) if v is _BLANK else v)
        with torch.autocast(*autocast):
            return function(*args, **kwargs)

    return compute
