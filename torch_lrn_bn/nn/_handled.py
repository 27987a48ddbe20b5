"""Other libraries' norm layers, which a `Handler` or _channel_handlers.py describes.

Such a layer is converted to a subclass of its own class, so that its library still knows it.
"""

import functools
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .. import _compat
from .._ops.activations import NO_ACTIVATION
from .._ops.batch_norm import BatchNorm
from .._ops.norm.kind import NormCall
from .._ops.norm.model_tail import tail_of, with_tail
from .._ops.norm.running_stats import Tracking
from .._ops.norm.steps import Step, step_of_module
from .._ops.norm.tail import NO_TAIL
from ._batch_norm import DropInBatchNorm
from ._batch_norm_base import is_leaving_training
from ._channel_handlers import CHANNEL_HANDLERS, DROP_ACT, ChannelHandler, call_of
from ._fx import record_as_leaf, refuse_scripting
from ._group_norm import GroupNorm
from ._layouts import laid_out_as_by_torch, plainly_contiguous
from ._namesake import Namesake
from ._norm import NormLayer, has_no_kernels
from ._sync_batch_norm import SyncBatchNorm


@dataclass(frozen=True)
class Handler:
    """Says what a layer's `forward(x)` computes: a norm, and then some of its children.

    Args:
        then: The names of the children that the result goes through, in order.
        frozen: False for a subclass of torch's batch or group norm layers. True for a layer on
            `(N, C, H, W)` that always normalises by its `running_mean`, `running_var`, `weight`
            and `bias`.
        eps: A frozen layer's epsilon, if it has no attribute `eps`.
    """

    then: tuple[str, ...] = ()
    frozen: bool = False
    eps: float | None = None


_DETR_FAMILY = {
    "conditional_detr": "ConditionalDetr",
    "d_fine": "DFine",
    "dab_detr": "DabDetr",
    "deformable_detr": "DeformableDetr",
    "detr": "Detr",
    "grounding_dino": "GroundingDino",
    "rt_detr": "RTDetr",
    "rt_detr_v2": "RTDetrV2",
    "table_transformer": "TableTransformer",
}
_HANDLERS = {
    "timm.layers.norm_act.BatchNormAct2d": Handler(DROP_ACT),
    "timm.layers.norm_act.SyncBatchNormAct": Handler(DROP_ACT),
    "timm.layers.norm_act.FrozenBatchNormAct2d": Handler(DROP_ACT, frozen=True),
    "timm.layers.norm_act.GroupNormAct": Handler(DROP_ACT),
    "timm.layers.norm_act.GroupNorm1Act": Handler(DROP_ACT),
    "timm.layers.norm.GroupNorm": Handler(),
    "timm.layers.norm.GroupNorm1": Handler(),
    "torchvision.ops.misc.FrozenBatchNorm2d": Handler(frozen=True),
} | {
    f"transformers.models.{model}.modeling_{model}.{prefix}FrozenBatchNorm2d": Handler(
        frozen=True, eps=1e-5
    )
    for model, prefix in _DETR_FAMILY.items()
}
_HANDLERS |= {name: Handler(handler.then) for name, handler in CHANNEL_HANDLERS.items()}


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register_handler(layer_class: type[nn.Module] | str, handler: Handler) -> None:
    """Teaches `convert` and `convert_sync_batchnorm` a class of layer. They take it on trust.

    Args:
        layer_class: The class, or its module and name as in "timm.layers.norm_act.BatchNormAct2d".
            Its subclasses are not included.
        handler: What the class's forward computes.
    """
    if not isinstance(handler, Handler):
        raise TypeError(f"handler must be a Handler, but got {type(handler).__name__}")
    if not isinstance(layer_class, str):
        base = nn.Module if handler.frozen else (_compat.BatchNorm, nn.GroupNorm)
        if not (isinstance(layer_class, type) and issubclass(layer_class, base)):
            kind = (
                "a module class"
                if handler.frozen
                else "a subclass of a torch.nn batch norm or GroupNorm"
            )
            raise TypeError(f"layer_class must be {kind}, but got {layer_class!r}")
        layer_class = _name_of(layer_class)
    _HANDLERS[layer_class] = handler


class Handled(NormLayer):
    _original_class: Any
    _handler: Handler
    _namesake: Namesake
    _fuses_own_activation = True

    __prepare_scriptable__ = refuse_scripting

    def forward(self, x: Tensor) -> Tensor:
        if self._namesake.is_patched():
            return self._original_class.forward(self, x)
        if isinstance(x, Proxy) and (node := record_as_leaf(self, x)) is not None:
            return node
        step = self._own_activation()
        tail = NO_TAIL if step is None else tail_of(None, step)
        if (y := self._short_cut(x, tail)) is None:
            if (call := self._call_or_none(x)) is None:
                return self._original_forward(x)
            y = self._run(with_tail(call, tail, self._original_keeps_input) if step else call)
        return y if step else self._then(y)

    def _call_or_none(self, x: Tensor) -> NormCall | None:
        raise NotImplementedError

    def _original_forward(self, x: Tensor) -> Tensor:
        return self._original_class.forward(self, x)

    def _then(self, y: Any) -> Any:
        for name in self._handler.then:
            y = getattr(self, name)(y)
        return y

    def _own_activation(self) -> Step | None:
        """The one activation that `_then` comes to, if nothing is watching it."""
        if torch.compiler.is_dynamo_compiling() or _compat.has_global_hooks():
            return None
        if not self._fuses_own_activation:
            return None
        activations = []
        for name in self._handler.then:
            child: Any = _compat.children_of(self).get(name)
            step = step_of_module(child)
            if step is None or _compat.has_hooks(child) or _compat.is_overridden(child):
                return None
            activations += [step] if step.activation != NO_ACTIVATION else []
        return activations[0] if len(activations) == 1 else None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        handler = self._handler
        recipe = (isinstance(self, SyncBatchNorm), handler.then, handler.frozen, handler.eps)
        return unpickle_handled_layer, (self._original_class, *recipe), self.__getstate__()


class _Trainable(Handled):
    def _is_plain(self) -> bool:
        return False

    def _call_or_none(self: Any, x: Tensor) -> NormCall | None:
        return None if self._runs_as_torchs(x) else self._call(laid_out_as_by_torch(x))

    def _original_forward(self: Any, x: Tensor) -> Tensor:
        return self._then(self._torchs_forward(x))


class _WithoutState(Handled):
    def __prepare_scriptable__(self) -> nn.Module:  # type: ignore[override]
        """TorchScript puts this layer of the original class in its place, in the model too."""
        original: nn.Module = object.__new__(self._original_class)
        vars(original).update(vars(self))
        for name in "_plan", "_fuses_own_activation":
            vars(original).pop(name, None)
        return original


class _Grouped(_WithoutState):
    def _call_or_none(self: Any, x: Tensor) -> NormCall | None:
        # timm's "fast norm" has dtypes of its own.
        return None if getattr(self, "_fast_norm", False) else self._group_call(x)


class _OverChannels(_WithoutState):
    _channel_handler: ChannelHandler

    def _call_or_none(self, x: Tensor) -> NormCall | None:
        return call_of(self, self._channel_handler, x)


class _Frozen(Handled):
    _original_keeps_input = False

    def _call_or_none(self: Any, x: Tensor) -> NormCall | None:
        weight, bias, mean, variance = self.weight, self.bias, self.running_mean, self.running_var
        if not isinstance(x, Tensor) or is_leaving_training(False) or has_no_kernels(x):
            return None
        fits = x.dim() == 4 and x.shape[1] == weight.shape[0] and x.is_floating_point()
        if not fits or not weight.dtype == bias.dtype == mean.dtype == variance.dtype:
            return None
        # As its product with a vector would be.
        x = plainly_contiguous(x.to(torch.promote_types(x.dtype, weight.dtype)))
        if weight.dtype not in (x.dtype, torch.float32):
            return None
        if torch.is_grad_enabled():  # its own forward does not keep it for backward
            weight = weight.clone()
        eps = self.eps if self._handler.eps is None else self._handler.eps
        return NormCall(
            x, weight, bias, BatchNorm(eps, 1, False, Tracking(mean, variance)), NO_TAIL
        )


@functools.cache
def _subclass(original: type, handler: Handler, synchronized: bool) -> Any:
    bases: tuple[type, ...] = (_Frozen,)
    function = "batch_norm"
    members = {"_original_class": original, "_handler": handler, "__module__": "torch_lrn_bn.nn"}
    if over_channels := CHANNEL_HANDLERS.get(_name_of(original)):
        bases, function = (_OverChannels,), "layer_norm"
        members |= {"_channel_handler": over_channels, "_kind": over_channels.kind}
    elif issubclass(original, nn.GroupNorm) and not handler.frozen:
        bases, function = (_Grouped, GroupNorm), "group_norm"
    elif not handler.frozen:
        bases = (_Trainable, SyncBatchNorm if synchronized else DropInBatchNorm)
    members["_namesake"] = Namesake(original, function, is_torchs=False)
    # Initialisers such as mmengine's look among a class's direct bases.
    return type(original.__name__, (*bases, original, *original.__bases__), members)


def handled_class(layer: nn.Module, synchronized: bool = False) -> Any:
    """The class that a handler converts the layer to, or None."""
    if isinstance(layer, Handled):
        return _subclass(layer._original_class, layer._handler, synchronized)
    handler = _HANDLERS.get(_name_of(type(layer)))
    if handler is None or "forward" in vars(layer):
        return None
    original: type = type(layer)
    return _subclass(original, handler, synchronized or isinstance(layer, nn.SyncBatchNorm))


def unpickle_handled_layer(
    original: type, synchronized: bool, then: tuple[str, ...], frozen: bool, eps: float | None
) -> nn.Module:
    """An empty layer of the class that a `Handler` makes of `original`. Pickles call this."""
    if not (isinstance(original, type) and issubclass(original, nn.Module)):
        raise TypeError(f"expected a module class, but got {original!r}")
    cls = _subclass(cast(type, original), Handler(then, frozen, eps), synchronized)
    torch.serialization.add_safe_globals([(cls, f"{_name_of(cls)}.{id(cls)}")])  # names repeat
    return object.__new__(cls)


torch.serialization.add_safe_globals(
    [(unpickle_handled_layer, "torch_lrn_bn.nn.unpickle_handled_layer")]
)
