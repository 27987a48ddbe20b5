"""The calls that give the same values in either layout. A test holds each against float64."""

import operator

from torch import Tensor, fx

from .._graph.calls import is_torchs, name_of_call, names, reads_metadata, step_of, writes_in_place
from .._ops.norm.steps import IDENTITY
from .convolutions import is_right_in_channels_last
from .effects import Effect, effect_of
from .values import tensor_of, value_of

# The fuser's marks on its nodes.
HANDS_ON_LAYOUT = "torch_lrn_bn.hands_on_layout"  # a kernel's call, or a copy
ONLY_LAYS_OUT = "torch_lrn_bn.only_lays_out"  # as torch's norm would return it
KEEPS_ITS_OUTPUT = "torch_lrn_bn.keeps_its_output"  # as the activation that it has fused would

CONVOLUTIONS = names("conv2d conv3d conv_transpose2d conv_transpose3d")
_ELEMENTWISE = names(
    """
    relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid
    sigmoid tanh softplus add sub mul div truediv neg iadd isub imul itruediv clamp
    """
)
_FRESH = CONVOLUTIONS | names(
    """
    avg_pool2d avg_pool3d max_pool2d max_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
    cat mean pad interpolate pixel_shuffle
    """
)
_CASTS = names("to type_as float half bfloat16")
_CHANNEL_DROPOUTS = names("dropout2d dropout3d")  # which draw one number a channel
_MAKERS = names("new_empty new_zeros new_ones new_full")


def ignores_values(node: fx.Node) -> bool:
    """Whether it reads no more of a tensor than its shape, dtype and device."""
    return reads_metadata(node) or (node.op == "call_method" and node.target in _MAKERS)


def is_convolution(node: fx.Node) -> bool:
    return name_of_call(node) in CONVOLUTIONS and is_torchs(node)


def is_idle_in_a_region(node: fx.Node) -> bool:
    """It only gives a tensor the layout that eager mode has."""
    return ONLY_LAYS_OUT in node.meta or node.target == "contiguous"


def backward_reads_output(node: fx.Node) -> bool:
    name = name_of_call(node).removesuffix("_")
    is_in_place = name in ("leaky_relu", "elu", "selu", "celu") and writes_in_place(node)
    keeps = KEEPS_ITS_OUTPUT in node.meta or is_in_place or name in ("relu", "sigmoid", "tanh")
    return keeps and (result := tensor_of(node)) is not None and result.requires_grad


def is_a_part(node: fx.Node) -> bool:
    return node.target is operator.getitem or name_of_call(node) in ("chunk", "split")


def effect_in_either_layout(node: fx.Node) -> Effect:
    """`UNKNOWN` for a call that may show its operands' layout, or is not known to be right."""
    if ONLY_LAYS_OUT in node.meta:
        return Effect.VIEW
    if HANDS_ON_LAYOUT in node.meta:
        return Effect.FRESH
    if not node.op.startswith("call_") or (effect := effect_of(node)) is Effect.UNKNOWN:
        return Effect.UNKNOWN
    name, subject, result = (
        name_of_call(node),
        tensor_of(node.args and node.args[0]),
        tensor_of(node),
    )
    if is_a_part(node):
        is_listed = _keeps_its_axes(node)
    elif result is None or not result.is_floating_point() or "memory_format" in node.kwargs:
        is_listed = False
    elif name in _FRESH:
        is_listed, effect = _has_usual_arguments(node, name, result.dim()), Effect.FRESH
    elif name in _CASTS:
        is_listed = result.device == subject.device
        effect = effect if result.dtype == subject.dtype else Effect.FRESH
    elif name == "contiguous":
        is_listed = subject.is_contiguous()
    elif step_of(node) is IDENTITY:
        is_listed, effect = True, Effect.VIEW
    elif name in _CHANNEL_DROPOUTS:
        is_listed = subject.dim() == int(name[-2]) + 2
    else:
        is_listed = name.removesuffix("_") in _ELEMENTWISE
    return effect if is_listed else Effect.UNKNOWN


def _has_usual_arguments(node: fx.Node, name: str, rank: int) -> bool:
    if name in CONVOLUTIONS:
        return is_right_in_channels_last(node)
    if name == "interpolate":
        # Where the size stays or doubles, only the contiguous kernel heeds a factor such as 1.01.
        given = node.kwargs.get("scale_factor", node.args[2] if node.args[2:] else None) or 1
        factors = given if isinstance(given, list | tuple) else [given]
        return all(isinstance(f, int | float) and (f < 1 or f == int(f)) for f in factors)
    axes = 2 if name == "pixel_shuffle" else int(name[-2]) if "pool" in name else rank - 2
    return rank == axes + 2


def _keeps_its_axes(node: fx.Node) -> bool:
    if node.target is not operator.getitem or not isinstance(value_of(node.args[0]), Tensor):
        return True
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(part is ... or isinstance(part, slice) for part in index)
