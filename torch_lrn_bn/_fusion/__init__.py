"""Fuses a batch norm with its add and activation while the model's own forward runs.

`convert` gives a layer a plan: the sites from which it is sure to be followed by an activation.
Called from one, the layer takes its statistics at once, and returns a placeholder for the pure
arithmetic that is left. No layer holds the activation and no code is rewritten, so without the
plan the model is merely unfused. Nothing outlives a call, so nothing can be left half done.
"""

import pkgutil
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._ops.batch_norm import layer as batch_norm
from .._ops.dispatch import is_plain_eager
from .placeholder import wait_for_activation
from .plan import Plan
from .sites import Site, current_stack, kind, meets_another_norm, running_site, site_obstacle

_FORMAT_1_HOOK_ID = -0x4C524E

# A checkpoint's second run must save what its first did, whatever has changed since.
_first_runs: weakref.WeakKeyDictionary[nn.Module, dict[Site, bool]] = weakref.WeakKeyDictionary()


class CanWait(nn.Module):
    """A layer that `convert` can fuse."""

    _plan: Plan | None = None
    _original_keeps_input = True  # for backward, so that the model cannot be overwriting it

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_fusion_plan", None):  # format 2
            self._plan = Plan.of_earlier_format()
        elif isinstance(sizes := vars(self).get("_plan"), dict):
            self._plan = Plan(**sizes)

    def _then(self, y: Any) -> Any:
        """What the layer's forward does with the normalised value."""
        return y

    def _run_or_wait(self, call: batch_norm.LayerCall) -> Tensor:
        if is_dynamo_compiling():
            from .._ops.batch_norm.in_dynamo import run_in_graph

            return run_in_graph(*batch_norm.as_plain_tuples(call))
        plan = self._plan
        if plan is not None and _is_worth_waiting(plan, call) and _may_wait(self, plan, call):
            return wait_for_activation(call, self._original_keeps_input)
        return batch_norm.run(call)


def _is_worth_waiting(plan: Plan, call: batch_norm.LayerCall) -> bool:
    if not isinstance(call.x, Tensor) or call.side_input is not None or call.settings.activation:
        return False
    if type(elements := call.x.numel()) is not int:  # a tracer's, and to compare it would fix it
        return False
    is_training = call.of_batch or batch_norm.records_gradient(call)
    return elements >= (plan.fewest_in_training if is_training else plan.fewest_in_inference)


def _finish_open_plans(layer: CanWait, plan: Plan) -> None:
    """For the outermost running module that holds the layer."""
    _, frames = current_stack(sys.maxsize)
    callers = [frame.f_locals["self"] for frame in reversed(frames)]
    if (key := tuple(map(kind, callers))) in plan.tried:
        return
    for model in callers:
        if any(module is layer for module in model.modules()):
            pkgutil.resolve_name("torch_lrn_bn._convert.analysis:finish_open_plans")(model)
            break
    plan.tried.add(key)  # only now, so that another thread waits for the sites too


def _may_wait(layer: CanWait, plan: Plan, call: batch_norm.LayerCall) -> bool:
    if not (_compat.CAN_FUSE and is_plain_eager((call.scale,)) and is_ordinary(call.x)):
        return False
    if _compat.is_between_compiled_graphs() or not batch_norm.has_fixed_statistics(call):
        return False
    if plan.is_open and not (plan.is_put_off or _compat.is_in_backward()):
        _finish_open_plans(layer, plan)
    site, owner = running_site(layer, plan.sites)
    if site is None:
        return False
    # Every rank must gather in one order, forwards and backwards, even if only some of them fuse.
    if call.peers is not None and meets_another_norm(site):
        return False
    waits = not _compat.has_global_hooks() and any(
        other[:3] == site[:3] and site_obstacle(owner, other) is None for other in plan.sites
    )
    if _compat.saved_tensor_hooks() is None:
        return waits
    decisions = _first_runs.setdefault(layer, {})
    if not _compat.is_in_backward():
        decisions[site] = waits
    return decisions.get(site, waits and not plan.tried)  # it may have been open at the first run


def is_ordinary(x: Tensor) -> bool:
    """A subclass may ride along, but not one that has ops of its own."""
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not x.is_nested


def drop_format_1_plan(owner: nn.Module) -> bool:
    """Format 1 kept a module's plan in two hooks. Returns whether it had them."""
    return _compat.remove_forward_hooks(owner, _FORMAT_1_HOOK_ID) is not None


def has_format_1_plan(owner: nn.Module) -> bool:
    return _compat.has_forward_hook(owner, _FORMAT_1_HOOK_ID)


def enter(sites: object, owner: nn.Module, args: object) -> None:
    """Format 1 pickles name this hook and the next. At the first call they become open plans."""
    if not is_dynamo_compiling() and is_plain_eager(()) and drop_format_1_plan(owner):
        for layer in owner.modules():
            if isinstance(layer, CanWait) and layer._plan is None:
                layer._plan = Plan.of_earlier_format()


def leave(owner: nn.Module, args: object, output: object) -> None:
    """See `enter`."""
