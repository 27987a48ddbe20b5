"""Group norm under `torch.vmap`: the mapped axis joins the batch."""

from typing import Any

from torch import Tensor

from ..._compat import OpOverload
from ..arguments import statistics_dtype
from ..dispatch import example_channel_dim

_PARAMETERS = ("scale", "offset", "negative_slopes", "forward_scale")


def _merged(op: OpOverload, args: dict[str, Any]) -> dict[str, Any]:
    """Every parameter gets a row for each sample."""
    x = args["x"]
    channels = x.shape[1 + example_channel_dim(op, "x", args)]

    def merge(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if name in _PARAMETERS and value.dim() == 2:
            length = channels if name == "negative_slopes" and value.shape[1] == 1 else -1
            value = value.to(statistics_dtype(x)).unsqueeze(1).expand(*x.shape[:2], length)
        return value.flatten(0, 1) if value.dim() > 2 else value.new_empty(())  # which it refuses

    return {name: merge(name, value) for name, value in args.items()}


def map_as_samples(op: OpOverload, args: dict[str, Any]) -> Any:
    results, sizes = op(**_merged(op, args)), args["x"].shape[:2]
    if isinstance(results, Tensor):
        return results.unflatten(0, sizes)
    return tuple(result.unflatten(0, sizes) for result in results)


def map_gradients_as_samples(op: OpOverload, args: dict[str, Any]) -> tuple[Tensor, ...]:
    x = args["x"]
    sizes, channels = x.shape[:2], x.shape[1 + example_channel_dim(op, "x", args)]
    for name, value in ("scale", 1), ("offset", 0):
        if args[name] is None:
            args[name] = x.new_full((sizes[0], channels), value, dtype=statistics_dtype(x))

    def apart(result: Tensor, like: Tensor | None) -> Tensor:
        if result.dim() == 1 or like is None:  # it was not computed
            return result.expand(sizes[0], 0)
        result = result.unflatten(0, sizes)
        return (result.sum(1).sum_to_size(like.shape) if like.dim() == 2 else result).to(like.dtype)

    likes = (x, args["scale"], args["offset"], x, args["negative_slopes"])
    return tuple(map(apart, op(**_merged(op, args)), likes))
