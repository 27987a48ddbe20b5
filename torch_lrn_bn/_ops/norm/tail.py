"""What follows a norm in the same call, and what backward then has to keep."""

from typing import NamedTuple

from torch import Tensor

from ..activations import DEFAULT_SLOPE, MASKS, NO_ACTIVATION

# Whether backward reads the activation's derivative from the output, which the model must then
# not overwrite. They are plain numbers, which a graph can hold.
NEVER, IF_THAT_FREES_MEMORY, ALWAYS = range(3)


class Tail(NamedTuple):
    side_input: Tensor | None = None
    slopes: Tensor | None = None  # PReLU's, in place of `negative_slope`
    activation: int = NO_ACTIVATION
    negative_slope: float = DEFAULT_SLOPE
    reads_output: int = NEVER


NO_TAIL = Tail()


def own_tail(
    side_input: Tensor | None, slopes: Tensor | None, activation: int, negative_slope: float
) -> Tail:
    """Of this package's own functions and layers, which keep y only to free a side input."""
    reads_output = IF_THAT_FREES_MEMORY if side_input is not None and activation in MASKS else NEVER
    return Tail(side_input, slopes, activation, negative_slope, reads_output)


def backward_keeps(tail: Tail, needs_x: bool) -> tuple[bool, bool, bool]:
    """Whether it keeps x, the side input and the output. `needs_x` is for the norm's own sake.

    The next layer usually keeps the output anyway, so that is best where it frees another tensor.
    """
    side_input, _, activation, _, when = tail
    reads_output = when == ALWAYS or (when != NEVER and (side_input is not None or not needs_x))
    recomputes = activation != NO_ACTIVATION and not reads_output
    return needs_x or recomputes, recomputes and side_input is not None, reads_output
