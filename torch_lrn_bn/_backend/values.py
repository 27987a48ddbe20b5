"""What Dynamo's example values tell about a graph's tensors: their shapes and layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._compat import is_plain_fake
from .._graph.calls import name_of_call

_RESHAPING = (
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
)
_LARGEST = 1e300  # a guard cannot name infinity


def value_of(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_strided(node: object) -> bool:
    value = value_of(node)
    return is_plain_fake(value) and value.layout == torch.strided


def tensor_of(node: Any) -> Any:
    """The example of an ordinary tensor, or None."""
    return value_of(node) if is_strided(node) and not node.meta.get("is_reshaped") else None


def forget_reshaped_examples(graph: fx.Graph) -> None:
    """An example shows its tensor as it ends up, which then says nothing of earlier nodes."""
    identities: dict[int, int] = {}  # a real dropout may return its input; its example does not
    tensor_ids: dict[fx.Node, int] = {}
    for node in graph.nodes:
        own = id(value_of(node))
        if "dropout" in name_of_call(node) and node.all_input_nodes:
            identities[own] = tensor_ids[node.all_input_nodes[0]]
        tensor_ids[node] = identities.get(own, own)
    reshaped = {
        tensor_ids[source]
        for node in graph.nodes
        if name_of_call(node) in _RESHAPING
        for source in node.all_input_nodes[:1]
    }
    for node, tensor_id in tensor_ids.items():
        if tensor_id in reshaped:
            node.meta["is_reshaped"] = True


def are_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Of sizes that may be symbolic. Where they are equal, Dynamo makes that a guard."""
    return len(first) == len(second) and all(
        guard_or_false(a == b) for a, b in zip(first, second, strict=True)
    )


def lies_along(vector: Tensor, x: Tensor, axis: int) -> bool:
    """Whether it is on x's device, and broadcasts along every axis of x but that one."""
    shape = [x.shape[axis] if other == axis else 1 for other in range(x.dim())]
    spans = x.dim() - axis <= vector.dim() <= x.dim()
    return spans and vector.device == x.device and are_equal(vector.shape, shape[-vector.dim() :])


def have_one_layout(first: Tensor, second: Tensor) -> bool:
    axes = [axis for axis, size in enumerate(first.shape) if not guard_or_false(size <= 1)]
    return are_equal(*([tensor.stride(axis) for axis in axes] for tensor in (first, second)))


def is_finite(number: object) -> bool:
    """Of a constant or a symbolic number. A tensor's value is not known."""
    value = value_of(number)
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return False
    return guard_or_false(value < _LARGEST) and guard_or_false(value > -_LARGEST)


def fits_both_layouts(example: Tensor) -> bool:
    """The strides of such an example need not be those of the real tensor."""
    spatial_ones = [guard_or_false(size == 1) for size in example.shape[2:]]
    return len(spatial_ones) >= 2 and (guard_or_false(example.shape[1] == 1) or all(spatial_ones))
