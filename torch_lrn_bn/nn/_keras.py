"""Builds a FusedBatchNorm from a Keras BatchNormalization layer's config and weights."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._compat import parameters_of
from ._batch_norm_base import BatchNormBase

_Layer = TypeVar("_Layer", bound=BatchNormBase)

# These change what the layer itself computes in training.
_REFUSED = ("renorm", "virtual_batch_size", "adjustment")
# Keras applies these outside the layer's call.
_LEFT_TO_THE_USER = ("beta_regularizer", "gamma_regularizer", "beta_constraint", "gamma_constraint")


def layer_from_keras(
    make: Callable[..., _Layer], config: Mapping[str, Any], weights: Sequence[Any], data_format: str
) -> _Layer:
    _check_config(config)
    state = _named_weights(config, weights)
    statistic = state["running_mean"]
    layer = make(
        len(statistic),
        eps=float(config.get("epsilon", 1e-3)),
        momentum=1 - float(config.get("momentum", 0.99)),
        affine="weight" in state or "bias" in state,
        dtype=torch.float64 if statistic.dtype == torch.float64 else torch.float32,
        data_format=data_format,
    )
    layer._biased_running_var = True
    for name in {"weight", "bias"} - state.keys() if layer.affine else ():
        # As a buffer it is never trained, and the state_dict keeps BatchNorm2d's keys.
        layer.register_buffer(name, parameters_of(layer).pop(name).detach())
    with torch.no_grad():
        for name, value in state.items():
            getattr(layer, name).copy_(value)
    return layer if config.get("trainable", True) else layer.freeze()


def _check_config(config: Mapping[str, Any]) -> None:
    if not isinstance(config, Mapping) or not {"momentum", "epsilon"} & config.keys():
        raise ValueError(
            "config must be the dict from a Keras BatchNormalization layer's get_config(), but got "
            f"{config!r}"
        )
    axis = config.get("axis", -1)
    if isinstance(axis, Sequence) and len(axis) != 1:
        raise ValueError(f"config['axis'] must name one axis, but got {axis!r}")
    if not 0 <= config.get("momentum", 0.99) <= 1:
        raise ValueError(f"config['momentum'] must be from 0 to 1, but got {config['momentum']!r}")
    for option in _REFUSED:
        if config.get(option):
            raise ValueError(f"config[{option!r}] must be unset, but got {config[option]!r}")
    if dropped := [option for option in _LEFT_TO_THE_USER if config.get(option)]:
        message = f"from_keras does not apply {', '.join(dropped)}; do so in the training loop"
        warnings.warn(message, stacklevel=4)
    if config.get("synchronized"):
        message = "the Keras layer is synchronized; call convert_sync_batchnorm on the model"
        warnings.warn(message, stacklevel=4)


def _named_weights(config: Mapping[str, Any], weights: Sequence[Any]) -> dict[str, torch.Tensor]:
    names = {"weight": "gamma"} if config.get("scale", True) else {}
    names |= {"bias": "beta"} if config.get("center", True) else {}
    names |= {"running_mean": "moving_mean", "running_var": "moving_variance"}
    tensors = [_tensor(weight) for weight in weights]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(shapes) != len(names) or len(set(shapes)) != 1 or len(shapes[0]) != 1:
        raise ValueError(
            f"weights must be {len(names)} vectors of one length for this config "
            f"({', '.join(names.values())}), but got shapes {shapes}"
        )
    return dict(zip(names, tensors, strict=True))


def _tensor(weight: Any) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight
    # Through a list, because torch cannot read Keras's bfloat16 arrays.
    is_double = str(getattr(weight, "dtype", "")) == "float64"
    values = weight.tolist() if hasattr(weight, "tolist") else weight
    return torch.tensor(values, dtype=torch.float64 if is_double else torch.float32)
