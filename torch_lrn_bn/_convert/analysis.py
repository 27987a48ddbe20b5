"""Decides, from a model's traces, at which sites a norm can wait for its activation."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn
from torch.fx.proxy import TraceError

from .._compat import children_of
from .._graph.calls import is_torchs, step_of, writes_in_place
from .._graph.chains import Chain, find_chain, nodes_between
from .sites import Site, kind
from .stand_in import quiet_and_alone
from .tracing import Trace, can_wait, has_traceable_class, is_builtin, trace_paths
from .unseen_writes import has_unseen_write


class _Unsafe(Exception):
    """Its message tells the user why a layer is not fused."""


class _Returned(_Unsafe):
    """The module's caller may yet apply an activation."""


@dataclass
class Analysis:
    # For each layer: its sites, each with its owner and with what it fuses.
    sites: dict[nn.Module, dict[tuple[Site, nn.Module, str], None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    refusals: dict[nn.Module, _Unsafe] = field(default_factory=dict)
    unseen_write: str | None = None  # why nothing at all is fused

    def plan(self, layer: nn.Module) -> tuple[Site, ...]:
        return tuple(dict.fromkeys(site for site, _, _ in self.sites.get(layer, ())))

    def is_returned(self, layer: nn.Module) -> bool:
        return isinstance(self.refusals.get(layer), _Returned)


def analyze(model: nn.Module) -> Analysis:
    analysis = Analysis()
    # Layers that the modules traced so far have neither fused nor ruled out.
    undecided: set[nn.Module] = {layer for layer in model.modules() if can_wait(layer)}
    layers, searched = list(undecided), set[type]()
    with quiet_and_alone():
        for owner in _children_first(model, set()) if layers else ():
            if has_traceable_class(owner) and any(map(can_wait, owner.modules())):
                _analyze_owner(owner, undecided, analysis)
            elif has_traceable_class(owner) and type(owner) not in searched:
                searched.add(type(owner))
                with contextlib.suppress(TraceError):
                    deque(_traces(owner, set(), analysis), maxlen=0)  # to find unseen writes
    if analysis.unseen_write is not None:
        analysis.sites.clear()
        analysis.refusals = dict.fromkeys(layers, _Unsafe(analysis.unseen_write))
    return analysis


def _traces(owner: nn.Module, unfused: set[nn.Module], analysis: Analysis) -> Iterator[Trace]:
    for trace in trace_paths(owner, unfused):
        if has_unseen_write(trace):
            name = type(owner).__name__
            analysis.unseen_write = f"{name}.forward writes where autograd does not see it"
        yield trace


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _analyze_owner(owner: nn.Module, undecided: set[nn.Module], analysis: Analysis) -> None:
    """A layer is fused only if all its calls, on all paths, can be."""
    found: dict[nn.Module, list[Any]] = defaultdict(list)
    waiting, failure = undecided.intersection(owner.modules()), None
    try:
        for trace in _traces(owner, waiting, analysis):
            for call in trace.layer_calls:
                layer = trace.originals[call.meta["module"]]
                inner = {trace.originals[module] for module in call.meta["enclosing"]}
                is_planned = any(by in inner for _, by, _ in analysis.sites.get(layer, ()))
                if not is_planned and (call.users or not trace.refuses_input):
                    found[layer].append(_site_or_refusal(trace, call, owner))
            failure = failure or (None if trace.refuses_input else trace.failure)
    except TraceError as error:
        found = {layer: [_untraceable(owner, str(error))] for layer in {*waiting, *found}}

    for layer, results in found.items():
        refusals = [result for result in results if isinstance(result, _Unsafe)]
        final = [refusal for refusal in refusals if not isinstance(refusal, _Returned)]
        if refusals:
            analysis.refusals[layer] = (final or refusals)[0]
        else:
            analysis.sites[layer].update(dict.fromkeys(results))
            analysis.refusals.pop(layer, None)
        if final or not refusals:
            undecided.discard(layer)
    for layer in waiting - found.keys() if failure else ():
        analysis.refusals[layer] = _untraceable(owner, failure)


def _untraceable(owner: nn.Module, failure: str | None) -> _Unsafe:
    return _Unsafe(f"{type(owner).__name__}.forward does not trace ({failure})")


def _site_or_refusal(trace: Trace, call: fx.Node, owner: nn.Module) -> Any:
    chain = find_chain(call, _objection)
    try:
        _check_chain(trace, chain)
        return _site(trace, chain), owner, str(chain)
    except _Unsafe as refusal:
        return refusal.with_traceback(None)


def _objection(chain: Chain, node: fx.Node) -> str | None:
    if reason := chain.nodes[0].meta["module"]._kind.objection_to(step_of(node)):
        return reason
    first: Any = node.args[0]
    if first not in chain.names and "stack" in first.meta:
        return "its output is added to that of another norm, which comes first"
    return None


def _placeholders(chain: Chain) -> list[fx.Node]:
    """The values that are still placeholders after the activation."""
    return [node for node in chain.nodes if chain.activation is None or node not in chain.names]


def _check_chain(trace: Trace, chain: Chain) -> None:
    """Refuses what would notice that the arithmetic runs late."""
    if trace.still_referenced.intersection(_placeholders(chain)) and not trace.refuses_input:
        raise (
            _untraceable(trace.copy, trace.failure)
            if trace.failure
            else _Unsafe("its output is stored")
        )
    if chain.activation is None:
        is_returned = [user.op for user in chain.users] == ["output"]
        raise (_Returned if is_returned else _Unsafe)(chain.reason)
    call, *steps = chain.nodes
    if call.meta["state"].saved_tensor_hooks != trace.base_state.saved_tensor_hooks:
        raise _Unsafe("it runs in a checkpoint, or under other hooks for saved tensors")
    if any(step.meta["state"] != call.meta["state"] for step in steps):
        raise _Unsafe("its output goes to an autograd.Function, a checkpoint or a grad mode")
    between = nodes_between(call, chain.nodes[-1])
    for node in between:
        if not _is_known(node):
            raise _Unsafe("code that cannot be traced runs before its activation")
        if node not in chain.nodes and writes_in_place(node):
            # A shortcut may work in place on what one of its own layers has just made.
            target: Any = node.args[0] if node.args and "out" not in node.kwargs else None
            is_new = target in between and hasattr(target.meta.get("module"), "weight")
            if not is_new or (chain.add is not None and node > chain.add):
                raise _Unsafe("a tensor is modified in place before its activation")


def _is_known(node: fx.Node) -> bool:
    if node.op == "call_module":
        return is_builtin(node.meta["module"]) and not hasattr(node.meta["module"], "inplace")
    return node.op == "get_attr" or is_torchs(node)


def _site(trace: Trace, chain: Chain) -> Site:
    """Guards all that happens while a placeholder exists."""
    call = chain.nodes[0]
    times = [node.meta.get("last_time", len(trace.events)) for node in _placeholders(chain)]
    events = trace.events[call.meta["time"] : max([chain.nodes[-1].meta["time"], *times])]
    if unguarded := [event for event in events if isinstance(event, str)]:
        raise _Unsafe(f"{unguarded[0]} could use its output in another way")
    modules = [m for m in (*call.meta["enclosing"], *events) if isinstance(m, nn.Module)]
    module_guards = {
        (trace.paths[module], kind(module), len(children_of(module))): None
        for module in modules
        if module is not trace.copy
    }
    branch_guards = dict.fromkeys(event for event in events if isinstance(event, tuple))
    path = trace.paths[call.meta["module"]]
    return call.meta["stack"], kind(trace.copy), path, (*module_guards,), (*branch_guards,)
