"""How Python reaches the ops, and how it adds kernels to them.

Every public op has a Python kernel at the Autograd key, so a call through `torch.ops` works under
any tracer or transform. That trip into the dispatcher and back costs more than a small op does, so
plain eager calls go around it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _native  # noqa: F401  (defines the ops)
from .._compat import OpOverload, below_autograd, is_watched, schema_defaults, without_frame

ops = torch.ops.torch_lrn_bn
registry = torch.library.Library("torch_lrn_bn", "IMPL")
Kernel = Callable[..., object]
Named = dict[str, Any]  # an op's arguments
Tensors = tuple[Tensor, ...]


def is_plain_eager(args: tuple[object, ...]) -> bool:
    """Whether nothing but reverse-mode autograd has to see a call with these arguments."""
    return not (is_compiling() or is_watched(args))


def restore_out_of_memory(error: RuntimeError) -> None:
    """The stable ABI reduces every C++ exception to its text."""
    if type(error) is RuntimeError and str(error).startswith("CUDA out of memory."):
        raise torch.OutOfMemoryError(str(error)) from None


def call_native(op: OpOverload, *args: object) -> Any:
    try:
        return op(*args)
    except RuntimeError as error:
        restore_out_of_memory(error)
        raise


def call_below_autograd(op: OpOverload, *args: object) -> Any:
    """Calls an op without recording a derivative."""
    if is_dynamo_compiling():
        return op(*args)
    try:
        with below_autograd():
            return without_frame(op)(*args)
    except RuntimeError as error:
        restore_out_of_memory(error)
        raise


def with_defaults(op: OpOverload, kernel: Kernel) -> Kernel:
    """The dispatcher drops trailing arguments that equal their defaults; this puts them back."""
    defaults = tuple(schema_defaults(op).values())
    return lambda *args: kernel(*args, *defaults[len(args) :])
