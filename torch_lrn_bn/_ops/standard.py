"""An op's standard form is the same thing in torch's own ops, for ONNX and `decompositions()`.

torch's ONNX exporters take a custom op's translation only as an argument, so both ways into an op,
`call_op` and its Autograd kernel, come through here.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat import OpOverload, current_decompositions, is_exporting_to_onnx
from .activations import ACTIVATIONS
from .dispatch import Kernel, call_native, registry, with_defaults

FORMS: dict[OpOverload, Kernel] = {}
ONNX_FORMS: dict[OpOverload, Kernel] = {}


def _onnx_form(op: OpOverload) -> Kernel:
    if op not in ONNX_FORMS:
        raise NotImplementedError(f"{op.name()} has no ONNX form; export the model in eval mode")
    return ONNX_FORMS[op]


def call_op(op: OpOverload, *args: object) -> Any:
    """Calls an op through the whole dispatcher."""
    return _onnx_form(op)(*args) if is_exporting_to_onnx() else call_native(op, *args)


def register_autograd_kernel(op: OpOverload, kernel: Kernel) -> None:
    complete = with_defaults(op, kernel)

    def at_autograd_key(*args: object) -> object:
        if is_exporting_to_onnx():
            return _onnx_form(op)(*args)
        # Further down, an op that mutates would already be hidden inside a functional wrapper.
        if torch.compiler.is_compiling() and op in current_decompositions():
            return current_decompositions()[op](*args)
        return complete(*args)

    registry.impl(op, at_autograd_key, "Autograd")


def decompositions() -> dict[OpOverload, Kernel]:
    """A table that rewrites this package's ops in torch's own.

    Returns:
        A new dict for `ExportedProgram.run_decompositions`. The program that comes of it loads and
        runs without this package. Merge it with `torch.export.default_decompositions()` to reach
        the core ATen ops as well.
    """
    return dict(FORMS)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def channels_first(x: Tensor, channel_dim: int) -> Tensor:
    """With 16-bit data widened."""
    axis = channel_dim % x.dim()
    x = x if axis == 1 else x.movedim(axis, 1)
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def like_input(y: Tensor, x: Tensor, channel_dim: int) -> Tensor:
    """Undoes `channels_first`."""
    axis = channel_dim % x.dim()
    return cast(y if axis == 1 else y.movedim(1, axis), x.dtype)


def number(value: float, like: Tensor) -> Tensor:
    """The ONNX exporters round a Python number to float32."""
    return torch.full((), value, dtype=like.dtype, device=like.device)


def spread(vector: Tensor, x: Tensor) -> Tensor:
    """A value a channel, for all samples or for each, to go with `x` in channels first."""
    return cast(vector, x.dtype)[(..., *[None] * (x.dim() - 2))]


def activated(z: Tensor, activation: int, negative_slope: float, slopes: Tensor | None) -> Tensor:
    if slopes is None:
        return ACTIVATIONS[activation].value(z, negative_slope)
    return torch.where(z > 0, z, z * spread(slopes, z))
