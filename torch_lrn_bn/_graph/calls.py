"""What a graph's node calls, and what that returns and writes to."""

import inspect
import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx

from .._ops.norm.steps import IDENTITY, Step, classify


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By the name of a function of torch, torch.nn.functional or operator, or of a tensor's method.
FRESH = names(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm
    addmm baddbmm scaled_dot_product_attention grid_sample glu normalize norm rms_norm
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d group_norm layer_norm
    relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid
    sigmoid tanh softplus softmax log_softmax
    add sub mul div truediv floordiv neg pow sqrt rsqrt square abs exp log sin cos floor sign
    erf reciprocal addcmul clamp_min clamp_max cumsum gather index_select concat
    clamp maximum minimum lerp where masked_fill lt le gt ge eq ne
    sum mean amax amin var var_mean std linalg_vector_norm cat stack clone repeat roll flip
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
# Through what these give, a tensor can be written to where autograd does not see it.
REVEALING = names("data data_ptr numpy storage untyped_storage set_ __dlpack__ __array__")
# A norm's output has these in common with its input.
METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")
IN_PLACE_OPERATORS = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
] + [operator.setitem]
_OWN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"),
    *("_operator", "builtins", "math"),
)
# From torch 2.14 on, Dynamo records `x.T` and its like as these, and no longer as `getattr`.
_TRANSPOSES = [getattr(torch.ops.aten, name) for name in ("numpy_T", "mT", "matrix_H", "mH")]


def name_of_call(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def function_of(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if callable(node.target) else None


def step_of(node: fx.Node) -> Step | None:
    return classify(function_of(node), node.args, node.kwargs)


def reads_metadata(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target) in METADATA


def is_torchs(node: fx.Node) -> bool:
    """Whether it calls one of torch's or Python's own functions, whose name tells if it writes."""
    if node.op == "call_method":
        return hasattr(Tensor, str(node.target)) and node.target not in ("__call__", "backward")
    if node.target in _TRANSPOSES:
        return True
    is_function = inspect.isfunction(node.target) or inspect.isbuiltin(node.target)
    return node.op == "call_function" and is_function and node.target.__module__ in _OWN_MODULES


def writes_in_place(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    if (step := step_of(node)) is not None:
        return step.in_place and step is not IDENTITY
    name = name_of_call(node)
    return (
        node.target in IN_PLACE_OPERATORS
        or name.endswith("_")
        or node.kwargs.get("inplace", False) is not False
        or _is_positionally_in_place(node)
        or "out" in node.kwargs
    )


def _is_positionally_in_place(node: fx.Node) -> bool:
    """As torch's modules call its functions."""
    if not inspect.isfunction(node.target):
        return False
    given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    return given.get("inplace", False) is not False
