"""Exempts this package's batch norms from two things that torch does to its own.

Both pick layers by `isinstance`, which holds here too, and neither has a hook. So they are wrapped,
once the first such layer exists rather than on import, and go on treating every other module as
before. Other libraries' converters pick layers likewise, and are stopped where they would drop an
activation.
"""

import functools
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._compat import DDP_REFUSAL_OF_CPU, children_of


@functools.cache
def allow_on_cpu(layer_class: type[torch.nn.SyncBatchNorm]) -> None:
    """DistributedDataParallel refuses a CPU model with the layer, as torch's has no CPU kernels."""
    refuse = getattr(DistributedDataParallel, DDP_REFUSAL_OF_CPU)

    @functools.wraps(refuse)
    def refuse_others(self: DistributedDataParallel, module: Module) -> None:
        for layer in module.modules():
            if isinstance(layer, torch.nn.SyncBatchNorm) and not isinstance(layer, layer_class):
                refuse(self, layer)

    setattr(DistributedDataParallel, DDP_REFUSAL_OF_CPU, refuse_others)


@functools.cache
def guard_against_converters() -> None:
    """torch's converter would put its own layer there, without the activation or `freeze`."""
    stock: Any = torch.nn.SyncBatchNorm
    replace = stock.convert_sync_batchnorm.__func__

    @functools.wraps(replace)
    def replace_others(cls: type, module: Any, process_group: Any = None) -> Module:
        if getattr(type(module), "_synchronize", None) is None or module._is_plain():
            return replace(cls, module, process_group)  # It comes back here for each child.
        return module._synchronize(process_group)

    stock.convert_sync_batchnorm = classmethod(replace_others)
    register_module_module_registration_hook(_refuse_lossy_swap)


def _refuse_lossy_swap(parent: Module, name: str, new: Module | None) -> None:
    old = children_of(parent).get(name)
    if new is None or getattr(type(old), "_synchronize", None) is None:
        return
    activation, data_format = getattr(old, "activation", None), getattr(old, "data_format", "")
    is_copy = hasattr(new, "running_mean") and not hasattr(new, "activation")
    if (activation or data_format.upper().endswith("C")) and is_copy and _shares_state(old, new):
        raise RuntimeError(
            f"Replacing {name} by a {type(new).__name__} with its statistics would lose its "
            f"activation={activation!r} and data_format={data_format!r}. Use its own freeze(), "
            "torch_lrn_bn.convert_sync_batchnorm, or the model that torch_lrn_bn.revert returns. "
            "To replace it anyway, delete it first."
        )


def _shares_state(old: Any, new: Any) -> bool:
    if old.running_mean is None:
        return new.running_mean is None and new.weight is old.weight
    return (
        new.running_mean is not None and new.running_mean.data_ptr() == old.running_mean.data_ptr()
    )
