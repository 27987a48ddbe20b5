"""Finds norm [+ add] [+ activation] in an fx graph, for `convert` and the backends alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from .._ops.activations import NO_ACTIVATION
from .._ops.norm.steps import PRELU, Step, slopes_of
from .calls import reads_metadata, step_of

NO_ACTIVATION_FOLLOWS = "no ReLU or other activation follows"

_ALL_ACTIVATIONS = {name.lower() for name in nn.modules.activation.__all__} - {"multiheadattention"}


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
