"""FusedBatchNorm, and the drop-ins for torch's batch norm layers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from .._compat import BatchNorm as TorchsBase
from .._compat import is_exporting_to_onnx, record_running_module_as
from .._ops.activations import DEFAULT_SLOPE
from .._ops.standard import cast
from ._batch_norm_base import BatchNormBase, is_leaving_training
from ._fused import FusedLayer, check_options
from ._fx import record_as_leaf, trace_in_either_mode
from ._keras import layer_from_keras
from ._layouts import laid_out_as_by_torch
from ._namesake import Namesake
from ._norm import has_no_kernels
from ._torch_exceptions import guard_against_converters


class FusedBatchNorm(FusedLayer, BatchNormBase):
    """Batch norm, an optional add and an optional activation in one call, at any rank from 2 up.

    The positional arguments and the `state_dict` are those of `torch.nn.BatchNorm2d`.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance. It may be 0.
        momentum: The weight of a new batch in the running statistics; None averages all batches.
        affine: Whether there is a `weight` and a `bias`.
        track_running_stats: Whether there are running statistics for eval to use.
        data_format: "NCHW" for channels on axis 1, or "NHWC" for the last axis.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu" or "gelu_tanh".
        negative_slope: For "leaky_relu": any finite number, or a parameter of 1 or C values.

    Shape:
        The input, the side input and the output are all `(N, C, *)`, or `(N, *, C)` for "NHWC".
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
        activation: str | None = None,
        negative_slope: float | Tensor = DEFAULT_SLOPE,
    ) -> None:
        check_options(eps, data_format, activation, negative_slope)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype
        )
        self._set_options(data_format, activation, negative_slope)
        guard_against_converters()

    def _is_plain(self) -> bool:
        return False  # it may be given a side input

    @classmethod
    def from_keras(
        cls, config: Mapping[str, Any], weights: Sequence[Any], *, data_format: str = "NCHW"
    ) -> "FusedBatchNorm":
        """The layer for a Keras `BatchNormalization`'s `get_config()` and `get_weights()`.

        It infers, and goes on training, as the Keras 3 layer would. `data_format` is that of the
        tensors it will be given, whatever the config's `axis`.
        """
        return layer_from_keras(cls, config, weights, data_format)

    def forward(self, x: Tensor, side_input: Tensor | None = None) -> Tensor:
        """`activation(batch_norm(x) + side_input)`."""
        if isinstance(x, Proxy):
            node = record_as_leaf(self, x, side_input)
            return (
                trace_in_either_mode(self, x, self._tail(x, side_input)) if node is None else node
            )
        if (y := self._short_cut(x, tail := self._tail(x, side_input))) is not None:
            return y
        return self._run(self._call(x, tail))

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"x must have 2 or more dimensions, but got {input.dim()}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options_repr()}"


class DropInBatchNorm(BatchNormBase):
    """Refuses and returns what torch's layers do. List it before the torch class as a base."""

    _namesake: ClassVar[Namesake]

    def forward(self, input: Tensor) -> Tensor:
        if self._namesake.is_patched():
            return self._namesake.cls.forward(self, input)
        if (y := self._short_cut(input)) is not None:
            return y
        if isinstance(input, Proxy):
            return self._record(input)
        if self._runs_as_torchs(input):
            return self._torchs_forward(input)
        return self._run(self._call(laid_out_as_by_torch(input)))

    def _record(self, x: Proxy) -> Tensor:
        if (node := record_as_leaf(self, x)) is None:
            raise TraceError(
                f"A {type(self).__name__} cannot be traced by itself, as it would no longer follow "
                "train() and eval(). Trace a Sequential that holds it."
            )
        return node

    def _runs_as_torchs(self, x: Tensor) -> bool:
        if not isinstance(x, Tensor):
            return False
        training = self.training and not self.frozen
        of_batch = training or self.running_mean is None
        if self.eps < 0:  # whose error depends on torch's version
            vector = torch.ones(1)
            F.batch_norm(torch.zeros(2, 1), vector, vector.clone(), training=of_batch, eps=self.eps)
        if has_no_kernels(x):
            return True
        if not is_leaving_training(training):
            return False
        # torch's op can do none of these in a graph.
        if (is_exporting_to_onnx() and self.running_mean is None) or (of_batch and self.eps == 0):
            return False
        is_special = self.momentum is None or self._biased_running_var
        return not training or not (is_special or self._peers() is not None)

    def _torchs_forward(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        if not torch.compiler.is_dynamo_compiling():  # quantizers find a batch norm by its class
            record_running_module_as(
                next(c for c in type(self).__mro__ if not c.__module__.startswith("torch_lrn_bn."))
            )
        training, momentum = self.training and not self.frozen, self.momentum
        if training and self._peers() is not None:
            return torch.nn.SyncBatchNorm.forward(self, x)  # type: ignore[arg-type]
        if training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / float(self.num_batches_tracked) if momentum is None else momentum
        weight, bias, mean, variance, _ = self._tensors()
        if training and not self.track_running_stats:
            mean = variance = None
        if self.frozen:
            weight, bias = (v if v is None else v.detach() for v in (weight, bias))
        if mean is not None:  # torch wants one dtype for all four
            weight, bias = (v if v is None else cast(v, mean.dtype) for v in (weight, bias))
        of_batch = training or mean is None
        return F.batch_norm(x, mean, variance, weight, bias, of_batch, momentum or 0.0, self.eps)

    def _check_batch(self, x: Tensor, channel_dim: int) -> None:
        channels = x.shape[channel_dim]
        if x.numel() == channels and channels != 0:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )


# Initialisers such as mmengine's look for torch's base among a class's direct ones.
class BatchNorm1d(DropInBatchNorm, torch.nn.BatchNorm1d, TorchsBase):
    """A drop-in for `torch.nn.BatchNorm1d`, with its arguments. It takes `(N, C[, L])`."""

    _namesake = Namesake(torch.nn.BatchNorm1d, "batch_norm")


class BatchNorm2d(DropInBatchNorm, torch.nn.BatchNorm2d, TorchsBase):
    """A drop-in for `torch.nn.BatchNorm2d`, with its arguments. It takes `(N, C, H, W)`."""

    _namesake = Namesake(torch.nn.BatchNorm2d, "batch_norm")


class BatchNorm3d(DropInBatchNorm, torch.nn.BatchNorm3d, TorchsBase):
    """A drop-in for `torch.nn.BatchNorm3d`, with its arguments. It takes `(N, C, D, H, W)`."""

    _namesake = Namesake(torch.nn.BatchNorm3d, "batch_norm")
