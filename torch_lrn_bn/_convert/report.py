"""Tells what convert() has made of each layer."""

from torch import nn

from .._graph.kinds import is_normalization
from .._graph.report import (
    ConversionReport,
    LayerReport,
)
from ..nn._handled import Handled
from ..nn._norm import NormLayer
from . import layers
from .analysis import Analysis, analyze
from .plan import plan_of
from .sites import site_obstacle


def conversion_report(model: nn.Module) -> ConversionReport:
    """Which of the model's layers are converted and fused as it stands now, and why others are not.

    It traces the model as `convert` does, and changes nothing.

    Args:
        model: Any module. For the compile backends, see `backend_report`.

    Returns:
        A report on the normalization layers of every kind. Print it for a table.
    """
    layers.check_and_upgrade(model)
    analysis = analyze(model)
    return ConversionReport(
        tuple(
            _describe(name, layer, analysis)
            for name, layer in model.named_modules()
            if is_normalization(layer)
        )
    )


def _describe(name: str, layer: nn.Module, analysis: Analysis) -> LayerReport:
    converted, reason = layers.is_ours(layer), layers.obstacle(layer)
    if reason or not converted:
        return LayerReport(name, converted, None, reason or "convert() has not seen it")
    if not isinstance(layer, NormLayer):
        return LayerReport(name, True, None, None)
    if activation := getattr(layer, "activation", None):
        return LayerReport(name, True, activation, None)
    if isinstance(layer, Handled) and (step := layer._own_activation()):
        return LayerReport(name, True, step.name, None)
    patterns, reason = set(), str(analysis.refusals.get(layer, "no traced forward calls it"))
    for site, owner, pattern in analysis.sites.get(layer, ()):
        if (plan := plan_of(layer)) is None or not (plan.is_open or site in plan.sites):
            reason = "convert(model, fuse=True) would fuse it"
        elif obstacle := site_obstacle(owner, site):
            reason = obstacle
        else:
            patterns.add(pattern)
    if not patterns:
        return LayerReport(name, True, None, reason)
    is_skipped = layer._plan is not None and layer._plan.last_input_was_small
    caveat = "its last input was under min_elements" if is_skipped else None
    return LayerReport(name, True, " or ".join(sorted(patterns)), caveat)
