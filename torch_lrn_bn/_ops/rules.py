"""Tells torch what an op gives on fake tensors, under `vmap`, and in torch's own ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import OpOverload, schema_defaults
from .dispatch import Kernel, Named, Tensors, registry, with_defaults
from .standard import FORMS, ONNX_FORMS

VmapRule = Callable[[OpOverload, Named], Tensor | Tensors]


def register_rules(
    op: OpOverload,
    fake: Kernel,
    vmap: VmapRule | None = None,
    standard: Kernel | None = None,
    onnx: Kernel | None = None,
    arguments: Kernel | None = None,
) -> None:
    """With `arguments`, a named tuple's class, the kernels take the op's arguments as one."""

    def complete(kernel: Kernel) -> Kernel:
        return with_defaults(op, kernel if arguments is None else lambda *a: kernel(arguments(*a)))

    _register_fake(op, complete(fake))
    if vmap is not None:
        _register_vmap(op, vmap)
    if standard is not None:
        FORMS[op], ONNX_FORMS[op] = complete(standard), complete(onnx or standard)


def _register_fake(op: OpOverload, kernel: Kernel) -> None:
    """`kernel` also meets real tensors beside meta ones, which are refused here."""
    names = list(schema_defaults(op))

    def fake(*args: object) -> object:
        tensors = {n: arg for n, arg in zip(names, args, strict=False) if isinstance(arg, Tensor)}
        main = "x" if "x" in tensors else next(iter(tensors))
        for name, tensor in tensors.items():
            if tensor.device != tensors[main].device:
                raise RuntimeError(
                    f"{op.name()}: {name} must be on the device of {main}, "
                    f"{tensors[main].device}, but is on {tensor.device}"
                )
        return kernel(*args)

    torch.library.register_fake(op, fake, lib=registry)


def _register_vmap(op: OpOverload, rule: VmapRule) -> None:
    """`rule` gets the op and its arguments by name. All tensors have the mapped axis first."""
    defaults = schema_defaults(op)

    def mapped_first(value: object, in_dim: int | None, size: int) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.expand(size, *value.shape) if in_dim is None else value.movedim(in_dim, 0)

    def vmap(info: Any, in_dims: Sequence[int | None], *args: object) -> object:
        given = zip(defaults, args, in_dims, strict=False)
        named = {name: mapped_first(arg, in_dim, info.batch_size) for name, arg, in_dim in given}
        result = rule(op, defaults | named)
        return result, (0,) * len(result) if isinstance(result, tuple) else 0

    torch.library.register_vmap(op, vmap, lib=registry)


def example_channel_dim(op: OpOverload, name: str, args: Named) -> int:
    """For a vmap rule. Checked here, because the mapped axis would make up for a missing one."""
    rank, channel_dim = args[name].dim() - 1, args["channel_dim"]
    if rank < 2 or not -rank <= channel_dim < rank:
        raise RuntimeError(
            f"{op.name()}: under vmap, each {name} must have at least 2 dimensions, channel_dim "
            f"among them, but got rank {rank} and channel_dim {channel_dim}"
        )
    return channel_dim % rank
