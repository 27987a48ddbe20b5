"""FusedGroupNorm, and the drop-ins for torch's group and instance norm layers.

A drop-in leaves to torch's own op whatever the kernels do not take, and every graph that is being
captured. So it runs wherever its namesake does, raises its errors, and exports as it does.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _compat
from .._ops.activations import DEFAULT_SLOPE
from .._ops.arguments import FLOATS, NARROW, channel_dim_of, is_autocast, promote_under_autocast
from .._ops.batch_norm import BatchNorm
from .._ops.group_norm import GroupNorm as _GroupNorm
from .._ops.group_norm import InstanceNorm
from .._ops.norm.call import run
from .._ops.norm.kind import NormCall
from .._ops.norm.running_stats import UNTRACKED, Tracking
from .._ops.norm.tail import NO_TAIL
from ._fused import FusedLayer, check_options
from ._fx import record_as_leaf, refuse_scripting
from ._layouts import laid_out_as_by_group_norm, laid_out_as_by_instance_norm
from ._namesake import Namesake
from ._norm import NormLayer, check_channels, has_no_kernels

_INSTANCE_NORM = Namesake(_compat.InstanceNorm, "instance_norm")
_WIDENED_ON = ("cuda",)  # where autocast runs torch's group norm in float32


class FusedGroupNorm(FusedLayer, torch.nn.GroupNorm):
    """Group norm, an optional add and an optional activation in one call, at any rank from 2 up.

    The positional arguments and the `state_dict` are those of `torch.nn.GroupNorm`.

    Args:
        num_groups: Any number that divides the channels. With as many, it is an instance norm.
        num_channels: C.
        eps: Added to the variance. It may be 0.
        affine: Whether there is a `weight` and a `bias`.
        data_format, activation, negative_slope: As in `FusedBatchNorm`.

    Shape:
        The input, the side input and the output are all `(N, C, *)`, or `(N, *, C)` for "NHWC".
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
        activation: str | None = None,
        negative_slope: float | Tensor = DEFAULT_SLOPE,
    ) -> None:
        check_options(eps, data_format, activation, negative_slope)
        if num_groups < 1:
            raise ValueError(f"num_groups must be positive, but got {num_groups}")
        super().__init__(num_groups, num_channels, eps, affine, device=device, dtype=dtype)
        self._set_options(data_format, activation, negative_slope)

    def forward(self, x: Tensor, side_input: Tensor | None = None) -> Tensor:
        """`activation(group_norm(x) + side_input)`."""
        if isinstance(x, Proxy) and (node := record_as_leaf(self, x, side_input)) is not None:
            return node
        dim, (weight, bias) = channel_dim_of(self.data_format), self._weight_and_bias()
        if weight is None and isinstance(x, Tensor) and x.dim() >= 2:
            check_channels(x, dim, self.num_channels, "num_channels")
        if side_input is not None:
            x, side_input = promote_under_autocast(x, side_input)
        norm = _GroupNorm(self.eps, dim, True, UNTRACKED, self.num_groups)
        return self._run(NormCall(x, weight, bias, norm, self._tail(x, side_input)))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options_repr()}"


def _is_ordinary(tensor: Tensor) -> bool:
    return _compat.has_no_ops_of_its_own(tensor) or _compat.is_plain_fake(tensor)


def is_plain_vector(vector: Tensor) -> bool:
    """Per-sample gradients pass weights of a class that knows only torch's function."""
    return type(vector) in (Tensor, torch.nn.Parameter) or _compat.is_plain_fake(vector)


def takes_input(x: Tensor, eps: float) -> bool:
    if is_dynamo_compiling() or _compat.is_exporting() or _compat.is_jit_tracing():
        return False
    if not (isinstance(x, Tensor) and _is_ordinary(x) and x.layout == torch.strided):
        return False
    if not (x.is_cpu or (x.is_cuda and not has_no_kernels(x))):
        return False
    return x.dtype in FLOATS and x.dim() >= 2 and x.numel() != 0 and 0 <= eps < math.inf


def _kernels_take(x: Tensor, eps: float, *vectors: Tensor | None) -> bool:
    if not takes_input(x, eps):
        return False
    shape, dtypes = (x.shape[1],), (x.dtype, torch.float32) if x.dtype in NARROW else (x.dtype,)
    device = x.device
    for v in vectors:
        if v is not None and not (
            is_plain_vector(v) and v.shape == shape and v.dtype in dtypes and v.device == device
        ):
            return False
    return True


class GroupNorm(NormLayer, torch.nn.GroupNorm):
    """A drop-in for `torch.nn.GroupNorm`, with its arguments. It takes `(N, C, *)`."""

    _namesake = Namesake(torch.nn.GroupNorm, "group_norm")

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            y = self._outside_torchscript(input)
            if y is not None:
                return y
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def _outside_torchscript(self, x: Tensor) -> Tensor | None:
        if self._namesake.is_patched():
            return self._namesake.cls.forward(self, x)
        if isinstance(x, Proxy):
            return record_as_leaf(self, x)
        return None if (call := self._group_call(x)) is None else self._run(call)

    def _group_call(self, x: Tensor) -> NormCall | None:
        (weight, bias), groups = self._weight_and_bias(), self.num_groups
        if not _kernels_take(x, self.eps, weight, bias):
            return None
        if groups < 1 or x.shape[1] % groups != 0 or x.numel() == groups:
            return None
        widens = x.dtype in NARROW and x.device.type in _WIDENED_ON and is_autocast(x)
        norm = _GroupNorm(self.eps, 1, True, UNTRACKED, groups, widens)
        return NormCall(laid_out_as_by_group_norm(x), weight, bias, norm, NO_TAIL)


class DropInInstanceNorm(NormLayer, _compat.InstanceNorm):
    """torch's own forward checks the input, and comes to `_apply_instance_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._outside_torchscript(input)
        self._check_input_dim(input)
        if input.dim() == self._get_no_batch_dim():
            return self._by_torch(input.unsqueeze(0)).squeeze(0)
        return self._by_torch(input)

    def _outside_torchscript(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy) and (node := record_as_leaf(self, x)) is not None:
            return node
        return super().forward(x)

    def _by_torch(self, x: Tensor) -> Tensor:
        of_input = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        return F.instance_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            of_input,
            momentum,
            self.eps,
        )

    def _handle_no_batch_input(self, input: Tensor) -> Tensor:
        batch = input.unsqueeze(0)
        call = self._instance_call(batch)
        return (self._by_torch(batch) if call is None else run(call)).squeeze(0)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        call = self._instance_call(input)
        return self._by_torch(input) if call is None else self._run(call)

    def _instance_call(self, x: Tensor) -> NormCall | None:
        weight, bias, mean, variance = self.weight, self.bias, self.running_mean, self.running_var
        if _INSTANCE_NORM.is_patched() or not _kernels_take(
            x, self.eps, weight, bias, mean, variance
        ):
            return None
        of_input = self.training or not self.track_running_stats
        if (mean is None) != (variance is None) or (mean is None and not of_input):
            return None
        if of_input and x.numel() == x.shape[0] * x.shape[1]:
            return None
        if of_input and mean is not None and _compat.is_transformed():
            return None
        tracking = Tracking(mean, variance, None, self.momentum or 0.0, guarded=False)
        norm = (InstanceNorm if of_input else BatchNorm)(self.eps, 1, of_input, tracking)
        keeps_copy = weight is not None and torch.is_grad_enabled()  # as torch's does
        scale = weight.clone() if keeps_copy else weight
        return NormCall(laid_out_as_by_instance_norm(x), scale, bias, norm, NO_TAIL)


class InstanceNorm1d(DropInInstanceNorm, torch.nn.InstanceNorm1d, _compat.InstanceNorm):
    """A drop-in for `torch.nn.InstanceNorm1d`, with its arguments. It takes `([N,] C, L)`."""


class InstanceNorm2d(DropInInstanceNorm, torch.nn.InstanceNorm2d, _compat.InstanceNorm):
    """A drop-in for `torch.nn.InstanceNorm2d`, with its arguments. It takes `([N,] C, H, W)`."""


class InstanceNorm3d(DropInInstanceNorm, torch.nn.InstanceNorm3d, _compat.InstanceNorm):
    """A drop-in for `torch.nn.InstanceNorm3d`, with its arguments. It takes `([N,] C, D, H, W)`."""
