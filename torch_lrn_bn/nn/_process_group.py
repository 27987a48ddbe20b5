"""A layer's process group: whether there is anyone to talk to, and what a copy of it gets."""

from typing import Any

import torch
import torch.distributed as dist

from .._ops.norm.kind import Peers

_LOST = "not pickled"  # Stored pickles hold this text.


def peers_of(group: Any) -> Peers | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if isinstance(group, str):
        raise RuntimeError(
            "This SyncBatchNorm was unpickled, and its process group cannot be. Call "
            "torch_lrn_bn.convert_sync_batchnorm(model, process_group) before training it."
        )
    ranks = dist.get_world_size(group)  # It is -1 on a rank outside the group.
    if ranks <= 1:
        return None
    if torch.compiler.is_dynamo_compiling():
        group = (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]
    return group, ranks


class GroupInTransit:
    """Stands for a group in `__getstate__`. Copies share the group; a pickle notes its loss."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupInTransit":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Falling back to the whole world would silently change what the layer computes.
        return (type(None), ()) if self.group is dist.group.WORLD else (str, (_LOST,))
