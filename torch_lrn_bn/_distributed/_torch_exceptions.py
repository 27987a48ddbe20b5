"""Exempts this package's SyncBatchNorm from two things that torch does to its own.

Both pick layers by `isinstance(layer, torch.nn.SyncBatchNorm)`, which holds for a drop-in, and
neither has a hook. So they are wrapped, once the first such layer exists rather than on import, and
go on treating every other module as before. Other libraries' converters pick layers likewise,
and are stopped where they would drop an activation.
"""

import functools
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._compat import DDP_REFUSAL_OF_CPU, children_of


@functools.cache
def exempt(layer_class: type[torch.nn.SyncBatchNorm]) -> None:
    _allow_on_cpu(layer_class)
    _keep_in_stock_conversion(layer_class)
    register_module_module_registration_hook(functools.partial(_refuse_lossy_swap, layer_class))


def _allow_on_cpu(layer_class: type[torch.nn.SyncBatchNorm]) -> None:
    """DistributedDataParallel refuses a CPU model with the layer, as torch's has no CPU kernels."""
    name = DDP_REFUSAL_OF_CPU
    refuse = getattr(DistributedDataParallel, name, None)
    if refuse is None:
        return

    @functools.wraps(refuse)
    def refuse_others(self: DistributedDataParallel, module: Module) -> None:
        for layer in module.modules():
            if isinstance(layer, torch.nn.SyncBatchNorm) and not isinstance(layer, layer_class):
                refuse(self, layer)

    setattr(DistributedDataParallel, name, refuse_others)


def _keep_in_stock_conversion(layer_class: type[torch.nn.SyncBatchNorm]) -> None:
    """torch's converter would put its own layer there, without the activation and data format."""
    stock: Any = torch.nn.SyncBatchNorm
    replace = stock.convert_sync_batchnorm.__func__

    @functools.wraps(replace)
    def replace_others(cls: type, module: Module, process_group: Any = None) -> Module:
        if not isinstance(module, layer_class):
            return replace(cls, module, process_group)  # It comes back here for each child.
        module.process_group = process_group
        return module

    stock.convert_sync_batchnorm = classmethod(replace_others)


def _refuse_lossy_swap(layer_class: Any, parent: Module, name: str, new: Module | None) -> None:
    old = children_of(parent).get(name)
    if not isinstance(old, layer_class) or old._is_plain() or new is None:
        return
    is_copy = hasattr(new, "running_mean") and not hasattr(new, "activation")
    if is_copy and _shares_state(old, new):
        raise RuntimeError(
            f"Replacing {name} by a {type(new).__name__} with its statistics would lose its "
            f"activation={old.activation!r} and data_format={old.data_format!r}. It is already "
            "synchronised, and has a freeze() of its own. To replace it anyway, delete it first."
        )


def _shares_state(old: Any, new: Any) -> bool:
    if old.running_mean is None:
        return new.running_mean is None and new.weight is old.weight
    return (
        new.running_mean is not None and new.running_mean.data_ptr() == old.running_mean.data_ptr()
    )
