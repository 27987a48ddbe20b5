"""Enters the drop-ins in the tables of tools that look a layer up by its exact class."""

import itertools
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.ao.quantization.quantization_mappings import DEFAULT_STATIC_QUANT_MODULE_MAPPINGS

from .. import _compat, nn
from .._graph.kinds import DROP_INS
from . import layers
from .after_import import after_import

_OURS: dict[type, type] = DROP_INS | {torch.nn.ReLU: nn.ReLU}


def _mirror(table: dict[Any, Any]) -> None:
    table.update({ours: table[stock] for stock, ours in _OURS.items() if stock in table})


def _fuse_as_stock(fuse: Callable[..., object], is_qat: bool, *modules: torch.nn.Module) -> object:
    return fuse(is_qat, *(layers.to_stock(m) if layers.is_ours(m) else m for m in modules))


def _enter_in_quantization() -> None:
    _mirror(DEFAULT_STATIC_QUANT_MODULE_MAPPINGS)
    fusers = _compat.quantization_fusers()
    for classes, fuse in list(fusers.items()):
        for mixed in itertools.product(*({cls, _OURS.get(cls, cls)} for cls in classes)):
            fusers.setdefault(mixed, partial(_fuse_as_stock, fuse))


def _fix_unless_fused(
    fix: Callable[..., object], layer: nn.FusedBatchNorm, **options: Any
) -> object:
    if not (isinstance(layer, nn.SyncBatchNorm) and layer._computes_torchs()):
        raise NotImplementedError(
            f"Opacus cannot replace a {type(layer).__name__}, which would lose its add and its "
            "activation. Use FusedGroupNorm, or fix the model that torch_lrn_bn.revert returns."
        )
    return fix(layer, **options)


def _enter_in_opacus(opacus: ModuleType) -> None:
    validators, fixers = (
        getattr(opacus.validators.ModuleValidator, name) for name in ("VALIDATORS", "FIXERS")
    )
    for table in validators, fixers, opacus.GradSampleModule.GRAD_SAMPLERS:
        _mirror(table)
    validators[nn.FusedBatchNorm] = validators[torch.nn.BatchNorm2d]
    fix = partial(_fix_unless_fused, fixers[torch.nn.BatchNorm2d])
    fixers.update({nn.FusedBatchNorm: fix, nn.SyncBatchNorm: fix})


def _enter_in_lrp(lrp: ModuleType) -> None:
    _mirror(lrp.SUPPORTED_LAYERS_WITH_RULES)
    lrp.SUPPORTED_NON_LINEAR_LAYERS.append(nn.ReLU)


_enter_in_quantization()
after_import("opacus", _enter_in_opacus)
after_import("captum.attr._core.lrp", _enter_in_lrp)
after_import("captum.attr._core.deep_lift", lambda module: _mirror(module.SUPPORTED_NON_LINEAR))
