"""The second pass: where nothing can tell a layout or dtype, so that a norm may keep its own."""

from torch import fx

from .._graph.calls import function_of, name_of_call, names, reads_metadata, step_of
from .._graph.kinds import BY_FUNCTION
from .._ops.norm.call import run_in_graph
from .effects import Effect, effect_of
from .values import fits_both_layouts, tensor_of

_CONVOLUTIONS = names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
# Given another layout, these give the same values, but may hand that layout on.
_INDIFFERENT = _CONVOLUTIONS | names(
    """
    add sub mul div truediv neg cat sigmoid tanh elu mish hardsigmoid pad interpolate mean sum
    avg_pool2d avg_pool3d max_pool2d max_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
    """
)


def _is_convolution_of(node: fx.Node, user: fx.Node) -> bool:
    is_known = name_of_call(user) in _CONVOLUTIONS and effect_of(user) is Effect.FRESH
    return is_known and user.args[:1] == (node,) and node not in user.args[1:]


def _is_channels_last(node: fx.Node) -> bool:
    example = tensor_of(node)
    if example is None or example.dim() < 4 or fits_both_layouts(example):
        return False
    return example.movedim(1, -1).is_contiguous()


def _is_indifferent(node: fx.Node) -> bool:
    if node.target is run_in_graph or function_of(node) in BY_FUNCTION:
        return tensor_of(node) is not None
    is_listed = step_of(node) is not None or name_of_call(node) in _INDIFFERENT
    return is_listed and effect_of(node) is not Effect.UNKNOWN


def with_unseen_layout(graph: fx.Graph) -> set[fx.Node]:
    """The values that could be channels last: all that comes of them ends in a convolution whose
    result is that already."""
    unseen: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "output" and all(
            reads_metadata(user)
            or (_is_convolution_of(node, user) and _is_channels_last(user))
            or (user in unseen and _is_indifferent(user))
            for user in node.users
        ):
            unseen.add(node)
    return unseen


def is_only_cast_to(node: fx.Node, dtype: object) -> bool:
    """Whether its one user is a convolution that autocast runs in that dtype."""
    users = list(node.users)
    if len(users) != 1 or not _is_convolution_of(node, users[0]):
        return False
    return (result := tensor_of(users[0])) is not None and result.dtype == dtype
