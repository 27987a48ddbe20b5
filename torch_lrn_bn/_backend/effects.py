"""What a call is known to do to memory. Whatever is not listed here may do anything."""

import enum
import operator
from collections.abc import Sequence

import torch
from torch import fx

from .._compat import is_plain_fake
from .._ops.dispatch import ops
from .._patterns import IN_PLACE_OPERATORS, METADATA, is_torchs, writes_in_place
from .values import value_of


class Effect(enum.Enum):
    FRESH = "writes nothing, and returns new memory or a number"
    VIEW = "writes nothing, and may return the memory of its first argument"
    IN_PLACE = "writes to its first argument alone, and returns it"
    UNKNOWN = "may write to, keep or return any tensor, and change any mode"


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By the name of a function of torch, torch.nn.functional or operator, or of a tensor's method.
FRESH = names(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d group_norm layer_norm
    relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid
    sigmoid tanh softplus softmax log_softmax
    add sub mul div truediv floordiv neg pow sqrt rsqrt square abs exp log sin cos floor sign
    clamp maximum minimum lerp where masked_fill lt le gt ge eq ne
    sum mean amax amin var std cat stack clone repeat roll flip
    zeros ones full empty rand randn zeros_like ones_like full_like empty_like rand_like randn_like
    new_zeros new_ones new_full new_empty size dim numel item
    """
)
DROPOUTS = names("dropout dropout1d dropout2d dropout3d")
VIEWS = DROPOUTS | names(
    """
    getitem view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    permute transpose movedim narrow chunk split unbind contiguous detach
    to type_as float double half bfloat16 pad interpolate local_response_norm
    pixel_shuffle pixel_unshuffle
    """
)
_WRITERS = FRESH | DROPOUTS | names("zero fill copy bernoulli uniform normal")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def _parts(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else (value,)


def _is_numbers(value: object) -> bool:
    return all(isinstance(part, _NUMBERS) for part in _parts(value))


def _is_plain(value: object) -> bool:
    """A tensor subclass gives torch's functions a meaning of its own."""
    return all(isinstance(part, _NUMBERS) or is_plain_fake(part) for part in _parts(value))


def name_of_call(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def effect_of(node: fx.Node) -> Effect:
    operands = [value_of(operand) for operand in node.all_input_nodes]
    if not all(map(_is_plain, operands)) or "out" in node.kwargs:
        return Effect.UNKNOWN
    if node.target is ops.lrn.default:
        return Effect.FRESH
    if not is_torchs(node):
        return Effect.UNKNOWN
    if all(_is_numbers(value) for value in (value_of(node), *operands)):
        return Effect.FRESH
    if node.target is getattr:
        return Effect.FRESH if node.args[1] in METADATA else Effect.UNKNOWN
    name = name_of_call(node)
    has_subject = bool(node.args) and isinstance(node.args[0], fx.Node)
    if writes_in_place(node):
        is_known = node.target in IN_PLACE_OPERATORS or name.removesuffix("_") in _WRITERS
        return Effect.IN_PLACE if is_known and has_subject else Effect.UNKNOWN
    if name in FRESH:
        return Effect.FRESH
    return Effect.VIEW if name in VIEWS and has_subject else Effect.UNKNOWN


def keeps_modes(node: fx.Node) -> bool:
    """Of a call with unknown effects. Those that switch a mode, such as no_grad, give no value."""
    return is_torchs(node) and (value_of(node) is not None or node.target is operator.setitem)
