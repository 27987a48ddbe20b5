"""The ways to put a model on this package's kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx, nn

from .. import _compat
from .._convert import convert, revert
from .._graph.kinds import DROP_INS
from ..nn import LRN
from ..nn._fused import FusedLayer
from .values import copied_model

# Takes a copy of the model and the time after which it should give up, and returns what to call.
Prepare = Callable[[nn.Module, float], Callable[..., object]]
STOCK = "stock"


@dataclass(frozen=True)
class Route:
    name: str
    prepare: Prepare
    code: str = ""
    saves_memory: bool = False


def _converted(saves_memory: bool) -> Prepare:
    return lambda model, deadline: convert(model, save_memory=saves_memory)


def _compiled(**options: object) -> Prepare:
    def prepare(model: nn.Module, deadline: float) -> Callable[..., object]:
        from .._backend import without_codegen  # which loads Dynamo

        def backend(module: fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
            if time.perf_counter() > deadline:
                raise TimeoutError("compiling outlasts the time budget")
            return without_codegen(module, inputs, options=options)

        return torch.compile(model, backend=backend)

    return prepare


_CONVERT, _COMPILE = (
    "torch_lrn_bn.convert(model",
    'model = torch.compile(model, backend="torch_lrn_bn"',
)
ROUTES = (
    Route(STOCK, lambda model, deadline: model),
    Route("convert", _converted(False), _CONVERT + ")"),
    Route("convert + save_memory", _converted(True), _CONVERT + ", save_memory=True)", True),
    Route("backend", _compiled(), _COMPILE + ")"),
    Route(
        "backend + save_memory",
        _compiled(save_memory=True),
        _COMPILE + ', options={"save_memory": True})',
        True,
    ),
)


def _has_no_namesake(layer: nn.Module) -> bool:
    is_drop_in = type(layer) in DROP_INS.values() and getattr(layer, "activation", None) is None
    return isinstance(layer, FusedLayer | LRN) and not is_drop_in


def as_stock(model: nn.Module) -> nn.Module:
    """A copy with no route on it. Layers that were written with this package stay."""
    model = copied_model(_compat.uncompiled(model))
    model.zero_grad()
    return model if any(map(_has_no_namesake, model.modules())) else revert(model)
