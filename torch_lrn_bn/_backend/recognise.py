"""The first pass: recognises the norms in Dynamo's graph. Each becomes a `NormCall` of nodes."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._graph.calls import function_of, step_of
from .._graph.kinds import BY_FUNCTION, KINDS, OVER_CHANNELS, Kind
from .._ops.batch_norm import BatchNorm
from .._ops.dispatch import ops
from .._ops.norm.call import from_plain_tuples, run_in_graph
from .._ops.norm.kind import NormCall
from .._ops.norm.tail import NO_TAIL
from .found import ALREADY_OURS, Found, FoundLrn, FoundNorm, missing_kernel
from .spellings import find_spellings
from .values import are_equal, forget_reshaped_examples, is_finite, lies_along, tensor_of, value_of

_OWN_OPS = [getattr(ops, kind.ops[0]).default for kind in KINDS]
_OWN_OPS += [kind.op for kind in OVER_CHANNELS]
_PRODUCTS = (operator.mul, torch.mul, Tensor.mul)


def recognise(graph: fx.Graph) -> dict[fx.Node, Found]:
    forget_reshaped_examples(graph)
    spelled, taken = find_spellings(graph)
    found = {n: spelled.get(n) or (None if n in taken else _find(n)) for n in graph.nodes}
    return {node: each for node, each in found.items() if each is not None}


def named_arguments(node: Any) -> dict[str, Any]:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _find(node: fx.Node) -> Found | None:
    if node.target in _OWN_OPS:
        return ALREADY_OURS
    if node.target is run_in_graph:
        is_ordinary = tensor_of(node) is not None
        return FoundNorm(from_plain_tuples(*node.args)) if is_ordinary else missing_kernel(None)
    if kind := BY_FUNCTION.get(node.target):
        return _torchs(node, kind)
    if node.target in (torch.batch_norm, torch.group_norm, torch.instance_norm):
        return "only the calls of torch.nn.functional are rewritten"
    step = step_of(node)
    return _frozen(node) if step is not None and step.name == "add" else None


def _torchs(node: fx.Node, kind: Kind) -> Found:
    a = named_arguments(node)
    x = tensor_of(a["input"])
    if reason := missing_kernel(x) or missing_kernel(tensor_of(node)):
        return reason
    if kind.norm_of is None:
        lrn = FoundLrn(a.pop("input"), tuple(a.values()))
        is_usual = all(map(is_finite, lrn.options)) and x.dim() >= 3
        return lrn if is_usual else "its arguments are unusual"
    if reason := _unusual_vectors(a, x):
        return reason
    # Whether these run or raise is torch's to say.
    if x.dim() < 2 or guard_or_false(x.numel() == 0):
        return "its input is empty or has no channels"
    norm = kind.norm_of(a)
    are_finite = is_finite(a["eps"]) and is_finite(a.get("momentum", 0))
    if norm is None or not (are_finite and guard_or_false(value_of(a["eps"]) >= 0)):
        return "its arguments are unusual"
    return FoundNorm(NormCall(a["input"], a["weight"], a["bias"], norm, NO_TAIL), kind=kind)


def _unusual_vectors(arguments: dict[str, Any], x: Tensor) -> str | None:
    """torch takes vectors of one dtype: the input's, or float32 beside 16 bits."""
    dtypes = set()
    for name in ("weight", "bias", "running_mean", "running_var"):
        if arguments.get(name) is None:
            continue
        vector = tensor_of(arguments[name])
        if vector is None or vector.dim() != 1 or vector.device != x.device:
            return f"there is no kernel for its {name}"
        if name.startswith("running") and (vector.requires_grad or not vector.is_contiguous()):
            return f"its {name} is no plain buffer"
        dtypes.add(vector.dtype)
    fits = dtypes <= {x.dtype} or (dtypes == {torch.float32} and x.dtype.itemsize == 2)
    return None if fits else "its input and its vectors have dtypes that do not go together"


def counting_before(node: fx.Node) -> fx.Node | None:
    """The `num_batches_tracked.add_(1)` of torch's layer, if the kernel can do it as well."""
    add = node.prev
    if node.target is not F.batch_norm or add.target != "add_" or add.users or add.kwargs:
        return None
    a, (batches, step) = named_arguments(node), add.args
    x, counter = tensor_of(a["input"]), tensor_of(batches)
    fits = (
        a["training"]
        and a["running_mean"] is not None
        and type(step) is int
        and step == 1
        and counter is not None
        and (counter.shape, counter.dtype, counter.device) == ((), torch.int64, x.device)
        and len(add.all_input_nodes[0].users) == 1
        and guard_or_false(x.numel() != 0)  # which the kernel would not count
    )
    return add if fits else None


def _is_fixed_vector(node: object, result: Tensor) -> bool:
    vector = tensor_of(node)
    if vector is None or vector.requires_grad:
        return False
    return lies_along(vector, result, 1) and vector.dtype == result.dtype


def _frozen(add: fx.Node) -> FoundNorm | None:
    """x * vector + vector, with the operands in any order."""
    result = tensor_of(add)
    if missing_kernel(result) or result.dim() < 3 or _is_fixed_vector(add, result):
        return None
    for product, offset in _both_orders(add):
        if function_of(product) not in _PRODUCTS or product.kwargs or len(product.users) != 1:
            continue
        for x, scale in _both_orders(product):
            if (
                not missing_kernel(tensor_of(x))
                and are_equal(value_of(x).shape, result.shape)
                and _is_fixed_vector(scale, result)
                and _is_fixed_vector(offset, result)
            ):
                call = NormCall(x, scale, offset, BatchNorm(0.0, 1, False), NO_TAIL)
                return FoundNorm(call, parts=(product,), stock_keeps_x=False)
    return None


def _both_orders(node: fx.Node) -> list[tuple[Any, Any]]:
    operands = [arg for arg in node.args if isinstance(arg, fx.Node)]
    if len(operands) != 2:
        return []
    first, second = operands
    return [(first, second), (second, first)]
