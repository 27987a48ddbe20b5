"""Moves whole models onto this package's layers, and back."""

import warnings
from typing import TypeVar

from torch import nn

from .._compat import children_of, missing_for_fusion
from .._fusion import drop_format_1_plan
from . import layers
from .analysis import Analysis, analyze
from .report import ConversionReport, LayerReport, conversion_report

__all__ = ["ConversionReport", "LayerReport", "conversion_report", "convert", "revert"]

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model, *, fuse: bool = True) -> _Model:
    """Puts the model's LRN and batch norm layers on this package's kernels, in place.

    The model keeps its class, `state_dict` keys, parameters, hooks and modes. It warns if there is
    nothing to convert.

    Args:
        model: Any module.
        fuse: Whether a batch norm and the add and activation after it run as one call, wherever
            that computes the same. `conversion_report` tells where.

    Returns:
        `model`.
    """
    layers.check_is_module(model)
    for module in model.modules():
        layers.to_ours(module)
    if not any(layers.is_ours(module) for module in model.modules()):
        message = "convert() converted nothing; print conversion_report(model) to see why"
        warnings.warn(message, stacklevel=2)
    elif fuse and (missing := missing_for_fusion()):
        warnings.warn(f"this torch has no {missing[0]}, so convert() fuses nothing", stacklevel=2)
        fuse = False
    _set_plans(model, analyze(model) if fuse else Analysis())
    return model


def _set_plans(model: nn.Module, analysis: Analysis) -> None:
    for module in model.modules():
        drop_format_1_plan(module)
        vars(module).pop("_fusion_plan", None)
        if plan := analysis.plan(module):
            vars(module)["_fusion_plan"] = plan


def revert(model: nn.Module) -> nn.Module:
    """Puts the model on its original layers, in place, so that it loads without this package.

    Args:
        model: Any module, converted or written with this package's layers.

    Returns:
        `model`, or its replacement if it is itself a layer that torch.nn has no class for.
    """
    layers.check_is_module(model)
    _set_plans(model, Analysis())
    modules = list(model.modules())
    replacements = {module: layers.to_stock(module) for module in modules if layers.is_ours(module)}
    for children in map(children_of, modules):
        children.update({name: replacements.get(child, child) for name, child in children.items()})
    return replacements.get(model, model)
