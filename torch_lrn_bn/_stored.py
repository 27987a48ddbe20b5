"""Every migration of what earlier releases have stored. `tests/released/` has files of each format.

A plan is pickled as its two sizes, under `_plan`. Format 2 had `_fusion_plan` instead, and format 1
two hooks on each module whose forward it fused. Both always waited in training.
"""

import sys
from operator import attrgetter
from types import ModuleType

import torch
from torch import Tensor, nn

from . import _compat

_EARLIER_PLAN = {"training": 0, "inference": None}
_FORMAT_1_HOOK_ID = -0x4C524E
_OLD_PATHS = {
    "_fusion.enter": "_stored.enter",
    "_fusion.leave": "_stored.leave",
    "nn._handled._new_handled_layer": "nn.unpickle_handled_layer",
    "_convert.report.ConversionReport": "ConversionReport",
    "_convert.report.LayerReport": "LayerReport",
}


def upgrade_layer(layer: nn.Module) -> None:
    """Of a norm layer whose state has just been set."""
    state = vars(layer)
    if state.pop("_fusion_plan", None):
        state["_plan"] = _EARLIER_PLAN
    if hasattr(type(layer), "activation"):
        is_ignored = (
            isinstance(state.get("negative_slope"), Tensor) and layer.activation != "leaky_relu"
        )
        if is_ignored or not hasattr(layer, "negative_slope"):
            state["negative_slope"] = 0.01


def upgrade_model(model: nn.Module) -> None:
    """Format 1's hooks give way to plans. Nothing sees the whole model while it is unpickled."""
    for owner in model.modules():
        if _compat.remove_forward_hooks(owner, lambda key, _: key == _FORMAT_1_HOOK_ID):
            for layer in owner.modules():
                if getattr(layer, "_plan", ...) is None and hasattr(layer, "_make_plan"):
                    layer.__setstate__({"_plan": _EARLIER_PLAN})


def enter(sites: object, owner: nn.Module, args: object) -> None:
    if not (torch.compiler.is_compiling() or _compat.is_watched(())):
        upgrade_model(owner)


def leave(owner: nn.Module, args: object, output: object) -> None:
    """`enter` has removed it by the time that it would run."""


enter.__module__ = leave.__module__ = "torch_lrn_bn._fusion"  # if they are pickled again first


def open_old_paths() -> None:
    """Once the package has been imported."""
    for old, new in _OLD_PATHS.items():
        module, _, name = f"torch_lrn_bn.{old}".rpartition(".")
        value = attrgetter(new)(sys.modules["torch_lrn_bn"])
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
        if module.endswith("_handled"):
            torch.serialization.add_safe_globals([(value, f"{module}.{name}")])
