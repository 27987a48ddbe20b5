"""Finds norm [+ add] [+ activation] in an fx graph, for `convert` and the backends alike."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .._ops.activations import ACTIVATIONS, DEFAULT_SLOPE, LEAKY_RELU, NO_ACTIVATION, Spelling

NO_ACTIVATION_FOLLOWS = "no ReLU or other activation follows"
# A norm's output has these in common with its input.
METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")
IN_PLACE_OPERATORS = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
] + [operator.setitem]

_ALL_ACTIVATIONS = {name.lower() for name in nn.modules.activation.__all__} - {"multiheadattention"}
_OWN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn"),
    *("_operator", "builtins", "math"),
)


class Step(NamedTuple):
    """A call that can become part of a norm."""

    name: str  # "add", "identity" or an activation's
    in_place: bool
    activation: int = NO_ACTIVATION
    negative_slope: float = DEFAULT_SLOPE


_IDENTITY = Step("identity", True)
PRELU = Step("prelu", False, LEAKY_RELU)
_PRELUS = (F.prelu, torch.prelu, Tensor.prelu)
_ADDS: dict[Any, Step] = {
    **dict.fromkeys((operator.add, torch.add, Tensor.add, Tensor.__add__), Step("add", False)),
    **dict.fromkeys((operator.iadd, Tensor.add_, Tensor.__iadd__), Step("add", True)),
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_DROPOUT_PARAMETERS = {"p": 0.5, "training": True, "inplace": False}
_SPELLINGS: dict[Any, list[tuple[int, Spelling]]] = {}
for _activation in ACTIVATIONS:
    for _spelling in _activation.spellings:
        _SPELLINGS.setdefault(_spelling.function, []).append((_activation.code, _spelling))


def _bind(
    parameters: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments after the input by name, if all are constants."""
    bound = {**parameters, **dict(zip(parameters, args[1:], strict=False)), **kwargs}
    if not 1 <= len(args) <= 1 + len(parameters) or len(bound) != len(parameters):
        return None
    return bound if all(type(v) in (bool, int, float, str) for v in bound.values()) else None


def classify(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step | None:
    """Serves a graph's nodes and real calls alike."""
    if function in _ADDS:
        return _ADDS[function] if len(args) == 2 and not kwargs else None
    if function in _PRELUS:
        return PRELU if args and len(args) + len(kwargs) == 2 and "input" not in kwargs else None
    for code, spelling in _SPELLINGS.get(function, ()):
        bound = _bind(spelling.parameters, args, kwargs)
        if bound is not None and spelling.requires.items() <= bound.items():
            in_place = bool(bound.get("inplace")) or function.__name__.endswith("_")
            slope = bound.get("negative_slope", DEFAULT_SLOPE)
            if abs(slope) < float("inf"):
                return Step(str(ACTIVATIONS[code].name), in_place, code, slope)
    if function in _DROPOUTS and (bound := _bind(_DROPOUT_PARAMETERS, args, kwargs)):
        return _IDENTITY if bound["p"] == 0 or not bound["training"] else None
    return None


def slopes_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Of a call that is a `PRELU`."""
    return args[1] if len(args) == 2 else kwargs.get("weight")


_MODULES = {entry.module: entry.spellings[0] for entry in ACTIVATIONS if entry.module}


def step_of_module(module: nn.Module) -> Step | None:
    if type(module) is nn.Identity:
        return _IDENTITY
    if (spelling := _MODULES.get(type(module))) is None:
        return None
    return _step_of_call(spelling.function, *[getattr(module, n) for n in spelling.parameters])


# A layer with a handler asks at every call.
@functools.lru_cache(typed=True)
def _step_of_call(function: Any, *options: Any) -> Step | None:
    return classify(function, (None, *options), {})


def function_of(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def step_of(node: fx.Node) -> Step | None:
    return classify(function_of(node), node.args, node.kwargs)


def reads_metadata(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target) in METADATA


def is_torchs(node: fx.Node) -> bool:
    """Whether it calls one of torch's or Python's own functions, whose name tells if it writes."""
    if node.op == "call_method":
        return hasattr(Tensor, str(node.target)) and node.target not in ("__call__", "backward")
    is_function = inspect.isfunction(node.target) or inspect.isbuiltin(node.target)
    return node.op == "call_function" and is_function and node.target.__module__ in _OWN_MODULES


def writes_in_place(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    if (step := step_of(node)) is not None:
        return step.in_place and step is not _IDENTITY
    name = str(getattr(node.target, "__name__", node.target))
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


@dataclass
class Chain:
    """The nodes that can become one, in order."""

    nodes: list[fx.Node]
    names: list[fx.Node]  # those that stand for the last value: several, after steps in place
    add: fx.Node | None = None
    side_input: Any = None
    activation: Step | None = None
    reason: str = NO_ACTIVATION_FOLLOWS  # why it ends, if not with an activation
    users: list[fx.Node] = field(default_factory=list)  # of the last value, if it is not activated

    def __str__(self) -> str:
        parts = ("add" if self.add else None, self.activation and self.activation.name)
        return " + ".join(part for part in parts if part)


def find_chain(
    norm: fx.Node,
    objection: Callable[[Chain, fx.Node], str | None],
    step_of: Callable[[fx.Node], Step | None] = step_of,
) -> Chain:
    """Follows a norm's output for as long as nothing else sees a value on the way.

    `objection` is asked about each further node, and may give a reason to stop before it.
    """
    chain = Chain([norm], [norm])
    while chain.activation is None:
        users = {user for name in chain.names for user in name.users} - set(chain.nodes)
        chain.users = sorted(user for user in users if not reads_metadata(user))
        if not chain.users:
            break
        node, step = chain.users[0], step_of(chain.users[0])
        if reason := _obstacle(chain, node, step) or objection(chain, node):
            chain.reason = reason
            break
        assert step is not None
        if step.name == "add":
            chain.add = node
            (chain.side_input,) = (arg for arg in node.args if arg not in chain.names)
        elif step.activation != NO_ACTIVATION:
            chain.activation = step
        chain.nodes.append(node)
        chain.names = [*chain.names, node] if step.in_place else [node]
    return chain


def _name_of(node: fx.Node) -> str:
    module = node.meta.get("module")  # of a call that convert has not looked into
    name = (
        getattr(node.target, "__name__", node.target) if module is None else type(module).__name__
    )
    return str(name).rstrip("_")


def _is_activation(node: fx.Node) -> bool:
    return _name_of(node).lower().replace("_", "") in _ALL_ACTIVATIONS


def _what_follows(node: fx.Node) -> str:
    """Where the call after a norm cannot be fused."""
    if _is_activation(node):
        return f"its activation, {_name_of(node)}, is not one that can be fused"
    later = node
    for _ in range(3):
        is_layer = re.search("conv|linear|norm|matmul|run_in_graph", _name_of(later).lower())
        if is_layer or len(later.users) != 1:
            break
        if _is_activation(later := next(iter(later.users))):
            return f"{_name_of(node)} comes before its activation"
    return NO_ACTIVATION_FOLLOWS


def _obstacle(chain: Chain, node: fx.Node, step: Step | None) -> str | None:
    subject = "its sum with another value" if chain.add else "its output"
    if len(chain.users) > 1 and not (step and step.in_place):
        has_step = any(step_of(user) or _is_activation(user) for user in chain.users)
        return f"{subject} has a second user" if has_step else NO_ACTIVATION_FOLLOWS
    if step is None or (step.name == "add" and chain.add):
        return _what_follows(node)
    if step is PRELU and slopes_of(node.args, node.kwargs) in chain.names:
        return NO_ACTIVATION_FOLLOWS
    if step.name != "add":
        return None
    first, second = node.args
    other = second if first in chain.names else first
    if other in chain.names:
        return f"{subject} has a second user"
    if not isinstance(other, fx.Node):
        return "a number is added to its output"
    if other is first and step.in_place:
        return "its output is added in place to another tensor"
    return None


def nodes_between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    nodes = []
    while first is not last and (first := first.next) is not last:
        nodes.append(first)
    return nodes
