"""The second pass: replaces each norm [+ add] [+ activation] of one graph by one call."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._compat import checkpoint_context
from .._graph.backend_report import LEFT_TO_INDUCTOR, Finding, origin_of
from .._graph.calls import name_of_call, step_of
from .._graph.chains import Chain, find_chain, nodes_between
from .._graph.report import LayerReport
from .._ops.activations import ACTIVATIONS, NO_ACTIVATION
from .._ops.channel_norms import ChannelNorm
from .._ops.lrn import call_lrn, options_of_torchs
from .._ops.norm.call import as_plain_tuples, from_plain_tuples, needs_gradient, run_in_graph
from .._ops.norm.kind import NormCall
from .._ops.norm.model_tail import keeps_its_output, kept_beyond_stock, tail_of, takes_slopes
from .._ops.norm.running_stats import Tracking
from .._ops.norm.steps import IDENTITY, PRELU, slopes_of
from .._ops.norm.tail import ALWAYS, IF_THAT_FREES_MEMORY
from ..nn._layouts import has_torchs_layout, laid_out_in_order, plainly_contiguous
from .accesses import Accesses
from .algebra import REDUCTIONS
from .effects import EFFECT, Effect, effect_of
from .exposure import exposed_values
from .found import ALREADY_OURS, Found, FoundNorm
from .layout_ops import HANDS_ON_LAYOUT, KEEPS_ITS_OUTPUT, ONLY_LAYS_OUT
from .modulation import modulated
from .recognise import counting_before
from .steps import step_in_graph, symbolic_slope
from .strides import UNKNOWN_STRIDES, has_unknown_strides
from .values import (
    are_equal,
    fits_both_layouts,
    have_one_layout,
    tensor_of,
    value_of,
)

_Outcome = tuple[bool, str | None, str | None]  # whether it runs on the kernels, fused, reason


class Fuser:
    def __init__(
        self,
        module: fx.GraphModule,
        accesses: Accesses,
        for_inductor: bool,
        runs_again: bool,
    ) -> None:
        """`runs_again` is for the body of a checkpoint that runs eagerly."""
        self.graph, self.accesses = module.graph, accesses
        self.for_inductor, self.runs_again = for_inductor, runs_again
        self.has_policy = runs_again and checkpoint_context(module) is not None
        # Inductor has no writes but those of its graph, and a checkpoint's body keeps nothing.
        effects = {} if for_inductor else accesses.effects
        self.revealed = exposed_values(self.graph, effects, with_outputs=False)
        self.exposed = exposed_values(self.graph, effects, not (runs_again or for_inductor))
        self._replacements: dict[fx.Node, fx.Node] = {}

    def fuse(self, norms: Mapping[fx.Node, Found]) -> list[Finding]:
        findings = []
        for node, found in norms.items():
            parts = found.parts if isinstance(found, FoundNorm) else ()
            if self._replacements.keys().isdisjoint((*parts, node)):
                reductions = [part for part in parts if name_of_call(part) in REDUCTIONS]
                name, layer_class, layer_id = origin_of(reductions[0] if reductions else node)
                found = fx.map_arg(found, lambda old: self._replacements.get(old, old))  # type: ignore[type-var]
                row = LayerReport(name, *self._rewrite(node, found))
                findings.append(Finding(row, layer_class, layer_id))
        return findings

    def _rewrite(self, node: fx.Node, found: Found) -> _Outcome:
        if isinstance(found, str):
            return (True, None, None) if found == ALREADY_OURS else (False, None, found)
        if isinstance(found, FoundNorm):
            longer = modulated(node, found)
            if longer is None or self._obstacle_to_joining(*longer):
                return self._replace_norm(node, found)
            _, fused, reason = self._replace_norm(*longer)
            return True, f"scale-shift + {fused}" if fused else "scale-shift", reason
        with self.graph.inserting_before(node):
            x = self._input_like(found.x, value_of(node), value_of(found.x))
            new = self._add_node(_torchs_lrn, x, *found.options)
        self._replace([node], new)
        return True, None, None

    def _add_node(self, function: Callable[..., object], *args: Any) -> Any:
        new = self.graph.call_function(function, args)
        new.meta[EFFECT] = Effect.VIEW
        return new

    def _input_like(self, x: object, result: Tensor, example: Tensor) -> Any:
        """`x` with the dtype and layout of `result`, which the kernels hand on."""
        if not have_one_layout(example, result):
            x = self._add_node(laid_out_in_order, x, result.dim_order())
        if fits_both_layouts(example):
            x = self._add_node(plainly_contiguous, x)
        return x if example.dtype == result.dtype else self._add_node(_cast, x, result.dtype)

    def _replace(self, nodes: list[fx.Node], new: fx.Node) -> None:
        """A value on the way has no user left, but those that read its shape."""
        new.meta = nodes[-1].meta | new.meta | {HANDS_ON_LAYOUT: True, EFFECT: Effect.FRESH}
        self.accesses.note_replacement(nodes[-1], new)
        for values in self.exposed, self.revealed:
            values.update([new] if nodes[-1] in values else [])
        for node in reversed(nodes):
            self._replacements[node] = new
            node.replace_all_uses_with(new)
            self.graph.erase_node(node)

    def _obstacle_to_joining(self, node: fx.Node, norm: FoundNorm) -> str | None:
        """Of a norm that is written in several calls, and runs where the last one stands."""
        if norm.parts and self.accesses.obstacle_to_moving(norm.parts[0], node, norm.reads, ()):
            return "a call that may change its operands or the grad mode comes within it"
        return None

    def _replace_norm(self, node: fx.Node, norm: FoundNorm) -> _Outcome:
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
        if reason := self._obstacle_to_joining(node, norm):
            return False, None, reason
        if not self.for_inductor and (counting := counting_before(node)) is not None:
            tracking = call.norm.tracking._replace(batches=counting.all_input_nodes[0])
            call = _tracked(call, tracking)
            norm = norm._replace(call=call)
            self.graph.erase_node(counting)
        chain = find_chain(node, partial(self._objection, norm), step_in_graph)
        self.accesses.note_move((*norm.parts, node)[0], chain.add or node)
        # The statistics move only as far as they must, which is to the add.
        with self.graph.inserting_before(chain.add or node):
            new = self._add_node(run_in_graph, *as_plain_tuples(self._fused_call(norm, chain)))
        if chain.activation is not None and keeps_its_output(chain.activation):
            new.meta[KEEPS_ITS_OUTPUT] = True
        if [user.op for user in chain.users] == ["output"]:
            chain.reason = "its output leaves the graph, so nothing after it is seen"
        self._replace([*norm.parts, *chain.nodes], new)
        return True, str(chain) or None, None if chain.activation else chain.reason

    def _objection(self, norm: FoundNorm, chain: Chain, node: fx.Node) -> str | None:
        call, step = norm.call, step_in_graph(node)
        assert step is not None
        if reason := call.norm.objection_to(step):
            return reason
        is_exposed = not self.exposed.isdisjoint((call.x, node)) and value_of(node).requires_grad
        if is_exposed and keeps_its_output(step) and not call.norm.takes_side_input:
            return "its input or output may be written to where autograd does not see it"
        if step.name == "add":
            return self._objection_to_add(norm, chain, node)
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

    def _objection_to_add(self, found: FoundNorm, chain: Chain, node: fx.Node) -> str | None:
        call, first = found.call, chain.nodes[0]
        norm, result = value_of(first), tensor_of(node)
        side = tensor_of(next(arg for arg in node.args if arg not in chain.names))
        if call.tail.side_input is not None:
            return "it is given a side input already"
        if side is None or result is None or (side.dtype, side.device) != (norm.dtype, norm.device):
            return "what is added to it has another type"
        is_first = node.args[0] in chain.names  # a sum has the layout of its first operand
        is_alike = have_one_layout(result, norm) and not has_unknown_strides(node)
        keeps_layout = is_first or (is_alike and has_torchs_layout(norm))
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
        return self.accesses.obstacle_to_moving(first, node, found.reads, found.moved_state)

    def _fused_call(self, norm: FoundNorm, chain: Chain) -> NormCall:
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
        is_spelled = isinstance(call.norm, ChannelNorm) and node.target is not run_in_graph
        if (norm.kind or is_spelled) and (dtype := value_of(call.x).dtype) != value_of(node).dtype:
            # Autocast. The add would see the dtype too.
            widens = chain.add is not None or not _is_only_cast_to(last, dtype)
            call = call._replace(norm=call.norm._replace(widens=widens))
        if value_of(last).requires_grad:
            call = self._with_copies(call, norm, chain)
        for name, derived in zip(("scale", "offset"), norm.derived, strict=True):
            if derived is not None:
                call = call._replace(**{name: self._add_node(derived.function, *derived.arguments)})
        if is_spelled:
            if have_one_layout(value_of(norm.call.x), value_of(node)):
                return call
            return call._replace(
                x=self._add_node(laid_out_in_order, call.x, value_of(node).dim_order())
            )
        if norm.parts and not norm.kind:  # frozen arithmetic, whose vectors still have x's rank
            x = self._input_like(call.x, value_of(node), value_of(norm.call.x))
            scale, offset = (self._add_node(torch.flatten, v) for v in (call.scale, call.offset))
            zeros, ones = (self._add_node(f, scale) for f in (torch.zeros_like, torch.ones_like))
            return _tracked(call._replace(x=x, scale=scale, offset=offset), Tracking(zeros, ones))
        if norm.kind and norm.kind.laid_out and not _keeps_its_layout(value_of(norm.call.x), node):
            x = self._add_node(norm.kind.laid_out, call.x)
            x.meta |= {"example_value": value_of(node), UNKNOWN_STRIDES: has_unknown_strides(node)}
            # In another layout than the result's, torch's norm would have kept a copy of x.
            if have_one_layout(
                value_of(norm.call.x), value_of(node)
            ) or self.accesses.stays_unchanged(call.x, node):  # type: ignore[arg-type]
                x.meta[ONLY_LAYS_OUT] = True
            return call._replace(x=x)
        return call

    def _with_copies(self, call: NormCall, norm: FoundNorm, chain: Chain) -> NormCall:
        """Backward gets copies of what the model's own ops did not keep, and it might overwrite."""
        position, operands = chain.add or chain.nodes[0], (call.x, call.scale, call.offset)

        def copy(value: Any, is_needed: bool, is_needed_unless_trained: bool = False) -> Any:
            if value is None or self.accesses.stays_unchanged(value, position):
                return value
            if not (is_needed or is_needed_unless_trained):
                return value
            unless_kept = () if is_needed else operands
            new = self._add_node(_copy_unless_kept, value, *unless_kept)
            new.meta |= {"example_value": value_of(value), HANDS_ON_LAYOUT: True}
            return new

        x, scale, offset, tail = *operands, call.tail
        needs_x = call.norm.of_input or needs_gradient(value_of(scale), value_of(offset))
        stock_keeps_x = norm.stock_keeps_x and value_of(x).dtype == value_of(chain.nodes[0]).dtype
        if isinstance(call.norm, ChannelNorm) and x in self.exposed:
            stock_keeps_x = False  # backward takes the statistics again, and stock's keeps them
        of_x, _, of_side = kept_beyond_stock(tail, needs_x, stock_keeps_x, is_trained=True)
        maybe = kept_beyond_stock(tail, needs_x, stock_keeps_x, any(map(_is_trained, operands)))
        return call._replace(
            x=copy(x, of_x, maybe[0]),
            scale=copy(scale, bool(norm.kind and not norm.kind.keeps_parameters), maybe[1]),
            offset=copy(offset, offset is not None and not value_of(offset).is_leaf),
            tail=tail._replace(side_input=copy(tail.side_input, of_side)),
        )


def _keeps_its_layout(x: Tensor, node: fx.Node) -> bool:
    if fits_both_layouts(x) or not has_torchs_layout(x) or has_unknown_strides(node):
        return False
    return node.target is F.batch_norm or have_one_layout(x, value_of(node))


def _is_only_cast_to(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether it goes to one convolution or linear layer alone, which runs in that dtype."""

    def casts(user: fx.Node) -> bool:
        if step_of(user) is IDENTITY:
            return _is_only_cast_to(user, dtype)
        is_product = (
            name_of_call(user).startswith(("conv", "linear")) and effect_of(user) is Effect.FRESH
        )
        is_its_input = user.args[:1] == (node,) and node not in user.args[1:]
        return is_product and is_its_input and value_of(user).dtype == dtype

    return len(node.users) == 1 and casts(next(iter(node.users)))


def _tracked(call: NormCall, tracking: Tracking) -> NormCall:
    return call._replace(norm=call.norm._replace(tracking=tracking))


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


def _copy_unless_kept(tensor: Tensor, *operands: Tensor) -> Tensor:
    return tensor if needs_gradient(*operands) else tensor.clone()


def _torchs_lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    return call_lrn(x, *options_of_torchs(size, alpha, beta, k))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
