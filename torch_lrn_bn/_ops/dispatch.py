"""How Python reaches the ops, and how it adds kernels to them.

Every public op has a Python kernel at the Autograd key, so a call through `torch.ops` works under
any tracer or transform. That trip into the dispatcher and back costs more than a small op does, so
plain eager calls go around it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _native  # noqa: F401  (defines the ops)
from .._compat import OpOverload, below_autograd, is_watched, schema_defaults, without_frame

ops = torch.ops.torch_lrn_bn
registry = torch.library.Library("torch_lrn_bn", "IMPL")


def is_plain_eager(args: tuple[Any, ...]) -> bool:
    """Whether nothing but reverse-mode autograd has to see a call with these arguments."""
    return not (is_compiling() or is_watched(args))


def restore_out_of_memory(error: RuntimeError) -> None:
    """The stable ABI reduces every C++ exception to its text."""
    if type(error) is RuntimeError and str(error).startswith("CUDA out of memory."):
        raise torch.OutOfMemoryError(str(error)) from None


def call_native(op: OpOverload, *args: Any) -> Any:
    try:
        return op(*args)
    except RuntimeError as error:
        restore_out_of_memory(error)
        raise


def call_below_autograd(op: OpOverload, *args: Any) -> Any:
    """Calls an op without recording a derivative."""
    if is_dynamo_compiling():
        return op(*args)
    try:
        with below_autograd():
            return without_frame(op)(*args)
    except RuntimeError as error:
        restore_out_of_memory(error)
        raise


def with_defaults(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher drops trailing arguments that equal their defaults; this puts them back."""
    defaults = tuple(schema_defaults(op).values())
    return lambda *args: kernel(*args, *defaults[len(args) :])


def register_fake(op: OpOverload, kernel: Callable[..., Any]) -> None:
    """`kernel` also meets real tensors beside meta ones, which are refused here."""
    names, complete = list(schema_defaults(op)), with_defaults(op, kernel)

    def fake(*args: Any) -> Any:
        tensors = {n: arg for n, arg in zip(names, args, strict=False) if isinstance(arg, Tensor)}
        main = "x" if "x" in tensors else next(iter(tensors))
        for name, tensor in tensors.items():
            if tensor.device != tensors[main].device:
                raise RuntimeError(
                    f"{op.name()}: {name} must be on the device of {main}, "
                    f"{tensors[main].device}, but is on {tensor.device}"
                )
        return complete(*args)

    torch.library.register_fake(op, fake, lib=registry)


def register_vmap(op: OpOverload, rule: Callable[[OpOverload, dict[str, Any]], Any]) -> None:
    """`rule` gets the op and its arguments by name. All tensors have the mapped axis first."""
    defaults = schema_defaults(op)

    def mapped_first(value: Any, in_dim: int | None, size: int) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.expand(size, *value.shape) if in_dim is None else value.movedim(in_dim, 0)

    def vmap(info: Any, in_dims: Sequence[int | None], *args: Any) -> Any:
        given = zip(defaults, args, in_dims, strict=False)
        named = {name: mapped_first(arg, in_dim, info.batch_size) for name, arg, in_dim in given}
        result = rule(op, defaults | named)
        return result, (0,) * len(result) if isinstance(result, tuple) else 0

    torch.library.register_vmap(op, vmap, lib=registry)


def example_channel_dim(op: OpOverload, name: str, args: dict[str, Any]) -> int:
    """For a vmap rule. Checked here, because the mapped axis would make up for a missing one."""
    rank, channel_dim = args[name].dim() - 1, args["channel_dim"]
    if rank < 2 or not -rank <= channel_dim < rank:
        raise RuntimeError(
            f"{op.name()}: under vmap, each {name} must have at least 2 dimensions, channel_dim "
            f"among them, but got rank {rank} and channel_dim {channel_dim}"
        )
    return channel_dim % rank
