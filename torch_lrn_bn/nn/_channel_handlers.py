"""Other libraries' layer norms, RMS norms and GRNs: what each class computes.

The dtype and the layout of a class's output differ between its library's releases, and under
autocast. So those are not written down here, but learned from a call on a few pixels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _compat
from .._ops.arguments import FLOATS, is_autocast, statistics_dtype
from .._ops.channel_norms import (
    ChannelNorm,
    LayerNorm,
    ResponseNorm,
    RmsNorm,
    normalize_as_norm,
    objection_to_taking,
)
from .._ops.norm.kind import Norm, NormCall
from .._ops.norm.tail import NO_TAIL
from ._group_norm import is_plain_vector, takes_input
from ._layouts import laid_out_in_order


class Arithmetic(NamedTuple):
    norm: Norm
    scale: Tensor | None
    offset: Tensor | None
    rank: int | None = 4  # of the input, where that is fixed
    factor: float = 1  # of the scale


class ChannelHandler(NamedTuple):
    kind: type[ChannelNorm]
    arithmetic: Callable[[Any], Arithmetic | None]  # of a layer as it is now
    then: tuple[str, ...] = ()


def _layer_norm(layer: Any, channel_dim: int) -> Arithmetic | None:
    if len(layer.normalized_shape) != 1:
        return None
    rank = 4 if channel_dim == 1 else None
    return Arithmetic(LayerNorm(layer.eps, channel_dim), layer.weight, layer.bias, rank)


def _by_data_format(layer: Any) -> Arithmetic | None:
    return _layer_norm(layer, 1 if layer.data_format == "channels_first" else -1)


def _timms_response(layer: Any) -> Arithmetic:
    return Arithmetic(ResponseNorm(layer.eps, layer.channel_dim), layer.weight, layer.bias)


def _normalize(layer: Any) -> Arithmetic:
    dim, rank = (1, layer.gamma.dim() + 1) if layer.channel_first else (-1, None)
    norm, factor = normalize_as_norm(1e-12, dim, layer.gamma.numel())
    offset = layer.bias if isinstance(layer.bias, Tensor) or layer.bias != 0 else None
    return Arithmetic(norm, layer.gamma, offset, rank, factor * layer.scale)


def _diffusers_rms(layer: Any) -> Arithmetic | None:
    if layer.weight is not None and layer.weight.dim() != 1:
        return None
    offset = None if layer.weight is None else layer.bias
    return Arithmetic(RmsNorm(layer.eps, -1), layer.weight, offset, None)


DROP_ACT = ("drop", "act")  # the children of timm's norms that have an activation
_LAYER_2D = ChannelHandler(LayerNorm, lambda layer: _layer_norm(layer, 1))
_LAYER_LAST = ChannelHandler(LayerNorm, lambda layer: _layer_norm(layer, -1))
_RMS_2D = ChannelHandler(RmsNorm, lambda m: Arithmetic(RmsNorm(m.eps, 1), m.weight, None))
_TRANSFORMERS = {
    "convnext": "ConvNext",
    "convnextv2": "ConvNextV2",
    "dinov3_convnext": "DINOv3ConvNext",
    "sam": "Sam",
    "sam2": "Sam2",
    "sam2_video": "Sam2Video",
    "sam_hq": "SamHQ",
}
_AUTOENCODERS = {"wan": "Wan", "qwenimage": "QwenImage", "hunyuanvideo15": "HunyuanVideo15"}
CHANNEL_HANDLERS = {
    "torchvision.models.convnext.LayerNorm2d": _LAYER_2D,
    "timm.layers.norm.LayerNorm": _LAYER_LAST,
    "timm.layers.norm.LayerNorm2d": _LAYER_2D,
    "timm.layers.norm.RmsNorm2d": _RMS_2D,
    "timm.layers.norm_act.LayerNormAct2d": _LAYER_2D._replace(then=DROP_ACT),
    "timm.layers.norm_act.RmsNormAct2d": _RMS_2D._replace(then=DROP_ACT),
    "timm.layers.grn.GlobalResponseNorm": ChannelHandler(ResponseNorm, _timms_response),
    "transformers.models.convnextv2.modeling_convnextv2.ConvNextV2GRN": ChannelHandler(
        ResponseNorm, lambda m: Arithmetic(ResponseNorm(1e-6, -1), m.weight, m.bias)
    ),
    "diffusers.models.normalization.GlobalResponseNorm": ChannelHandler(
        ResponseNorm, lambda m: Arithmetic(ResponseNorm(1e-6, -1), m.gamma, m.beta)
    ),
    "diffusers.models.normalization.RMSNorm": ChannelHandler(RmsNorm, _diffusers_rms),
    **{
        f"transformers.models.{model}.modeling_{model}.{prefix}LayerNorm": ChannelHandler(
            LayerNorm, _by_data_format
        )
        for model, prefix in _TRANSFORMERS.items()
    },
    **{
        f"diffusers.models.autoencoders.autoencoder_kl_{model}.{prefix}RMS_norm": ChannelHandler(
            RmsNorm, _normalize
        )
        for model, prefix in _AUTOENCODERS.items()
    },
}


class _Behaviour(NamedTuple):
    dtype: torch.dtype
    order: list[int]  # of the output's axes in memory
    keeps_input: bool


_behaviours: dict[object, _Behaviour] = {}


def _order_of(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=x.stride, reverse=True)


def _behaviour(layer: Any, x: Tensor, found: Arithmetic) -> _Behaviour:
    order, dim = _order_of(x), found.norm.channel_dim % x.dim()
    autocast = is_autocast(x) and torch.get_autocast_dtype(x.device.type)
    modes = (autocast, torch.is_grad_enabled())
    tensors = [t if t is None else (t.dtype, t.requires_grad) for t in (x, *found[1:3])]
    key = (layer._original_class, dim, x.device, *order, *modes, *tensors)
    if key not in _behaviours:
        alone = object.__new__(layer._original_class)
        vars(alone).update(vars(layer), _modules=dict.fromkeys(layer._handler.then, nn.Identity()))
        saved: list[Tensor] = []
        shape = [x.shape[dim] if axis == dim else 2 for axis in range(x.dim())]
        with _compat.without_modes(), saved_tensors_hooks(saved.append, lambda _: x):
            few = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).fill_(1)
            y = alone.forward(few.requires_grad_(x.requires_grad))
        keeps = any(tensor.untyped_storage() is few.untyped_storage() for tensor in saved)
        _behaviours[key] = _Behaviour(y.dtype, _order_of(y), keeps)
    return _behaviours[key]


def _is_in_both_layouts(x: Tensor) -> bool:
    return x.dim() >= 4 and 1 in (x.shape[1], x.shape[2:].numel())


def _fits(layer: nn.Module, x: Tensor, found: Arithmetic) -> bool:
    norm, scale, offset, rank, _ = found
    if not takes_input(x, norm.epsilon) or type(x) is not Tensor or rank not in (None, x.dim()):
        return False
    if _compat.is_transformed() or _compat.is_plain_fake(x) or _is_in_both_layouts(x):
        return False
    if 0 in x.stride() or not _compat.hooks_are_enabled():  # no few pixels stand for these
        return False
    channels = x.shape[norm.channel_dim]
    for vector in scale, offset:
        if vector is not None and not (is_plain_vector(vector) and vector.numel() == channels):
            return False
        if vector is not None and (vector.device != x.device or vector.dtype not in FLOATS):
            return False
    is_torchs_own = isinstance(layer, nn.LayerNorm)
    if is_torchs_own and layer.normalized_shape != (channels,):
        return False
    return objection_to_taking(norm, x.shape, x, is_torchs_own) is None


def _vector(layer: nn.Module, values: Tensor | None, x: Tensor, factor: float = 1) -> Tensor | None:
    """A copy, unless torch's own norm would have kept it for backward too."""
    is_kept = isinstance(layer, nn.LayerNorm) or not torch.is_grad_enabled()
    if values is None or (
        is_kept and values.dim() == 1 and factor == 1 and values.dtype == x.dtype
    ):
        return values
    return values.flatten().to(statistics_dtype(x)) * factor


def call_of(layer: Any, handler: ChannelHandler, x: Tensor) -> NormCall | None:
    """None where the class's own forward has to run."""
    if torch.compiler.is_compiling() or getattr(layer, "_fast_norm", False):  # timm's own dtypes
        return None
    if (found := handler.arithmetic(layer)) is None or not _fits(layer, x, found):
        return None
    dtype, order, keeps_input = _behaviour(layer, x, found)
    if dtype not in (x.dtype, statistics_dtype(x)):
        return None
    if not x.permute(order).is_contiguous():
        x = laid_out_in_order(x, order)
    elif not keeps_input and torch.is_grad_enabled():  # the model may go on to overwrite it
        x = x.clone()
    norm = found.norm._replace(widens=dtype != x.dtype)
    return NormCall(
        x,
        _vector(layer, found.scale, x, found.factor),
        _vector(layer, found.offset, x),
        norm,
        NO_TAIL,
    )
