"""Replaces each norm [+ add] [+ activation] of one graph by one call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._compat import checkpoint_context
from .._graph.backend_report import LEFT_TO_INDUCTOR, Finding, origin_of
from .._graph.chains import PRELU, Chain, find_chain, nodes_between, slopes_of
from .._graph.report import LayerReport
from .._ops.activations import ACTIVATIONS, NO_ACTIVATION
from .._ops.dispatch import ops
from .._ops.in_graph import as_plain_tuples, from_plain_tuples, run_in_graph
from .._ops.lrn import call_lrn, options_of_torchs
from .._ops.norm.call import needs_gradient
from .._ops.norm.kind import NormCall
from .._ops.norm.model_tail import keeps_its_output, tail_of, takes_slopes
from .._ops.norm.running_stats import Tracking
from .._ops.norm.tail import ALWAYS, IF_THAT_FREES_MEMORY, backward_keeps
from ..nn._layouts import has_torchs_layout, plainly_contiguous
from .accesses import Accesses
from .exposure import exposed_values
from .layout import is_only_cast_to, with_unseen_layout
from .memory import IS_PROVED
from .recognise import (
    Norm,
    counting_before,
    find_norm,
    missing_kernel,
    moved_state,
    named_arguments,
    state_of,
)
from .steps import step_in_graph, symbolic_slope
from .values import (
    are_equal,
    fits_both_layouts,
    forget_reshaped_examples,
    have_one_layout,
    is_finite,
    tensor_of,
    value_of,
)

_OWN_OPS = (ops.lrn.default, ops.fused_batch_norm.default, ops.fused_group_norm.default)
_Outcome = tuple[bool, str | None, str | None]  # whether it runs on the kernels, fused, reason


class Rewriter:
    def __init__(self, module: fx.GraphModule, for_inductor: bool, runs_again: bool) -> None:
        """`runs_again` is for the body of a checkpoint that runs eagerly."""
        self.graph, self.for_inductor, self.runs_again = module.graph, for_inductor, runs_again
        self.has_policy = runs_again and checkpoint_context(module) is not None
        forget_reshaped_examples(self.graph)
        self.accesses = Accesses(self.graph, state_of)
        # Inductor has no writes but those of its graph, and a checkpoint's body keeps nothing.
        self.exposed = set() if for_inductor else exposed_values(self.graph, not runs_again)
        self.unseen_layouts = with_unseen_layout(self.graph)

    def run(self) -> list[Finding]:
        findings = []
        for node in self.graph.nodes:
            name, layer_class, layer_id = origin_of(node)
            if not node.meta.get("rewritten") and (outcome := self._rewrite(node)):
                findings.append(Finding(LayerReport(name, *outcome), layer_class, layer_id))
        return findings

    def _rewrite(self, node: fx.Node) -> _Outcome | None:
        """None for a node that is no norm."""
        if node.target is F.local_response_norm:
            reason = self._replace_lrn(node)
            return reason is None, None, reason
        if node.target in _OWN_OPS:
            return True, None, None
        if isinstance(norm := find_norm(node), str):
            return False, None, norm
        return None if norm is None else self._replace_norm(node, norm)

    def _add_node(self, function: Callable[..., Any], *args: Any) -> Any:
        node = self.graph.call_function(function, args)
        node.meta["rewritten"] = True
        return node

    def _input_like(self, x: Any, result: Tensor) -> Any:
        """`x` with the dtype and layout of `result`, which the kernels hand on."""
        example = value_of(x)
        if not have_one_layout(example, result):
            x = self._add_node(_laid_out, x, result.dim_order())
        if fits_both_layouts(example):
            x = self._add_node(plainly_contiguous, x)
        return x if example.dtype == result.dtype else self._add_node(_cast, x, result.dtype)

    def _replace(self, nodes: list[fx.Node], new: fx.Node) -> None:
        """A value on the way has no user left, but those that read its shape."""
        new.meta = nodes[-1].meta | new.meta
        self.accesses.note_replacement(nodes[-1], new)
        if nodes[-1] in self.exposed:
            self.exposed.add(new)
        for node in reversed(nodes):
            node.replace_all_uses_with(new)
            self.graph.erase_node(node)

    def _replace_lrn(self, node: fx.Node) -> str | None:
        x, *options = named_arguments(node).values()
        if reason := missing_kernel(tensor_of(x)) or missing_kernel(tensor_of(node)):
            return reason
        if not all(map(is_finite, options)) or value_of(x).dim() < 3:
            return "its arguments are unusual"
        with self.graph.inserting_before(node):
            x = self._input_like(x, value_of(node))
            new = self._add_node(_torchs_lrn, x, *options)
        new.meta[IS_PROVED] = all(self.accesses.stays_unchanged(v, node) for v in (x, node))
        self._replace([node], new)
        return None

    def _replace_norm(self, node: fx.Node, norm: Norm) -> _Outcome:
        call = norm.call
        if call.tail.activation != NO_ACTIVATION:
            add = "" if call.tail.side_input is None else "add + "
            name = ACTIVATIONS[call.tail.activation].name if call.tail.slopes is None else "prelu"
            return True, f"{add}{name}", None
        if self.for_inductor and not call.norm.of_input and node.target is not run_in_graph:
            return False, None, LEFT_TO_INDUCTOR
        keeps_statistics = node.target is F.batch_norm and value_of(node).requires_grad
        read = call.norm.tracking[:2] if keeps_statistics and not call.norm.of_input else ()
        if not all(map(self.accesses.is_only_read, read)):
            return False, None, "its statistics may change before backward reads them"
        if self.has_policy and _counts_each_run(call):
            return False, None, "a checkpoint's policy may say whether its statistics move again"
        first = norm.product or node
        if reason := self.accesses.obstacle_to_moving(first, node, (call.x, call.scale), ()):
            return False, None, reason
        if not self.for_inductor and (counting := counting_before(node)) is not None:
            tracking = call.norm.tracking._replace(batches=counting.all_input_nodes[0])
            call = _tracked(call, tracking)
            norm = norm._replace(call=call)
            self.graph.erase_node(counting)
        chain = find_chain(node, partial(self._objection, call), step_in_graph)
        self.accesses.note_move(first, chain.add or node)
        # The statistics move only as far as they must, which is to the add.
        with self.graph.inserting_before(chain.add or node):
            new = self._add_node(run_in_graph, *as_plain_tuples(self._fused_call(norm, chain)))
        new.meta[IS_PROVED] = self._nothing_is_written(call, chain)
        if [user.op for user in chain.users] == ["output"]:
            chain.reason = "its output leaves the graph, so nothing after it is seen"
        self._replace([first, *chain.nodes] if norm.product else chain.nodes, new)
        return True, str(chain) or None, None if chain.activation else chain.reason

    def _nothing_is_written(self, call: NormCall, chain: Chain) -> bool:
        """To the tensors of the fused call, once it has run."""
        last, position = chain.nodes[-1], chain.add or chain.nodes[0]
        inputs = [
            v for v in (call.x, chain.side_input or call.tail.side_input) if isinstance(v, fx.Node)
        ]
        stays_unchanged = self.accesses.stays_unchanged
        return stays_unchanged(last, last) and all(stays_unchanged(v, position) for v in inputs)

    def _objection(self, call: NormCall, chain: Chain, node: fx.Node) -> str | None:
        step = step_in_graph(node)
        assert step is not None
        if step.name == "add":
            return self._objection_to_add(call, chain, node)
        if tensor_of(node) is None:
            return "the activation's result is reshaped in place"
        if self.accesses.modes_may_change(chain.nodes[-1], node):
            return "a call that may do anything comes before its activation"
        reads_input = step.activation != NO_ACTIVATION and not keeps_its_output(step)
        if reads_input and call.x in self.exposed and value_of(node).requires_grad:
            return "its input may be written to where autograd does not see it"
        if step is PRELU:
            return self._objection_to_prelu(call, chain, node)
        slope = symbolic_slope(node)
        if slope and any(source.op != "placeholder" for source in slope.all_input_nodes):
            return "its activation's slope is computed in the graph"
        return None

    def _objection_to_prelu(self, call: NormCall, chain: Chain, node: fx.Node) -> str | None:
        slopes, position = slopes_of(node.args, node.kwargs), chain.add or chain.nodes[0]
        example, result = tensor_of(slopes), value_of(chain.nodes[0])
        if example is None or value_of(node).dtype != result.dtype:
            return "its PReLU works in another type"
        if not takes_slopes(call._replace(x=result), example):
            return "its PReLU's weight does not go with its channels"
        if slopes.op != "placeholder" and slopes > position:
            return "its PReLU's weight is computed after it"
        return self.accesses.obstacle_to_moving(position, node, (slopes,), ())

    def _objection_to_add(self, call: NormCall, chain: Chain, node: fx.Node) -> str | None:
        first = chain.nodes[0]
        norm, result = value_of(first), tensor_of(node)
        side = tensor_of(next(arg for arg in node.args if arg not in chain.names))
        if call.tail.side_input is not None:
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
        # The second run stops at the last op that keeps a tensor, which a norm need not be.
        is_trained = any(map(_is_trained, (call.x, call.scale, call.offset)))
        if self.runs_again and _counts_each_run(call) and not is_trained:
            return "a checkpoint might run it again only because of the add"
        if call.norm.peers and any(map(_synchronises, nodes_between(first, node))):
            return "another layer synchronises before the add"
        reads = (call.x, call.scale, call.offset, *call.norm.tracking[:2])
        return self.accesses.obstacle_to_moving(first, node, reads, moved_state(call))

    def _fused_call(self, norm: Norm, chain: Chain) -> NormCall:
        call, node = norm.call, chain.nodes[0]
        last, slopes = chain.nodes[-1], None
        if chain.activation is PRELU:
            slopes = slopes_of(last.args, last.kwargs)
            self.accesses.note_move(chain.add or node, last)
            slopes = slopes if value_of(slopes).dim() else self._add_node(torch.flatten, slopes)
        reads = IF_THAT_FREES_MEMORY if self.exposed.isdisjoint((call.x, last)) else ALWAYS
        tail = tail_of(chain.side_input or call.tail.side_input, chain.activation, slopes, reads)
        slope: Any = chain.activation and symbolic_slope(chain.nodes[-1])
        if slope is not None:
            if slope > (chain.add or node):
                (chain.add or node).prepend(slope)
            tail = tail._replace(negative_slope=slope)
        call = call._replace(tail=tail)
        if norm.kind and (dtype := value_of(call.x).dtype) != value_of(node).dtype:
            # CUDA's autocast. The add would see the dtype too.
            group_norm: Any = call.norm
            widens = chain.add is not None or not is_only_cast_to(last, dtype)
            call = call._replace(norm=group_norm._replace(widens=widens))
        if value_of(chain.nodes[-1]).requires_grad:
            call = self._with_copies(call, norm, chain)
        if norm.product:
            x = self._input_like(call.x, value_of(node))
            scale, offset = (self._add_node(torch.flatten, v) for v in (call.scale, call.offset))
            zeros, ones = (self._add_node(f, scale) for f in (torch.zeros_like, torch.ones_like))
            return _tracked(call._replace(x=x, scale=scale, offset=offset), Tracking(zeros, ones))
        laid_out = norm.kind and norm.kind.laid_out
        if laid_out and not self._keeps_its_layout(norm.call.x, node):
            return call._replace(x=self._add_node(laid_out, call.x))
        return call

    def _keeps_its_layout(self, x: Any, node: fx.Node) -> bool:
        example = value_of(x)
        if fits_both_layouts(example) or not has_torchs_layout(example):
            return False
        if node.target is F.batch_norm or have_one_layout(example, value_of(node)):
            return True
        # torch's would have kept a copy of x, in its own layout.
        return node in self.unseen_layouts and self.accesses.stays_unchanged(x, node)

    def _with_copies(self, call: NormCall, norm: Norm, chain: Chain) -> NormCall:
        """Backward gets copies of what the model's own ops did not keep, and it might overwrite."""
        position, operands = chain.add or chain.nodes[0], (call.x, call.scale, call.offset)

        def copy(value: Any, function: Callable[..., Any] = torch.clone, *more: object) -> Any:
            if value is None or self.accesses.stays_unchanged(value, position):
                return value
            new = self._add_node(function, value, *more)
            new.meta["example_value"] = value_of(value)
            return new

        x, scale, offset, tail = *operands, call.tail
        needs_x = call.norm.of_input or needs_gradient(value_of(scale), value_of(offset))
        keeps_x, keeps_side, _ = backward_keeps(tail, needs_x)
        if keeps_side:
            tail = tail._replace(side_input=copy(tail.side_input))
        if keeps_x and (norm.product or value_of(x).dtype != value_of(chain.nodes[0]).dtype):
            x = copy(x)
        # A norm that needs no gradient itself keeps nothing.
        if (chain.add or tail.slopes is not None) and not any(map(_is_trained, operands)):
            scale = copy(scale, _copy_unless_kept, *operands)
            if x is call.x and keeps_x:
                x = copy(x, _copy_unless_kept, *operands)
        if norm.kind and not norm.kind.keeps_parameters:
            scale = copy(scale)
        if offset is not None and not value_of(offset).is_leaf:
            offset = copy(offset)
        return call._replace(x=x, scale=scale, offset=offset, tail=tail)


def _tracked(call: NormCall, tracking: Tracking) -> NormCall:
    norm: Any = call.norm
    return call._replace(norm=norm._replace(tracking=tracking))


def _is_trained(node: object) -> bool:
    """An example shows how its tensor ends up, but a leaf has been one all along."""
    return (example := tensor_of(node)) is not None and example.requires_grad and example.is_leaf


def _counts_each_run(call: NormCall) -> bool:
    return (
        call.norm.of_input
        and call.norm.tracking.mean is not None
        and not call.norm.tracking.guarded
    )


def _synchronises(node: fx.Node) -> bool:
    return node.target is run_in_graph and from_plain_tuples(*node.args).norm.peers is not None


def _copy_unless_kept(tensor: Tensor, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return tensor if needs_gradient(x, scale, offset) else tensor.clone()


def _torchs_lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    return call_lrn(x, *options_of_torchs(size, alpha, beta, k))


def _laid_out(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
