"""Moves single layers between torch.nn and this package.

A drop-in changes class in place, which keeps its parameters, hooks, mode and every reference to it.
"""

import warnings
from typing import Any

import torch
from torch import nn as torch_nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from .. import _compat, _stored, nn
from .._graph.kinds import DROP_INS, has_kernel, no_kernel_for
from .._ops.activations import DEFAULT_SLOPE
from ..nn._batch_norm_base import BatchNormBase
from ..nn._fused import FusedLayer
from ..nn._handled import Handled, handled_class
from ..nn._norm import NormLayer
from ..nn._torch_exceptions import allow_on_cpu, guard_against_converters
from . import stock_graphs
from .tracing import is_builtin

_STOCK = {ours: stock for stock, ours in DROP_INS.items()} | {nn.ReLU: torch_nn.ReLU}
_FUSED = {nn.FusedBatchNorm: torch_nn.BatchNorm1d, nn.FusedGroupNorm: torch_nn.GroupNorm}
_OURS = (NormLayer, nn.LRN, nn.LocalResponseNorm, nn.ReLU)


def check_and_upgrade(model: object) -> None:
    if not isinstance(model, torch_nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    _stored.upgrade_model(model)


def is_ours(module: torch_nn.Module) -> bool:
    return isinstance(module, _OURS)


def obstacle(layer: torch_nn.Module) -> str | None:
    """Why a normalization layer has to stay as it is."""
    if isinstance(layer, torch_nn.CrossMapLRN2d):
        return "its window is not LRN's: it never drops channel 0"
    if isinstance(layer, Handled) or handled_class(layer):
        return None
    if type(layer) in (torch_nn.LayerNorm, torch_nn.RMSNorm):
        return f"only the backend takes torch's own {type(layer).__name__}"
    if not has_kernel(layer):
        return f"{no_kernel_for(layer)} that a handler knows"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy, and has yet to see an input"
    if not is_builtin(layer):
        return f"{type(layer).__name__} has its own forward"
    if is_ours(layer) or type(layer) in DROP_INS:
        return None
    if is_parametrized(layer):
        return "it is parametrized"
    return f"it would lose its class, {type(layer).__name__}"


def to_ours(layer: torch_nn.Module) -> None:
    cls = DROP_INS.get(type(layer)) or (None if is_ours(layer) else handled_class(layer))
    if cls is not None and not obstacle(layer):
        change_class(layer, cls)


def change_class(layer: torch_nn.Module, cls: type) -> None:
    layer.__class__ = cls
    if isinstance(layer, BatchNormBase) and not layer._is_plain():
        guard_against_converters()
    if isinstance(layer, nn.SyncBatchNorm):
        layer.negative_slope = getattr(layer, "negative_slope", DEFAULT_SLOPE)
        allow_on_cpu(nn.SyncBatchNorm)


def to_stock(layer: Any) -> torch_nn.Module:
    """The layer itself where torch.nn has a class for it, and otherwise its replacement."""
    cls = type_before_parametrizations(layer)
    if issubclass(cls, Handled):
        original = cls._original_class
        if isinstance(layer, nn.SyncBatchNorm) and not issubclass(original, torch_nn.SyncBatchNorm):
            del layer.process_group
            warnings.warn(f"revert() leaves a {cls.__name__} unsynchronised", stacklevel=4)
        _set_class(layer, original)
        if isinstance(layer, _compat.BatchNorm):
            _drop_extensions(layer)
        return layer
    if cls is nn.LRN:
        return _stock_lrn(layer)
    if cls in (nn.FusedLayerNorm, nn.FusedRMSNorm, nn.GlobalResponseNorm):
        return _take_over(stock_graphs.channel_norm(layer), layer)
    if cls not in _FUSED and cls not in _STOCK:
        message = f"revert() left a {cls.__name__}, which is a subclass of a torch_lrn_bn layer"
        warnings.warn(message, stacklevel=4)
        return layer
    activation, slope = getattr(layer, "activation", None), getattr(layer, "negative_slope", 0)
    channels_last = isinstance(layer, FusedLayer | BatchNormBase) and stock_graphs.is_channels_last(
        layer
    )
    needs_graph = cls in _FUSED or activation is not None or channels_last
    _set_class(layer, (_STOCK | _FUSED)[cls])
    if cls is nn.ReLU:
        layer.inplace = vars(layer).get("inplace", False)
    elif isinstance(layer, _compat.BatchNorm) or cls in _FUSED:
        _drop_extensions(layer)
    if not needs_graph:
        return layer
    return _take_over(stock_graphs.fused_norm(layer, channels_last, activation, slope), layer)


def _set_class(layer: torch_nn.Module, cls: type) -> None:
    if is_parametrized(layer):
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


def _drop_extensions(layer: torch_nn.Module) -> None:
    for name in ("activation", "negative_slope", *BatchNormBase.__annotations__):
        vars(layer).pop(name, None)
    _compat.parameters_of(layer).pop("negative_slope", None)
    # torch wants statistics and parameters of one dtype.
    parameter = next(layer.parameters(), None)
    if parameter is not None and parameter.dtype in (torch.float16, torch.bfloat16):
        for name in ("running_mean", "running_var"):
            if (buffer := _compat.buffers_of(layer).get(name)) is not None:
                _compat.buffers_of(layer)[name] = buffer.to(parameter.dtype)


def _stock_lrn(layer: nn.LRN) -> torch_nn.Module:
    before = layer.depth_radius
    after = before if layer.radius_after is None else layer.radius_after
    channels_last = stock_graphs.is_channels_last(layer)
    if before == after and not channels_last:
        size = 2 * before + 1
        stock = torch_nn.LocalResponseNorm(size, layer.alpha * size, layer.beta, layer.bias)
        return _take_over(stock, layer)
    options = (before, after, layer.bias, layer.alpha, layer.beta, channels_last)
    return _take_over(stock_graphs.lrn(*options), layer)


def _take_over(replacement: torch_nn.Module, layer: torch_nn.Module) -> torch_nn.Module:
    replacement.training = layer.training
    for name in vars(torch_nn.Module()):
        if "forward" in name or "backward" in name:  # the hooks around a call
            vars(replacement)[name], vars(layer)[name] = vars(layer)[name], vars(replacement)[name]
    return replacement
