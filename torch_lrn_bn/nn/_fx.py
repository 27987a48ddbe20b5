"""How the layers meet torch's older graph builders, `torch.fx` and TorchScript."""

from typing import Any, NoReturn

import torch
from torch.fx import Proxy

from .._compat import has_forward_hooks


def record_as_leaf(layer: torch.nn.Module, x: Proxy, *more: Any) -> Any:
    """Records `layer(x, *more)` as one node, so that the traced model follows `train` and `eval`.

    `symbolic_trace` does that only for torch's own layers. Returns None where the layer is the
    traced model itself, and so has to be traced through.
    """
    tracer: Any = x.tracer
    if getattr(tracer, "root", layer) is layer:
        return None
    if has_forward_hooks(layer):
        # The tracer is recording the hooks already, and a module call would run them again.
        return tracer.create_proxy("call_method", "forward", (layer, x, *more), {})
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x, *more), {})


def refuse_scripting(layer: torch.nn.Module) -> NoReturn:
    """A `__prepare_scriptable__` that says what to do, in place of a syntax error in our source."""
    raise RuntimeError(
        f"torch.jit.script does not support torch_lrn_bn's {type(layer).__name__}. Use "
        "torch.export or torch.jit.trace, or script the model that torch_lrn_bn.revert returns."
    )
