"""How the layers meet torch's older graph builders, `torch.fx` and TorchScript."""

from typing import Any, NoReturn

import torch
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from .._compat import has_forward_hooks
from .._ops.arguments import channel_dim_of
from .._ops.dispatch import ops
from .._ops.norm import running_stats
from .._ops.norm.tail import Tail


def record_as_leaf(layer: torch.nn.Module, x: Proxy, *more: Any) -> Any:
    """Records `layer(x, *more)` as one node, so that the traced model follows `train` and `eval`.

    `symbolic_trace` does that only for torch's own layers. Returns None where the layer is the
    traced model itself, and so has to be traced through.
    """
    tracer: Any = x.tracer
    if getattr(tracer, "root", layer) is layer:
        return None
    if type(tracer).__name__ == "QuantizationTracer":
        raise TraceError(
            f"fx quantization does not know torch_lrn_bn's {type(layer).__name__}. Give it the "
            "model that torch_lrn_bn.revert returns."
        )
    if has_forward_hooks(layer):
        # The tracer is recording the hooks already, and a module call would run them again.
        return tracer.create_proxy("call_method", "forward", (layer, x, *more), {})
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x, *more), {})


def trace_in_either_mode(layer: Any, x: Any, tail: Tail) -> Any:
    """A batch norm that is the traced model itself. Its graph reads `training` as it runs."""
    if layer.frozen or layer.running_mean is None:
        return layer._run(layer._call(x, tail))
    training = x.tracer.create_proxy("get_attr", "training", (), {})
    weight, bias, mean, variance, batches = layer._tensors()
    side_input, slopes, activation, slope, _ = tail
    options = (layer.eps, channel_dim_of(layer.data_format), training, 1.0, side_input, activation)
    results = ops.fused_batch_norm.default(
        x, weight, bias, mean, variance, *options, slope, False, slopes
    )
    if layer.track_running_stats:
        tracking = running_stats.Tracking(mean, variance, batches, layer.momentum)
        count = x.new_full((), x.numel() * training, dtype=torch.float64)
        batch_variance = results[4 if layer._biased_running_var else 2]
        running_stats.update(tracking, results[1], batch_variance, count)
    return results[0]


def refuse_scripting(layer: torch.nn.Module) -> NoReturn:
    """A `__prepare_scriptable__` that says what to do, in place of a syntax error in our source."""
    raise RuntimeError(
        f"torch.jit.script does not support torch_lrn_bn's {type(layer).__name__}. Use "
        "torch.export or torch.jit.trace, or script the model that torch_lrn_bn.revert returns."
    )
