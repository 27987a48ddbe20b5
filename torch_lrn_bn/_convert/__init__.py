"""Moves whole models onto this package's layers, and back."""

import warnings
from numbers import Integral
from typing import TypeVar

from torch import nn

from .._compat import children_of
from .._memory.attached import attach, detach
from ..nn._handled import Handled
from ..nn._norm import NormLayer
from . import class_tables, layers  # noqa: F401  (the first fills in the tables)
from .analysis import analyze
from .plan import Plan
from .report import conversion_report

__all__ = ["conversion_report", "convert", "revert"]

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    *,
    fuse: bool = True,
    min_elements: int | None = None,
    save_memory: bool | None = None,
) -> _Model:
    """Puts the model's norms on this package's kernels: torch's, and those that a handler knows.

    It works in place. The model keeps its class, `state_dict` keys, parameters, hooks and modes.
    It warns if there is nothing to convert.

    Args:
        model: Any module.
        fuse: Whether a norm and the add and activation after it run as one call, wherever
            that computes the same. `conversion_report` tells where.
        min_elements: A layer waits for its activation only where its input has at least so many
            elements, since waiting has a fixed cost. None is a measured default for training and
            one for inference, and 0 always waits.
        save_memory: Whether every call of the model runs as inside `save_memory()`. None leaves
            that as it is, which is off at first.

    Returns:
        `model`.
    """
    layers.check_and_upgrade(model)
    min_elements = _checked_size(min_elements)
    if not isinstance(save_memory, bool | None):
        raise TypeError(f"save_memory must be a bool or None, but got {save_memory!r}")
    for module in model.modules():
        layers.to_ours(module)
    if not any(layers.is_ours(module) for module in model.modules()):
        message = "convert() converted nothing; print conversion_report(model) to see why"
        warnings.warn(message, stacklevel=2)
    analysis = analyze(model) if fuse else None
    _drop_plans(model)
    for module in model.modules():
        if analysis is not None and isinstance(module, NormLayer):
            module._plan = plan = Plan(min_elements, min_elements)
            plan.set_sites(analysis.plan(module))
        if isinstance(module, Handled) and (analysis is None or analysis.unseen_write):
            module._fuses_own_activation = False
    if save_memory is not None:
        (attach if save_memory else detach)(model)
    return model


def _checked_size(min_elements: object) -> int | None:
    if min_elements is None:
        return None
    if not isinstance(min_elements, Integral) or isinstance(min_elements, bool):
        raise TypeError(f"min_elements must be an int or None, but got {min_elements!r}")
    if int(min_elements) < 0:
        raise ValueError(f"min_elements must be at least 0, but got {min_elements}")
    return int(min_elements)


def _drop_plans(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, NormLayer):
            vars(module).pop("_plan", None)
            vars(module).pop("_fuses_own_activation", None)


def revert(model: nn.Module) -> nn.Module:
    """Puts the model on its original layers, in place, so that it loads without this package.

    Args:
        model: Any module, converted or written with this package's layers.

    Returns:
        `model`, or its replacement if it is itself a layer that torch.nn has no class for.
    """
    layers.check_and_upgrade(model)
    _drop_plans(model)
    modules = list(model.modules())
    detach(model)
    replacements = {module: layers.to_stock(module) for module in modules if layers.is_ours(module)}
    for children in map(children_of, modules):
        children.update({name: replacements.get(child, child) for name, child in children.items()})
    return replacements.get(model, model)
