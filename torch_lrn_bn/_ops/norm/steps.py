"""Recognises the calls that can become part of a norm: an add, an activation, or an idle one."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..activations import ACTIVATIONS, DEFAULT_SLOPE, LEAKY_RELU, NO_ACTIVATION, Spelling


class Step(NamedTuple):
    """A call that can become part of a norm."""

    name: str  # "add", "identity" or an activation's
    in_place: bool
    activation: int = NO_ACTIVATION
    negative_slope: float = DEFAULT_SLOPE


IDENTITY = Step("identity", True)
PRELU = Step("prelu", False, LEAKY_RELU)
_PRELUS = (F.prelu, torch.prelu, Tensor.prelu)
_ADDS: dict[object, Step] = {
    **dict.fromkeys((operator.add, torch.add, Tensor.add, Tensor.__add__), Step("add", False)),
    **dict.fromkeys((operator.iadd, Tensor.add_, Tensor.__iadd__), Step("add", True)),
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_DROPOUT_PARAMETERS = {"p": 0.5, "training": True, "inplace": False}
_SPELLINGS: dict[object, list[tuple[int, Spelling]]] = {}
for _activation in ACTIVATIONS:
    for _spelling in _activation.spellings:
        _SPELLINGS.setdefault(_spelling.function, []).append((_activation.code, _spelling))


def _bind(
    parameters: Mapping[str, object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any] | None:
    """The arguments after the input by name, if all are constants."""
    bound = {**parameters, **dict(zip(parameters, args[1:], strict=False)), **kwargs}
    if not 1 <= len(args) <= 1 + len(parameters) or len(bound) != len(parameters):
        return None
    return bound if all(type(v) in (bool, int, float, str) for v in bound.values()) else None


def classify(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Step | None:
    """Serves a graph's nodes and real calls alike."""
    if function in _ADDS:
        return _ADDS[function] if len(args) == 2 and not kwargs else None
    if function in _PRELUS:
        return PRELU if args and len(args) + len(kwargs) == 2 and "input" not in kwargs else None
    for code, spelling in _SPELLINGS.get(function, ()):
        bound = _bind(spelling.parameters, args, kwargs)
        if bound is not None and spelling.requires.items() <= bound.items():
            in_place = bool(bound.get("inplace")) or spelling.function.__name__.endswith("_")
            slope = bound.get("negative_slope", DEFAULT_SLOPE)
            if abs(slope) < float("inf"):
                return Step(str(ACTIVATIONS[code].name), in_place, code, slope)
    if function in _DROPOUTS and (bound := _bind(_DROPOUT_PARAMETERS, args, kwargs)):
        return IDENTITY if bound["p"] == 0 or not bound["training"] else None
    return None


def slopes_of(args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Of a call that is a `PRELU`."""
    return args[1] if len(args) == 2 else kwargs.get("weight")


_MODULES = {entry.module: entry.spellings[0] for entry in ACTIVATIONS if entry.module}


def step_of_module(module: nn.Module) -> Step | None:
    if type(module) is nn.Identity:
        return IDENTITY
    if (spelling := _MODULES.get(type(module))) is None:
        return None
    return _step_of_call(spelling.function, *[getattr(module, n) for n in spelling.parameters])


# A layer with a handler asks at every call.
@functools.lru_cache(typed=True)
def _step_of_call(function: object, *options: object) -> Step | None:
    return classify(function, (None, *options), {})
