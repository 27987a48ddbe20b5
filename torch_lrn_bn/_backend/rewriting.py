"""Replaces each norm [+ add] [+ activation] of one graph by one call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._activations import ACTIVATIONS, NO_ACTIVATION, RELU
from .._arguments import has_torchs_layout, laid_out_as_by_torch
from .._backend_report import name_of
from .._convert.report import LayerReport
from .._ops.batch_norm.arguments import Tracking
from .._ops.batch_norm.layer import LayerCall, as_plain_tuples, keeps_output, run_in_graph
from .._ops.dispatch import ops
from .._ops.lrn import call_lrn, options_of_torchs
from .._patterns import Chain, find_chain, function_of, nodes_between, step_of
from .norms import Norm, counting_before, find_norm, missing_kernel, named_arguments
from .values import (
    Aliases,
    are_equal,
    forget_reshaped_examples,
    have_one_layout,
    is_plain_call,
    storages,
    tensor_of,
    value_of,
    written_by,
)

# Their numbers decide what is rewritten. With dynamic shapes, Dynamo makes those symbolic too.
_NEED_CONSTANTS = (F.leaky_relu, F.leaky_relu_, F.hardtanh, F.dropout, F.local_response_norm)
_LEFT_TO_INDUCTOR = "Inductor can fold it into its neighbours"


def _as_constant(argument: fx.Node) -> Any:
    value = value_of(argument)
    if isinstance(value, torch.SymFloat | torch.SymInt) and value.node.has_hint():
        return float(value) if isinstance(value, torch.SymFloat) else int(value)  # and a guard
    return argument


class Rewriter:
    def __init__(self, graph: fx.Graph, for_inductor: bool) -> None:
        self.graph, self.for_inductor = graph, for_inductor
        for node in graph.nodes:
            node.meta["torch_lrn_bn"] = node.target in (run_in_graph, ops.lrn.default)
            if function_of(node) in _NEED_CONSTANTS:
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _as_constant)
        forget_reshaped_examples(graph)
        self.aliases = Aliases(graph)

    def run(self) -> list[LayerReport]:
        reports = []
        for node in self.graph.nodes:
            name = name_of(node)
            if node.meta.get("rewritten"):
                continue
            if node.target is F.local_response_norm:
                reason = self._replace_lrn(node)
                reports.append(LayerReport(name, reason is None, None, reason))
            elif node.target is ops.lrn.default:
                reports.append(LayerReport(name, True, None, None))
            elif isinstance(norm := find_norm(node), str):
                reports.append(LayerReport(name, False, None, norm))
            elif norm is not None:
                reports.append(LayerReport(name, *self._replace_batch_norm(node, norm)))
        return reports

    def _add_node(self, function: Callable[..., Any], *args: Any) -> Any:
        node = self.graph.call_function(function, args)
        node.meta.update(torch_lrn_bn=True, rewritten=True)
        return node

    def _input_like(self, x: Any, result: Tensor) -> Any:
        """`x` with the dtype and layout of `result`, which the kernels hand on."""
        example = value_of(x)
        if not have_one_layout(example, result):
            x = self._add_node(_laid_out, x, result.dim_order())
        return x if example.dtype == result.dtype else self._add_node(_cast, x, result.dtype)

    def _replace(self, nodes: list[fx.Node], new: fx.Node) -> None:
        """A value on the way has no user left, but those that read its shape."""
        new.meta = nodes[-1].meta | new.meta
        for node in reversed(nodes):
            node.replace_all_uses_with(new)
            self.graph.erase_node(node)

    def _replace_lrn(self, node: fx.Node) -> str | None:
        x, *options = named_arguments(node).values()
        if reason := missing_kernel(tensor_of(x)) or missing_kernel(tensor_of(node)):
            return reason
        if any(isinstance(option, fx.Node) for option in options):
            return "its settings are not constants"
        with self.graph.inserting_before(node):
            x = self._input_like(x, value_of(node))
            new = self._add_node(call_lrn, x, *options_of_torchs(*options))
        self._replace([node], new)
        return None

    def _replace_batch_norm(self, node: fx.Node, norm: Norm) -> tuple[bool, str | None, str | None]:
        """Returns whether it runs on the kernels, with what it is fused, and else why not."""
        call = norm.call
        if call.settings.activation != NO_ACTIVATION:
            add = "" if call.side_input is None else "add + "
            return True, f"{add}{ACTIVATIONS[call.settings.activation].name}", None
        if self.for_inductor and not call.of_batch and node.target is not run_in_graph:
            return False, None, _LEFT_TO_INDUCTOR
        first = norm.product or node
        if reason := self._obstacle_to_moving(call, first, node):
            return False, None, reason
        if not self.for_inductor and (counting := counting_before(node)) is not None:
            call = call._replace(
                tracking=call.tracking._replace(batches=counting.all_input_nodes[0])
            )
            norm = norm._replace(call=call)
            self.graph.erase_node(counting)
        chain = find_chain(node, partial(self._objection, call, first))
        # The statistics move only as far as they must, which is to the add.
        with self.graph.inserting_before(chain.add or node):
            new = self._add_node(run_in_graph, *as_plain_tuples(self._fused_call(norm, chain)))
        self._replace([first, *chain.nodes] if norm.product else chain.nodes, new)
        return True, str(chain) or None, None if chain.activation else chain.reason

    def _objection(self, call: LayerCall, first: fx.Node, chain: Chain, node: fx.Node) -> Any:
        norm, result, step = value_of(chain.nodes[0]), tensor_of(node), step_of(node)
        assert step is not None
        if result is None and step.name != "add":
            return "the activation's result is reshaped in place"
        if step.name != "add":
            is_plain = all(map(is_plain_call, nodes_between(chain.nodes[-1], node)))
            return None if is_plain else "a call that may do anything comes before its activation"
        side = tensor_of(next(arg for arg in node.args if arg not in chain.names))
        if call.side_input is not None:
            return "it is given a side input already"
        if side is None or result is None or (side.dtype, side.device) != (norm.dtype, norm.device):
            return "what is added to it has another type"
        is_first = node.args[0] in chain.names  # a sum has the layout of its first operand
        keeps_layout = is_first or (have_one_layout(result, norm) and has_torchs_layout(norm))
        if not are_equal(side.shape, norm.shape) or not keeps_layout:
            return "what is added to it has another shape or layout"
        users = {user for name in chain.nodes for user in name.users} - set(chain.nodes)
        if min(users) < node:
            return "its shape is read before the add"
        return self._obstacle_to_moving(call, first, node, chain.nodes)

    def _obstacle_to_moving(
        self, call: LayerCall, first: fx.Node, last: fx.Node, own: Any = ()
    ) -> str | None:
        """Why the call cannot be made at `last` rather than at `first`."""
        state = storages(call.tracking[:3]) if call.of_batch else set()
        read = storages([call.x, call.scale, call.offset, call.side_input, *call.tracking[:2]])
        for node in nodes_between(first, last):
            if node in own:
                continue
            if not is_plain_call(node):
                return "a call that may do anything comes before the add"
            other = find_norm(node)
            if isinstance(other, Norm) and call.peers and other.call.peers:
                return "another layer synchronises before the add"
            written = written_by(node)
            if isinstance(other, Norm) and other.call.of_batch:
                written = storages(other.call.tracking[:3])
            # Inputs of the graph may overlap at a later call, which no guard rules out.
            may_overlap = not isinstance(other, Norm) and _writes_float_input(node, self.aliases)
            if written & read or may_overlap or state & storages(node.all_input_nodes):
                return "what it uses is touched before the add"
        return None

    def _fused_call(self, norm: Norm, chain: Chain) -> LayerCall:
        call, node = norm.call, chain.nodes[0]
        x, side_input = call.x, chain.side_input or call.side_input
        if norm.product:
            x = self._input_like(x, value_of(node))
        elif node.target is F.batch_norm and not has_torchs_layout(value_of(x)):
            x = self._add_node(laid_out_as_by_torch, x)  # unlike the example of its result
        settings = call.settings
        if step := chain.activation:
            settings = settings._replace(
                activation=step.activation, negative_slope=step.negative_slope
            )
        examples = call._replace(scale=value_of(call.scale), offset=value_of(call.offset))
        by_y = keeps_output(examples, side_input, chain.activation)
        # Backward gets copies of what the model's own ops did not keep, and it might overwrite.
        if (
            settings.activation not in (NO_ACTIVATION, RELU)
            and not by_y
            and value_of(chain.nodes[-1]).requires_grad
        ):
            position = chain.add or node
            if side_input is not None and not self.aliases.stays_unchanged(side_input, position):
                side_input = self._add_node(torch.clone, side_input)
            if norm.product and not self.aliases.stays_unchanged(call.x, position):
                x = self._add_node(torch.clone, x)
        if norm.product:
            scale, offset = (self._add_node(torch.flatten, v) for v in (call.scale, call.offset))
            zeros, ones = (self._add_node(f, scale) for f in (torch.zeros_like, torch.ones_like))
            call = call._replace(scale=scale, offset=offset, tracking=Tracking(zeros, ones))
        return call._replace(x=x, side_input=side_input, settings=settings, masks_by_y=by_y)


def _writes_float_input(node: fx.Node, aliases: Aliases) -> bool:
    """The counter of another batch norm is an input too, but of integers."""
    is_float = any(
        isinstance(value, Tensor) and value.is_floating_point()
        for value in map(value_of, node.all_input_nodes)
    )
    return is_float and bool(written_by(node) & aliases.inputs)


def _laid_out(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
