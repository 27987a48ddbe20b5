"""Batch norm over the batches of several processes."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from .._compat import BatchNorm as TorchsBase
from .._ops.activations import DEFAULT_SLOPE
from .._ops.arguments import channel_dim_of
from .._ops.norm.kind import Peers
from ._batch_norm import DropInBatchNorm, FusedBatchNorm
from ._namesake import Namesake
from ._process_group import GroupInTransit, peers_of
from ._torch_exceptions import allow_on_cpu

_Model = TypeVar("_Model", bound=Module)


class SyncBatchNorm(FusedBatchNorm, DropInBatchNorm, torch.nn.SyncBatchNorm, TorchsBase):
    """A drop-in for `torch.nn.SyncBatchNorm`, on CPU and CUDA, with `FusedBatchNorm`'s options.

    In training it takes its statistics over the batches of all ranks in `process_group` (by
    default, all there are), whatever their sizes. Each of them must then run its forward pass, and
    all or none its backward pass. In eval, when frozen or alone, it communicates nothing.

    Args:
        process_group: The ranks to synchronise with; None for all.
        bias: Whether an affine layer has a `bias`.

    The other arguments and the shapes are those of `FusedBatchNorm`.
    """

    _namesake = Namesake(torch.nn.SyncBatchNorm, "batch_norm")
    _convert_model: ClassVar[Callable[[Any, Any], Any]]  # set where whole models are converted

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        data_format: str = "NCHW",
        activation: str | None = None,
        negative_slope: float | Tensor = DEFAULT_SLOPE,
    ) -> None:
        options = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(
            *options, data_format=data_format, activation=activation, negative_slope=negative_slope
        )
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)
        allow_on_cpu(SyncBatchNorm)

    def forward(self, input: Tensor, side_input: Tensor | None = None) -> Tensor:
        """`activation(batch_norm(input) + side_input)`."""
        if side_input is None and self._computes_torchs():
            return DropInBatchNorm.forward(self, input)
        return super().forward(input, side_input)

    @classmethod
    def convert_sync_batchnorm(cls, module: _Model, process_group: Any = None) -> _Model:
        """The same as `torch_lrn_bn.convert_sync_batchnorm`."""
        return cls._convert_model(module, process_group)

    def _computes_torchs(self) -> bool:
        return self.activation is None and channel_dim_of(self.data_format) == 1

    def _peers(self) -> Peers | None:
        return peers_of(self.process_group)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if not isinstance(self.process_group, str | None):
            state["process_group"] = GroupInTransit(self.process_group)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.process_group, GroupInTransit):
            self.process_group = self.process_group.group
        allow_on_cpu(SyncBatchNorm)
