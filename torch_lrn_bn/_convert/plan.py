"""What `convert` leaves on a layer, to fuse it while the model's own forward runs.

A plan holds the sites from which the layer is sure to be followed by an activation. Called from
one, the layer has its side effects at once, and returns a placeholder for the pure arithmetic that
is left. No layer holds the activation and no code is rewritten, so without the plan the model is
merely unfused. Nothing outlives a call, so nothing can be left half done.
"""

import math
import weakref
from collections import OrderedDict

from torch import Tensor, nn

from .. import _compat
from .._memory.block import other_hooks
from .._ops.batch_norm import BatchNorm
from .._ops.dispatch import is_plain_eager
from .._ops.norm.call import has_fixed_statistics, records_gradient, run
from .._ops.norm.kind import NormCall
from ..nn._norm import NormLayer
from . import analysis
from .placeholder import wait_for_activation
from .sites import Site, callers, kind, meets_another_norm, running_site, site_obstacle

# Waiting costs more than it saves on fewer elements; see docs/contributing/benchmarks.md.
_FEWEST_IN_TRAINING = 1 << 17
_FEWEST_IN_INFERENCE = 1 << 21

# A checkpoint's second run must save what its first did, whatever has changed since.
_first_runs: weakref.WeakKeyDictionary[nn.Module, dict[Site, bool]] = weakref.WeakKeyDictionary()


class Plan:
    """The sites at which a layer waits, and from how many elements on; None is the default.

    Sites hold line numbers, so a pickle gets only the sizes. A loaded plan is *open*: it gets its
    sites when the layer is next called, from the code as it is then.
    """

    def __init__(self, training: int | None, inference: int | None) -> None:
        self.sizes = {"training": training, "inference": inference}
        self.last_input_was_small = False
        self.tried: set[object] = set()  # the callers that have left it open
        self.set_sites((), is_open=True)

    def set_sites(self, sites: tuple[Site, ...], is_open: bool = False) -> None:
        self.sites, self.is_open = sites, is_open
        self.fewest_in_training = self._fewest("training", _FEWEST_IN_TRAINING)
        self.fewest_in_inference = self._fewest("inference", _FEWEST_IN_INFERENCE)

    def _fewest(self, mode: str, default: int) -> float:
        if not (self.sites or self.is_open):
            return math.inf
        return default if (size := self.sizes[mode]) is None else size

    def run(self, layer: NormLayer, call: NormCall) -> Tensor:
        x, _, _, norm, tail = call
        # A tracer's size is no int, and to compare it would fix it.
        is_known = isinstance(x, Tensor) and type(x.numel()) is int
        if not is_known or tail.side_input is not None or tail.activation:
            return run(call)
        is_training = records_gradient(call) or (norm.of_input and isinstance(norm, BatchNorm))
        fewest = self.fewest_in_training if is_training else self.fewest_in_inference
        self.last_input_was_small = is_small = x.numel() < fewest
        if not is_small and _may_wait(layer, self, call):
            return wait_for_activation(call, layer._original_keeps_input)
        return run(call)

    def __deepcopy__(self, memo: object) -> "Plan":
        plan = Plan(**self.sizes)
        plan.set_sites(self.sites, self.is_open)
        return plan

    def __reduce__(self) -> tuple[object, ...]:
        return OrderedDict, (), None, None, iter(self.sizes.items())  # which weights_only loads


def plan_of(layer: nn.Module) -> Plan | None:
    return layer._plan if isinstance(layer, NormLayer) and isinstance(layer._plan, Plan) else None


def _finish_open_plans(layer: NormLayer, plan: Plan) -> None:
    """In the outermost running module that holds the layer.

    A plan stays open if some larger model may yet apply an activation to what that returns.
    """
    models = callers()
    if (key := tuple(map(kind, models))) in plan.tried:
        return
    model = next((model for model in models if layer in model.modules()), layer)
    found = analysis.analyze(model)
    for module in model.modules():
        if (other := plan_of(module)) and other.is_open:
            sites = tuple(dict.fromkeys(other.sites + found.plan(module)))
            other.set_sites(sites, is_open=found.is_returned(module))
    plan.tried.add(key)  # only now, so that another thread waits for the sites too


def _may_wait(layer: NormLayer, plan: Plan, call: NormCall) -> bool:
    if not (is_plain_eager((call.scale,)) and _compat.has_no_ops_of_its_own(call.x)):
        return False
    if _compat.is_between_compiled_graphs() or not has_fixed_statistics(call.norm):
        return False
    if plan.is_open and not _compat.is_in_backward():
        _finish_open_plans(layer, plan)
    site, owner = running_site(layer, plan.sites)
    if site is None:
        return False
    # Every rank must gather in one order, forwards and backwards, even if only some of them fuse.
    if call.norm.peers is not None and meets_another_norm(site):
        return False
    waits = not _compat.has_global_hooks() and any(
        other[:3] == site[:3] and site_obstacle(owner, other) is None for other in plan.sites
    )
    if other_hooks() is None:
        return waits
    decisions = _first_runs.setdefault(layer, {})
    if not _compat.is_in_backward():
        decisions[site] = waits
    return decisions.get(site, waits and not plan.tried)  # it may have been open at the first run


NormLayer._make_plan = Plan
