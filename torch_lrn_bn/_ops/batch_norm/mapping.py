"""Batch norm under `torch.vmap`."""

from typing import Any

from torch import Tensor

from ..._compat import OpOverload
from ..dispatch import example_channel_dim

_FULL_SIZE = ("x", "y_backprop", "side_input")


def map_as_channels(op: OpOverload, args: dict[str, Any]) -> Any:
    """Each example has statistics of its own, so the mapped axis joins the channels."""
    dim = example_channel_dim(op, "x", args)
    sizes = (args["x"].shape[0], args["x"].shape[dim + 1])
    for name, value in args.items():
        if name in _FULL_SIZE and value is not None:
            args[name] = value.movedim(0, dim).flatten(dim, dim + 1)
        elif name == "negative_slopes" and value is not None and value.shape[1:] == (1,):
            args[name] = value.expand(sizes).flatten()
        elif isinstance(value, Tensor) and value.dim() > 1:
            args[name] = value.flatten(0, 1)
        elif isinstance(value, Tensor):
            args[name] = value.new_empty(())  # a scalar, for the op to refuse
    results = op(**args)
    full_size, *vectors = results if isinstance(results, tuple) else (results,)
    full_size = full_size.unflatten(dim, sizes).movedim(dim, 0)
    return (
        (full_size, *(vector.unflatten(0, sizes) for vector in vectors)) if vectors else full_size
    )
