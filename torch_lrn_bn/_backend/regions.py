"""Finds the regions of a graph that can be channels last without anything seeing it.

A region grows from convolutions through the calls of layout_ops.py. A value that any other call
uses *leaves*: it is converted as soon as it is made, and all its users get that tensor, those in
the region by another conversion. So whatever aliases it, writes to it or asks for its gradient
finds what it would find in eager mode.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, fx

from ..nn._layouts import suggests_channels_last
from .effects import Effect, keeps_modes
from .layout_ops import effect_in_either_layout, ignores_values, is_a_part, is_convolution
from .values import tensor_of, value_of

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def format_of(example: Tensor | None) -> torch.memory_format | None:
    """None unless it is dense in one of the two layouts."""
    if example is None:
        return None
    if suggests_channels_last(example):
        return CHANNELS_LAST[example.dim()] if example.movedim(1, -1).is_contiguous() else None
    return torch.contiguous_format if example.is_contiguous() else None


@dataclass
class Region:
    nodes: list[fx.Node]  # in the graph's order
    leaving: set[fx.Node]

    def operands_from_outside(self) -> list[tuple[fx.Node, fx.Node]]:
        """Each call, with each tensor that it gets as eager mode has it."""
        inner = set(self.nodes) - self.leaving
        return [
            (node, operand)
            for node in self.nodes
            for operand in node.all_input_nodes
            if operand not in inner and _has_a_layout(operand)
        ]


def _has_a_layout(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor) and value_of(node).dim() > 1


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not ignores_values(user)]


class _Candidates(dict[fx.Node, Effect]):
    """The calls that may yet be in a region."""

    def __init__(self, effects: dict[fx.Node, Effect]) -> None:
        super().__init__(
            {n: effect for n, effect in effects.items() if effect is not Effect.UNKNOWN}
        )
        switches = (
            n not in self and n.op.startswith("call") and not keeps_modes(n) for n in effects
        )
        self._modes = dict(zip(effects, accumulate(switches), strict=True))
        self.leaving = {node for node in self if any(user not in self for user in _readers(node))}
        to_check = list(reversed(self))
        while to_check:
            if (node := to_check.pop()) in self and not self._can_stay(node):
                del self[node]
                to_check += node.users
                for operand in filter(self.is_inner, node.all_input_nodes):
                    self.leaving.add(operand)
                    to_check += [operand, *operand.users]

    def is_inner(self, node: fx.Node) -> bool:
        return node in self and node not in self.leaving

    def _can_stay(self, node: fx.Node) -> bool:
        operands = node.all_input_nodes
        outer = [operand for operand in operands if not self.is_inner(operand)]
        if len(outer) == len(operands) and not is_convolution(node):
            return False
        if self[node] is not Effect.FRESH and operands[0] in outer:
            return False
        if any(_has_a_layout(v) and format_of(tensor_of(v)) is None for v in outer):
            return False
        return node not in self.leaving or self._can_leave(node)

    def _can_leave(self, node: fx.Node) -> bool:
        """As a copy, so nothing else may hold its memory."""
        if format_of(tensor_of(node)) is None:
            return False
        mode = self._modes[node]
        while self.get(node, Effect.FRESH) is not Effect.FRESH:
            if is_a_part(node) or len(_readers(node := node.all_input_nodes[0])) > 1:
                return False
        return self._modes[node] == mode  # under no_grad, a copy would lose its history


def find_regions(graph: fx.Graph, excluded: set[fx.Node]) -> list[Region]:
    effects = {node: effect_in_either_layout(node) for node in graph.nodes}
    inside = _Candidates(effects | dict.fromkeys(excluded & effects.keys(), Effect.UNKNOWN))
    leaving = inside.leaving
    region_of: dict[fx.Node, Region] = {}
    for first in inside:
        to_visit, region = [first], Region([], set())
        while to_visit:
            if (node := to_visit.pop()) in inside and node not in region_of:
                region_of[node] = region
                to_visit += [operand for operand in node.all_input_nodes if operand not in leaving]
                to_visit += [] if node in leaving else node.users
        region_of[first].nodes.append(first)
        region_of[first].leaving.update(leaving & {first})
    return list({id(region): region for region in region_of.values()}.values())
