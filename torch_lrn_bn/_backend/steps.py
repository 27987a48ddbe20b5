"""Adds and activations whose numbers Dynamo has made symbolic, as it does once one has changed.

Making them constants would compile the model again for each value of a schedule. So they get only
the guards that decide the step, and only where they follow a norm.
"""

import math

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._graph.calls import function_of
from .._ops.norm.steps import Step, classify
from .values import is_finite, value_of

_LEAKY = (F.leaky_relu, F.leaky_relu_)
_CLAMPS_AND_DROPOUTS = (F.hardtanh, F.hardtanh_, F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def _sign(node: fx.Node) -> fx.Node | float:
    value = value_of(node)
    if not isinstance(value, torch.SymFloat) or not is_finite(node):
        return node
    return 1.0 if guard_or_false(value >= 0) else -1.0


def _zero_or_six(node: fx.Node) -> fx.Node | float:
    value = value_of(node)
    if not isinstance(value, torch.SymFloat):
        return node
    return next((number for number in (0.0, 6.0) if guard_or_false(value == number)), math.nan)


def step_in_graph(node: fx.Node) -> Step | None:
    """A symbolic slope gives its sign alone; see `symbolic_slope`."""
    function, arguments = function_of(node), (node.args, node.kwargs)
    if function in _LEAKY or function in _CLAMPS_AND_DROPOUTS:
        arguments = fx.map_arg(arguments, _sign if function in _LEAKY else _zero_or_six)
    return classify(function, *arguments)


def symbolic_slope(node: fx.Node) -> fx.Node | None:
    return next(iter(node.all_input_nodes[1:]), None) if function_of(node) in _LEAKY else None
