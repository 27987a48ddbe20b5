"""Fuses a batch norm with its add and activation while the model's own forward runs.

`convert` gives a layer a plan: the sites from which it is sure to be followed by an activation.
Called from one, the layer takes its statistics at once, and returns a placeholder for the pure
arithmetic that is left. No layer holds the activation and no code is rewritten, so without the
plan the model is merely unfused. Nothing outlives a call, so nothing can be left half done.
"""

import pkgutil
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._ops.batch_norm import layer as batch_norm
from .._ops.dispatch import is_plain_eager
from .placeholder import wait_for_activation
from .sites import Site, meets_another_norm, running_site, site_obstacle

# In inference, waiting costs more than a pass over fewer elements than this.
FEWEST_ELEMENTS = 1 << 21
_FORMAT_1_HOOK_ID = -0x4C524E

# A checkpoint's second run must save what its first did, whatever has changed since.
_first_runs: weakref.WeakKeyDictionary[nn.Module, dict[Site, bool]] = weakref.WeakKeyDictionary()


class CanWait(nn.Module):
    """A layer that `convert` can fuse."""

    _fusion_plan: tuple[Site, ...] = ()
    _original_keeps_input = True  # for backward, so that the model cannot be overwriting it

    def _then(self, y: Any) -> Any:
        """What the layer's forward does with the normalised value."""
        return y

    def _run_or_wait(self, call: batch_norm.LayerCall) -> Tensor:
        if is_dynamo_compiling():
            from .._ops.batch_norm.in_dynamo import run_in_graph

            return run_in_graph(*batch_norm.as_plain_tuples(call))
        if self._fusion_plan and _is_worth_waiting(call) and _may_wait(self, call):
            return wait_for_activation(call, self._original_keeps_input)
        return batch_norm.run(call)


def _is_worth_waiting(call: batch_norm.LayerCall) -> bool:
    if not isinstance(call.x, Tensor) or call.side_input is not None or call.settings.activation:
        return False
    return call.of_batch or batch_norm.records_gradient(call) or call.x.numel() >= FEWEST_ELEMENTS


def _may_wait(layer: CanWait, call: batch_norm.LayerCall) -> bool:
    if not (_compat.CAN_FUSE and is_plain_eager((call.scale,)) and is_ordinary(call.x)):
        return False
    if _compat.is_between_compiled_graphs() or not batch_norm.has_fixed_statistics(call):
        return False
    site, owner = running_site(layer, layer._fusion_plan)
    if site is None:
        return False
    # Every rank must gather in one order, forwards and backwards, even if only some of them fuse.
    if call.peers is not None and meets_another_norm(site):
        return False
    waits = not _compat.has_global_hooks() and any(
        other[:3] == site[:3] and site_obstacle(owner, other) is None
        for other in layer._fusion_plan
    )
    if _compat.saved_tensor_hooks() is None:
        return waits
    decisions = _first_runs.setdefault(layer, {})
    if not _compat.is_in_backward():
        decisions[site] = waits
    return decisions.get(site, waits)


def is_ordinary(x: Tensor) -> bool:
    """A subclass may ride along, but not one that has ops of its own."""
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not x.is_nested


def drop_format_1_plan(owner: nn.Module) -> bool:
    """Format 1 kept a module's plan in two hooks. Returns whether it had them."""
    return _compat.remove_forward_hooks(owner, _FORMAT_1_HOOK_ID) is not None


def has_format_1_plan(owner: nn.Module) -> bool:
    return _compat.has_forward_hook(owner, _FORMAT_1_HOOK_ID)


def enter(sites: object, owner: nn.Module, args: object) -> None:
    """Format 1 pickles name this hook and the next. It plans their fusion at the first call."""
    if not is_dynamo_compiling() and is_plain_eager(()) and drop_format_1_plan(owner):
        pkgutil.resolve_name("torch_lrn_bn._convert.analysis:plan_again")(owner)


def leave(owner: nn.Module, args: object, output: object) -> None:
    """See `enter`."""
