"""A norm offers a recipe for its output. Where no plan decides, it is taken if it frees memory."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .hooks import RECIPE, Offer, note, state, use_of
from .kept import Borrowed, Holder, KeptMemory, is_kept, plain
from .recipes import Recipe, Sighting

# A residual output needs the one before it. This bounds the recursion and what is alive at once.
_MOST_WORK = 32
NO_GRADIENT = "its norms need no gradient, so backward keeps nothing of theirs"
_FROZEN = "its norms are frozen, and keep no input to compute their outputs from"


def offer_recipe(
    node: Any,
    output: Tensor,
    compute: Callable[..., Tensor],
    x: Tensor,
    side_input: Tensor | None = None,
    saves: tuple[bool, bool] = (True, False),
) -> None:
    """From a Function, where `is_saving()`: compute(x[, side_input]) is `output`.

    `node` is its context, and `saves` says whether it saves x and the side input.
    """
    if not node.next_functions:  # it records nothing, as under no_grad, so x would not be kept
        note(NO_GRADIENT)
        return
    given = (x,) if side_input is None else (x, side_input)
    saves_x, saves_side_input = saves
    note(
        "no op keeps a norm's output as the norm made it: it is cast or overwritten first"
        if saves_x
        else _FROZEN
    )
    if state.listener is not None and state.listener.takes_offers:
        state.listener.offer = Offer(compute, given)
        return
    if not saves_x:
        return
    tensors = [memory for memory in map(plain, (output, *given)) if memory is not None]
    if len(tensors) <= len(given):
        note("its tensors are of a subclass with ops of its own")
        return
    output, x, *sides = tensors
    uses = [use_of(tensor) for tensor in (x, *sides)]
    borrows = bool(sides) and not saves_side_input
    if borrows and not (uses[1] or is_kept(sides[0], Holder.OP)):
        return  # a recipe must keep nothing more alive
    if sum(use.work for use in uses if use) < _MOST_WORK:
        inputs = [uses[0] or KeptMemory(x, Holder.OTHER)]
        for use, side in zip(uses[1:], sides, strict=True):
            inputs.append(use or (Borrowed(side) if borrows else KeptMemory(side, Holder.OTHER)))
        state.newest = Recipe(output, compute, inputs, inputs[1:] if borrows else [])
        state.recipes[output.untyped_storage()] = weakref.ref(state.newest)
        state.newest.original = Sighting(output, output.numel())
        node.metadata[RECIPE] = weakref.ref(state.newest)
