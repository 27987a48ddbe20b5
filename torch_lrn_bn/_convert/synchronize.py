"""Turns a model's batch norm layers into synchronised ones."""

import warnings
from typing import Any, TypeVar

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from .._graph.kinds import is_batch_norm
from ..nn import SyncBatchNorm
from ..nn._batch_norm_base import BatchNormBase
from ..nn._handled import handled_class
from . import layers

_Model = TypeVar("_Model", bound=Module)


def _obstacle(layer: Module) -> str | None:
    """Unlike `convert`, this lets a subclass go if it has no code that matters."""
    if is_parametrized(layer):
        return "it is parametrized"
    home = getattr(vars(layer).get("train") or type(layer).train, "__module__", None) or ""
    if "train" in vars(layer) or not home.startswith(("torch.nn.modules.", "torch_lrn_bn.")):
        return "it has its own train"
    reason = layers.obstacle(layer)
    return None if reason and reason.startswith("it would lose its class") else reason


def convert_sync_batchnorm(model: _Model, process_group: Any = None) -> _Model:
    """Turns the model's batch norm layers into `nn.SyncBatchNorm`, in place.

    Each keeps its parameters, statistics, hooks, mode, activation, data format and fusion. A layer
    that would lose code of its own is left unsynchronised, with a warning.

    Args:
        model: Any module, with torch's layers, this package's, or those that a handler knows.
        process_group: The ranks to synchronise with; None for all.

    Returns:
        `model`.
    """
    for name, layer in model.named_modules():
        if not is_batch_norm(layer):
            continue
        if not isinstance(layer, SyncBatchNorm):
            cls = handled_class(layer, synchronized=True)
            if cls is None and (obstacle := _obstacle(layer)):
                warnings.warn(
                    f"convert_sync_batchnorm left {name or 'the model'} ({type(layer).__name__}) "
                    f"as it is, because {obstacle}",
                    stacklevel=2,
                )
                continue
            layers.change_class(layer, cls or SyncBatchNorm)
        layer.process_group = process_group
    return model


def _for_torchs_converter(layer: Module, process_group: Any) -> Module:
    is_known = isinstance(layer, SyncBatchNorm) or handled_class(layer, synchronized=True)
    if not is_known and (obstacle := _obstacle(layer)):
        raise RuntimeError(
            f"A {type(layer).__name__} cannot be synchronised, because {obstacle}. "
            "torch_lrn_bn.convert_sync_batchnorm converts the other layers, and leaves this one."
        )
    return convert_sync_batchnorm(layer, process_group)


BatchNormBase._synchronize = _for_torchs_converter
SyncBatchNorm._convert_model = staticmethod(convert_sync_batchnorm)
