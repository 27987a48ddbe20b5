"""The third pass: runs in channels last the regions where that pays, and converts at their edges.

It comes after fusing, since a fused call hands on whatever layout it is given. So no pass has to
work out the strides again.
"""

import math
from typing import cast

import torch
from torch import Tensor, fx

from .._compat import size_hint
from .._graph.backend_report import origin_of
from .._graph.calls import name_of_call
from .._graph.report import RegionReport
from .effects import EFFECT, Effect, effect_of
from .layout_ops import HANDS_ON_LAYOUT, ignores_values, is_convolution, is_idle_in_a_region
from .regions import CHANNELS_LAST, Region, find_regions, format_of
from .strides import has_unknown_strides
from .values import fits_both_layouts, tensor_of, value_of

# In channels last a convolution is spared reordering its input and its output. These are what it
# costs to convert an element, in those spared; docs/contributing/benchmarks.md has the figures.
_COST_OF_AN_EDGE = 5
_COST_OF_A_WEIGHT = 0.5


def choose_layouts(
    graph: fx.Graph, exposed: set[fx.Node], setting: bool | None, may_copy: bool
) -> list[RegionReport]:
    """`setting` is the option: None chooses. Unless it `may_copy`, it only takes copies away."""
    if setting is False:
        return []
    reports, heavy = [], set(filter(_is_better_outside, graph.nodes if setting is None else ()))
    unknown = set(filter(has_unknown_strides, graph.nodes))
    for region in find_regions(graph, exposed | heavy | unknown):
        if any(map(_changes, region.nodes)):
            edges = _edges(region)
            if edges and not may_copy:
                continue
            reason = _objection(region, edges) if edges and setting is None else None
            reports.append((region, _report(region, reason)))
    for region, report in reports:
        if report.changed:
            _convert(graph, region)
    return [report for _, report in reports]


def _is_contiguous(node: fx.Node) -> bool:
    return format_of(tensor_of(node)) is torch.contiguous_format


def _changes(node: fx.Node) -> bool:
    example = value_of(node)
    return (
        _is_contiguous(node) and example.dim() in CHANNELS_LAST and not fits_both_layouts(example)
    )


def _input_of(node: fx.Node) -> fx.Node:
    return cast(fx.Node, node.kwargs.get("input") or node.args[0])


def _is_an_image(node: fx.Node, operand: fx.Node) -> bool:
    """Rather than a weight, or a vector that is broadcast."""
    example = value_of(operand)
    if is_convolution(node):
        return operand is _input_of(node)
    return example.dim() in CHANNELS_LAST and (
        node.target is torch.cat or not fits_both_layouts(example)
    )


def _to_convert(region: Region) -> list[tuple[fx.Node, fx.Node]]:
    """Its contiguous operands, but for those of calls that are channels last in eager mode too."""
    return [
        (node, operand)
        for node, operand in region.operands_from_outside()
        if _is_contiguous(operand) and format_of(tensor_of(node)) not in CHANNELS_LAST.values()
    ]


def _edges(region: Region) -> list[fx.Node]:
    """The values that have to be copied, on their way in and on their way out."""
    entering = {operand for node, operand in _to_convert(region) if _is_an_image(node, operand)}
    return [*entering, *filter(_is_contiguous, region.leaving)]


def _elements(node: fx.Node) -> int:
    return math.prod(map(size_hint, value_of(node).shape))


def _spared(convolution: fx.Node) -> int:
    return _elements(convolution) + _elements(_input_of(convolution))


def _cost_of_weight(convolution: fx.Node) -> float:
    """torch copies a contiguous weight at every call, unless it is in both layouts at once."""
    weight = cast(fx.Node, convolution.kwargs.get("weight") or convolution.args[1])
    return _COST_OF_A_WEIGHT * _elements(weight) * _changes(weight)


def _is_better_outside(node: fx.Node) -> bool:
    """As in the last stage of a ResNet at batch 1, whose weights dwarf its images."""
    is_known = is_convolution(node) and tensor_of(node) is not None
    return is_known and _cost_of_weight(node) > _COST_OF_AN_EDGE * _spared(node)


def _objection(region: Region, edges: list[fx.Node]) -> str | None:
    convolutions = list(filter(is_convolution, region.nodes))
    example = value_of(convolutions[0])
    fast = (torch.float32, torch.bfloat16) if example.is_cpu else (torch.float16, torch.bfloat16)
    if example.device.type not in ("cpu", "cuda") or example.dtype not in fast:
        return f"convolutions in {example.dtype} gain nothing on {example.device.type}"
    gain = sum(_spared(node) - _cost_of_weight(node) for node in convolutions)
    # torch's max pooling has vector code only for channels last.
    gain += sum(2 * _elements(_input_of(n)) for n in region.nodes if "max_pool" in name_of_call(n))
    if gain < _COST_OF_AN_EDGE * sum(map(_elements, edges)):
        return "converting its edges and weights would cost more than its convolutions gain"
    return None


def _report(region: Region, reason: str | None) -> RegionReport:
    names = [origin_of(node)[0] for node in region.nodes if is_convolution(node)]
    inside = set(region.nodes)
    ends = [
        "the graph's end" if user.op == "output" else name_of_call(user)
        for node in sorted(region.leaving)
        for user in node.users
        if user not in inside and not ignores_values(user)
    ]
    return RegionReport(names[0], names[-1], len(names), tuple(dict.fromkeys(ends)), reason)


def _may_write(node: fx.Node) -> bool:
    """Or change the grad mode."""
    is_call = node.op.startswith("call_") and HANDS_ON_LAYOUT not in node.meta
    return is_call and effect_of(node) in (Effect.IN_PLACE, Effect.UNKNOWN)


def _convert(graph: fx.Graph, region: Region) -> None:
    def call(effect: Effect, function: object, value: fx.Node, *more: object) -> fx.Node:
        new = graph.call_function(function, (value, *more))  # type: ignore[arg-type]
        new.meta |= {"example_value": value_of(value), EFFECT: effect}
        return new

    inside, outer = set(region.nodes), dict[fx.Node, list[fx.Node]]()
    for node, operand in _to_convert(region):
        outer.setdefault(node, []).append(operand)
    entered: dict[fx.Node, fx.Node] = {}  # the copies that are still up to date
    node = region.nodes[0]
    while node is not region.nodes[-1].next:
        if node not in inside and _may_write(node):
            entered.clear()
        with graph.inserting_before(node):
            for operand in outer.get(node, ()):
                if _is_an_image(node, operand):
                    if operand not in entered:
                        entered[operand] = call(Effect.FRESH, _enter, operand)
                    node.replace_input_with(operand, entered[operand])
                elif value_of(node).requires_grad and value_of(operand).requires_grad:
                    view = call(Effect.VIEW, _with_contiguous_gradient, operand)
                    node.replace_input_with(operand, view)
        node = node.next
    # torch's 3D convolution of one small sample returns a contiguous tensor, whatever it is given.
    volumes = [n for n in region.nodes if is_convolution(n) and value_of(n).dim() == 5]
    for node in dict.fromkeys([*region.leaving, *volumes]):
        copies = node in region.leaving and _is_contiguous(node)
        with graph.inserting_after(node):
            new = call(Effect.FRESH if copies else Effect.VIEW, _as_it_leaves, node, copies)
        for user in [user for user in node.users if user is not new]:
            user.replace_input_with(node, new)
    for node in filter(is_idle_in_a_region, region.nodes):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _with_contiguous_gradient(x: Tensor) -> Tensor:
    """These are views, but their backward passes copy a gradient that lies in another order."""
    return x.flatten().view(x.shape)


def _enter(x: Tensor) -> Tensor:
    x = _with_contiguous_gradient(x) if x.requires_grad else x
    return x.clone(memory_format=CHANNELS_LAST[x.dim()])


def _as_it_leaves(x: Tensor, is_contiguous: bool) -> Tensor:
    if not is_contiguous:
        return x.contiguous(memory_format=CHANNELS_LAST[x.dim()])
    if x.requires_grad and x.dim() in CHANNELS_LAST and not x.is_contiguous():
        x = _with_contiguous_gradient(x.movedim(1, -1)).movedim(-1, 1)
    return x.clone(memory_format=torch.contiguous_format)
