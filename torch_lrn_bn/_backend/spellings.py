"""Finds layer norm, RMS norm and GRN in a graph, however they are written.

From each reduction, it works out what the calls around it compute. It takes the longest run of them
that is a norm, and of which nothing else sees a value on the way.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._compat import size_hint
from .._graph.backend_report import NO_KERNEL_FOR_KIND
from .._graph.calls import function_of, is_torchs, name_of_call, names
from .._ops.arguments import statistics_dtype
from .._ops.channel_norms import LayerNorm, objection_to_taking
from .._ops.norm.kind import NormCall
from .._ops.norm.tail import NO_TAIL
from .algebra import CASTS, REDUCTIONS, Expressions, Operand, Product, Unknown, require
from .forms import Form, difference_from_a_norm, form_of
from .found import Derived, FoundNorm, missing_kernel
from .values import fits_both_layouts, is_finite, lies_along, tensor_of, value_of

_MOST_CALLS = 20  # after a reduction
_TORCHS_OWN = names("layer_norm rms_norm")
_PERMUTATIONS = names("permute movedim transpose")


def find_spellings(graph: fx.Graph) -> tuple[dict[fx.Node, FoundNorm | str], set[fx.Node]]:
    """Each norm by its last node, or why it has to stay; and all the nodes of those that go."""
    found: dict[fx.Node, FoundNorm | str] = {}
    taken, explained = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        if name_of_call(node) not in REDUCTIONS or node in taken or not is_torchs(node):
            continue
        for x in _possible_inputs(node, taken):
            search = _Search(node, x, taken)
            if (best := search.best()) is not None:
                found[best[0]] = best[1]
                taken |= {best[0], *best[1].parts}
                break
            if search.reason and explained.isdisjoint(search.seen):
                found[node] = search.reason
                explained |= search.seen
        if node in taken and isinstance(found.get(node), str):
            del found[node]
        elif name_of_call(node) in _TORCHS_OWN and node not in taken and node not in found:
            reason = missing_kernel(tensor_of(node)) or missing_kernel(tensor_of(_subject(node)))
            found[node] = (
                reason or f"{NO_KERNEL_FOR_KIND}, {name_of_call(node)} with these arguments"
            )
    return found, taken


def _subject(node: fx.Node) -> Any:
    return next(iter(node.all_input_nodes), None)


def _is_a_square(node: fx.Node) -> bool:
    name, rest = name_of_call(node), node.args[1:]
    return name == "square" or (name, rest) in (("pow", (2,)), ("mul", node.args[:1]))


def _possible_inputs(reduction: fx.Node, taken: set[fx.Node]) -> list[fx.Node]:
    """From the earliest on."""
    x = _subject(reduction)
    if x and name_of_call(reduction) in ("mean", "sum") and _is_a_square(x):
        x = _subject(x)
    inputs = [x]
    while x and name_of_call(x) in CASTS and x not in taken:
        inputs.append(x := _subject(x))
    return [x for x in reversed(inputs) if tensor_of(x) is not None and value_of(x).dim() >= 2]


class _Search:
    """Among what follows one reduction."""

    def __init__(self, reduction: fx.Node, x: fx.Node, taken: set[fx.Node]) -> None:
        self.reduction, self.x, self.example = reduction, x, value_of(x)
        self.taken, self.expressions = taken, Expressions(x)
        self.reason: str | None = None
        self.seen: set[fx.Node] = set()  # what that is about

    def _candidates(self) -> Iterator[fx.Node]:
        waiting = {self.reduction}
        for _ in range(_MOST_CALLS):
            if not waiting:
                return
            waiting.remove(node := min(waiting))
            if self.expressions[node] is not None:
                waiting.update(node.users)
                yield from [node] if isinstance(self.expressions[node], Product) else []

    def best(self) -> tuple[fx.Node, FoundNorm] | None:
        for node in reversed(list(self._candidates())):
            value, parts = self.expressions[node], self.expressions.parts_of(node)
            try:
                form = form_of(value, self.example)
            except Unknown:
                reason = difference_from_a_norm(value)
            else:
                if not (reason := self._objection(node, form, parts)):
                    with contextlib.suppress(Unknown):
                        last, found = _with_permutations(node, self._found(form, parts), self.taken)
                        if not fits_both_layouts(value_of(last)):
                            return last, found
                        reason = "its strides do not tell which layout its output has"
            if reason:
                self.reason, self.seen = reason, parts | {node}
        return None

    def _objection(self, node: fx.Node, form: Form, parts: set[fx.Node]) -> str | None:
        x, result = self.example, tensor_of(node)
        if reason := missing_kernel(x) or missing_kernel(result):
            return reason
        if result.dtype not in (x.dtype, statistics_dtype(x)):
            return f"there is no kernel that makes {result.dtype} of {x.dtype}"
        if any(user not in parts and user is not node for part in parts for user in part.users):
            return "a value on the way has a second user"
        if guard_or_false(x.numel() == 0) or not self.taken.isdisjoint(parts | {node}):
            return "its input is empty, or it overlaps another norm"
        sizes = [size_hint(size) for size in x.shape]
        is_torchs_own = name_of_call(self.reduction) in _TORCHS_OWN
        return objection_to_taking(form.norm, sizes, x, is_torchs_own)

    def _found(self, form: Form, parts: set[fx.Node]) -> FoundNorm:
        axis = form.norm.channel_dim
        scale, offset = (self._vector(v, axis) for v in (form.scale, form.offset))
        require(form.offset is None or offset is not None)
        vectors = [None if isinstance(v, Derived) else v for v in (scale, offset)]
        derived = [v if isinstance(v, Derived) else None for v in (scale, offset)]
        # A difference keeps neither operand, and a cast is kept in its place.
        is_by_hand = name_of_call(self.reduction) not in _TORCHS_OWN
        subtracts = is_by_hand and isinstance(form.norm, LayerNorm)
        dtypes = {value.dtype for value in map(tensor_of, parts) if value is not None}
        is_recorded = getattr(value_of(self.reduction), "requires_grad", False)
        keeps_x = is_recorded and not subtracts and dtypes <= {self.example.dtype}
        call = NormCall(cast(Tensor, self.x), vectors[0], vectors[1], form.norm, NO_TAIL)
        return FoundNorm(call, None, tuple(sorted(parts)), (derived[0], derived[1]), keeps_x)

    def _vector(self, value: Product | None, axis: int) -> Any:
        """A node, one to derive, or None for 1."""
        if value is None or (
            not value.powers and math.isclose(value.coefficient, 1, rel_tol=1e-15)
        ):
            return None
        require(all(power == 1 for _, power in value.powers) and is_finite(value.coefficient))
        nodes = sorted(atom.node for atom, _ in value.powers if isinstance(atom, Operand))
        vectors = [node for node in nodes if not is_finite(node)]
        require(len(vectors) <= 1 and all(self._is_along(tensor_of(v), axis) for v in vectors))
        dtype = statistics_dtype(self.example)
        # Only torch's own norm is sure to keep its vectors. Otherwise backward gets copies.
        if value.atom and vectors and vectors[0] in self.reduction.all_input_nodes:
            example = value_of(vectors[0])
            if example.dim() == 1 and example.dtype in (dtype, self.example.dtype):
                return vectors[0]
        numbers = (value.coefficient, *(node for node in nodes if node not in vectors))
        if not vectors:
            return Derived(_filled, (self.x, axis, dtype, *numbers))
        return Derived(_flattened, (vectors[0], dtype, *numbers))

    def _is_along(self, vector: Tensor | None, axis: int) -> bool:
        if vector is None or not vector.is_floating_point():
            return False
        return lies_along(vector, self.example, axis)


def _flattened(vector: Tensor, dtype: torch.dtype, *numbers: float) -> Tensor:
    return vector.flatten().to(dtype) * math.prod(numbers)


def _filled(x: Tensor, axis: int, dtype: torch.dtype, *numbers: float) -> Tensor:
    return x.new_ones(x.shape[axis], dtype=dtype) * math.prod(numbers)


def _order_of(node: fx.Node) -> list[int] | None:
    """Of a call that only permutes its input's axes."""
    is_plain = is_torchs(node) and len(node.all_input_nodes) == 1 and bool(node.args)
    if name_of_call(node) not in _PERMUTATIONS or not is_plain or tensor_of(node) is None:
        return None
    function: Any = function_of(node)
    marked = torch.empty(tuple(range(value_of(node).dim())), device="meta")
    return list(function(marked, *node.args[1:], **node.kwargs).shape)


def _with_permutations(
    last: fx.Node, found: FoundNorm, taken: set[fx.Node]
) -> tuple[fx.Node, FoundNorm]:
    """Takes in a permutation before the norm and its inverse after it, to reach an activation."""
    x: Any = found.call.x
    there, users = _order_of(x), list(last.users)
    back = _order_of(users[0]) if there and len(users) == 1 else None
    is_filled = any(derived and derived.function is _filled for derived in found.derived)
    if not (there and back) or [there[axis] for axis in back] != sorted(back) or is_filled:
        return last, found
    parts = (x, *found.parts, last)
    if x in taken or tensor_of(_subject(x)) is None or not set(x.users) <= set(parts):
        return last, found
    norm = found.call.norm._replace(channel_dim=there[found.call.norm.channel_dim])
    return users[0], found._replace(call=found.call._replace(x=_subject(x), norm=norm), parts=parts)
