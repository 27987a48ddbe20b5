"""What Dynamo's example values tell about a graph's tensors: shapes, layouts and aliases."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._compat import is_plain_fake
from .._patterns import is_torchs, writes_in_place

_RESHAPING = (
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
)


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def tensor_of(node: Any) -> Any:
    """The example of an ordinary tensor, or None."""
    value = value_of(node)
    is_ordinary = is_plain_fake(value) and value.layout == torch.strided
    return value if is_ordinary and not node.meta.get("is_reshaped") else None


def forget_reshaped_examples(graph: fx.Graph) -> None:
    """An example shows its tensor as it ends up, which then says nothing of earlier nodes."""
    reshaped = {
        id(value_of(source))
        for node in graph.nodes
        if getattr(node.target, "__name__", node.target) in _RESHAPING
        for source in node.all_input_nodes[:1]
    }
    for node in graph.nodes:
        node.meta["is_reshaped"] = id(value_of(node)) in reshaped


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Of sizes that may be symbolic. Where they are equal, Dynamo makes that a guard."""
    return len(first) == len(second) and all(
        guard_or_false(a == b) for a, b in zip(first, second, strict=True)
    )


def have_one_layout(first: Tensor, second: Tensor) -> bool:
    axes = [axis for axis, size in enumerate(first.shape) if not guard_or_false(size <= 1)]
    return are_equal(*([tensor.stride(axis) for axis in axes] for tensor in (first, second)))


def storages(nodes: Iterable[Any]) -> set[Any]:
    """A list of tensors counts with all of them."""
    found: set[Any] = set()
    for value in map(value_of, nodes):
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Tensor) and item.layout == torch.strided:
                found.add(torch.func.debug_unwrap(item).untyped_storage())
    return found


def is_plain_call(node: fx.Node) -> bool:
    """Whether all that it does shows in the graph. A change of grad mode, for one, has no value."""
    if node.op in ("placeholder", "get_attr") or node.meta.get("torch_lrn_bn"):
        return True
    has_effect = value_of(node) is not None or node.target is operator.setitem
    # After `set_`, the example of a view no longer tells what a write to it had reached.
    is_hidden = writes_in_place(node) and any(
        n.meta.get("is_reshaped") for n in node.all_input_nodes
    )
    return has_effect and is_torchs(node) and not is_hidden


def written_by(node: fx.Node) -> set[Any]:
    if not is_plain_call(node):
        return storages(node.all_input_nodes)
    if not writes_in_place(node):
        return set()
    targets: list[fx.Node] = []
    fx.map_arg((node.args[:1], node.kwargs.get("input"), node.kwargs.get("out")), targets.append)
    return storages(targets)


class Aliases:
    def __init__(self, graph: fx.Graph) -> None:
        self.inputs = storages(n for n in graph.nodes if n.op in ("placeholder", "get_attr"))
        # The output node counts as a write, since whoever gets the result may make one.
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._last_write = {s: self._order[n] for n in graph.nodes for s in written_by(n)}

    def stays_unchanged(self, value: Any, after: fx.Node) -> bool:
        """Whether nothing can overwrite it between that node and the backward pass."""
        now = self._order[after]
        return all(
            storage not in self.inputs and self._last_write.get(storage, -1) <= now
            for storage in storages([value])
        )
