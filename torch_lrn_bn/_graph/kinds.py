"""The table of the kinds of norm, which both routes and their reports read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from .. import _compat, nn
from .._compat import holds_tensors
from .._ops.batch_norm import BatchNorm
from .._ops.channel_norms import LayerNorm, ResponseNorm, RmsNorm
from .._ops.group_norm import GroupNorm, InstanceNorm
from .._ops.norm.kind import Norm
from .._ops.norm.running_stats import Tracking
from ..nn._handled import handled_class
from ..nn._layouts import (
    laid_out_as_by_group_norm,
    laid_out_as_by_instance_norm,
    laid_out_as_by_torch,
)
from ..nn._norm import NormLayer

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Kind:
    name: str
    function: Callable[..., Tensor]  # torch's
    base: type  # of torch's layers
    drop_ins: Mapping[type, type]
    ops: tuple[str, ...]  # those that compute its output; the public one first
    # What the function's arguments, by name, come to; None if they are unusual. LRN has neither,
    # as it takes no add or activation.
    norm_of: Callable[[Arguments], Norm | None] | None = None
    laid_out: Callable[[Tensor], Tensor] | None = None  # the input, as torch's result will be
    keeps_parameters: bool = True  # whether torch's backward does, rather than copies of them


def _batch_norm(a: Arguments) -> Norm | None:
    of_input, mean, variance = a["training"], a["running_mean"], a["running_var"]
    if type(of_input) is not bool or (mean is None) != (variance is None):
        return None
    tracking = Tracking(mean, variance, None, a["momentum"], guarded=False)
    return BatchNorm(a["eps"], 1, of_input, tracking) if of_input or mean is not None else None


def _group_norm(a: Arguments) -> Norm:
    return GroupNorm(a["eps"], 1, num_groups=a["num_groups"])


def _instance_norm(a: Arguments) -> Norm | None:
    norm = _batch_norm({**a, "training": a["use_input_stats"]})
    return InstanceNorm(a["eps"], 1, True, norm.tracking) if norm and norm.of_input else norm


def _namesakes(*names: str) -> dict[type, type]:
    return {getattr(torch.nn, name): getattr(nn, name) for name in names}


KINDS = (
    Kind(
        BatchNorm.name,
        F.batch_norm,
        _compat.BatchNorm,
        _namesakes("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
        ("fused_batch_norm", "_fused_batch_norm_layer", "_fused_batch_norm_output"),
        _batch_norm,
        laid_out_as_by_torch,
    ),
    Kind(
        GroupNorm.name,
        F.group_norm,
        torch.nn.GroupNorm,
        _namesakes("GroupNorm"),
        ("fused_group_norm",),
        _group_norm,
        laid_out_as_by_group_norm,
    ),
    Kind(
        InstanceNorm.name,
        F.instance_norm,
        _compat.InstanceNorm,
        _namesakes("InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"),
        ("fused_group_norm",),
        _instance_norm,
        laid_out_as_by_instance_norm,
        keeps_parameters=False,
    ),
    Kind(
        "LRN",
        F.local_response_norm,
        torch.nn.LocalResponseNorm,
        _namesakes("LocalResponseNorm"),
        ("lrn",),
    ),
)
# Models write these in many ways: see _backend/spellings.py and nn/_channel_handlers.py.
OVER_CHANNELS = (LayerNorm, RmsNorm, ResponseNorm)
BY_FUNCTION: dict[object, Kind] = {kind.function: kind for kind in KINDS}
DROP_INS = {stock: ours for kind in KINDS for stock, ours in kind.drop_ins.items()}


def _final_class(module: torch.nn.Module) -> type:
    return getattr(module, "cls_to_become", None) or type(module)  # for lazy layers


def is_batch_norm(module: torch.nn.Module) -> bool:
    return issubclass(_final_class(module), _compat.BatchNorm)


def has_kernel(module: torch.nn.Module) -> bool:
    return issubclass(_final_class(module), (NormLayer, nn.LRN, *(kind.base for kind in KINDS)))


def is_normalization(module: torch.nn.Module) -> bool:
    """Of any kind and library, and so by name. A block named after its norm has weights within."""
    if has_kernel(module) or handled_class(module):
        return True
    names = (cls.__name__ for cls in type(module).__mro__ if "nn.utils" not in cls.__module__)
    if not any(re.search("Norm(?!al)|Normalization|LRN", name) for name in names):
        return False
    return is_parametrized(module) or not any(map(holds_tensors, module.children()))


def no_kernel_for(layer: torch.nn.Module) -> str:
    *others, last = (kind.name for kind in (*KINDS, *OVER_CHANNELS))
    return f"{type(layer).__name__} is no {', '.join(others)} or {last}"
