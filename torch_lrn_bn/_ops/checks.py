"""The native kernels' checks of shapes and dtypes, for fake and meta tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import check
from .arguments import FLOATS, statistics_dtype


class Checks:
    """Holds the other arguments of one call against its main tensor."""

    def __init__(
        self, op: str, name: str, main: Tensor, channel_dim: int | None = None, widens: bool = False
    ) -> None:
        self.op, self.name, self.main, rank = op, name, main, main.dim()
        self.output_dtype = statistics_dtype(main) if widens else main.dtype
        is_integer = not (main.is_floating_point() or main.is_complex() or main.dtype == torch.bool)
        if not (is_integer and channel_dim is None):
            self._dtype(name, main, FLOATS)
        if channel_dim is not None:
            self.require(rank >= 2, f"{name} must have at least 2 dimensions, but got rank {rank}")
            self.require(
                -rank <= channel_dim < rank,
                f"channel_dim must be in [{-rank}, {rank - 1}], but got {channel_dim}",
            )
            self.channel_dim, self.channels = channel_dim % rank, main.shape[channel_dim]

    def require(self, condition: bool, message: str) -> None:
        check(condition, lambda: f"{self.op}: {message}")

    def _dtype(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        accepted = " or ".join(map(str, dict.fromkeys(dtypes)))
        self.require(
            tensor.dtype in dtypes, f"{name} must have dtype {accepted}, but got {tensor.dtype}"
        )

    def have(
        self, shape: Sequence[int], dtypes: Sequence[torch.dtype], **tensors: Tensor | None
    ) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                message = (
                    f"{name} must have shape {tuple(shape)} to go with {self.name} "
                    f"{tuple(self.main.shape)} (data_format chooses the channels' axis), but got "
                    f"{tuple(tensor.shape)}"
                )
                for size, expected in zip(
                    (tensor.dim(), *tensor.shape), (len(shape), *shape), strict=True
                ):
                    self.require(size == expected, message)
                self._dtype(name, tensor, dtypes)

    def like_main(self, **tensors: Tensor | None) -> None:
        self.have(self.main.shape, [self.output_dtype], **tensors)

    def parameters(self, by_sample: bool = False, **tensors: Tensor | None) -> None:
        """One value a channel; `by_sample`, they may have a row for each sample."""
        for name, tensor in tensors.items():
            if tensor is not None:
                is_shared = name == "negative_slope" and tensor.shape == (1,)
                rows = self.main.shape[:1] if by_sample and tensor.dim() == 2 else ()
                shape = (*rows, 1 if is_shared else self.channels)
                self.have(shape, [torch.float32, self.main.dtype], **{name: tensor})
