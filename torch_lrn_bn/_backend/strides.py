"""Marks the values whose examples may not have the strides that eager mode gives them.

Given channels last, a few of torch's fake kernels return another layout than the real ones do.
All that is computed from such a result is traced in the wrong layout too.
"""

from torch import Tensor, fx

from .._graph.calls import name_of_call, names
from ..nn._layouts import group_norm_returns_channels_last, suggests_channels_last
from .values import tensor_of, value_of

UNKNOWN_STRIDES = "torch_lrn_bn.unknown_strides"
_MISTRACED = names(
    """
    roll channel_shuffle native_channel_shuffle max_unpool2d max_unpool3d rrelu log_sigmoid
    """
)


def has_unknown_strides(node: object) -> bool:
    return isinstance(node, fx.Node) and node.meta.get(UNKNOWN_STRIDES, False)


def mark_unknown_strides(module: fx.GraphModule, of_inputs: bool = False) -> bool:
    """Also in the bodies of checkpoints and the like. Returns whether that reaches an output."""
    for node in module.graph.nodes:
        is_unknown = of_inputs and node.op == "placeholder"
        is_unknown |= any(map(has_unknown_strides, node.all_input_nodes)) or _is_mistraced(node)
        for source in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(body := getattr(module, str(source.target), None), fx.GraphModule):
                is_unknown |= mark_unknown_strides(body, is_unknown)
        node.meta[UNKNOWN_STRIDES] = is_unknown
    return has_unknown_strides(module.graph.output_node())


def _is_mistraced(node: fx.Node) -> bool:
    name = name_of_call(node)
    if not node.op.startswith("call_") or name not in (*_MISTRACED, "group_norm", "pad"):
        return False
    x, result = tensor_of(node.all_input_nodes[0]), value_of(node)
    if x is None or not isinstance(result, Tensor) or not suggests_channels_last(x):
        return False
    if name == "group_norm":  # in torch 2.14
        return group_norm_returns_channels_last(x) != suggests_channels_last(result)
    return name != "pad" or (x.dim() == 5 and not suggests_channels_last(result))
