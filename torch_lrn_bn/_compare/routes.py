"""The ways to put a model on this package's kernels, and what a user would try without it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from .. import _compat
from .._convert import convert, revert
from .._graph.kinds import DROP_INS
from ..nn import LRN
from ..nn._fused import FusedLayer
from .checkpointing import checkpoint_blocks, remove_checkpoints
from .values import copied_model

IsLate = Callable[[], bool]  # to compile any more
# Takes a copy of the model, and returns what to call.
Prepare = Callable[[nn.Module, IsLate], Callable[..., object]]
STOCK, CONVERT = "stock", "convert"


@dataclass(frozen=True)
class Route:
    name: str
    prepare: Prepare
    code: str = ""
    compiles: bool = False


def in_channels_last(route: Route, model: nn.Module) -> Route:
    """The route, after the model and its inputs have been converted by hand."""
    is_3d = any(parameter.dim() == 5 for parameter in model.parameters())
    rank, layout = (5, torch.channels_last_3d) if is_3d else (4, torch.channels_last)

    def laid_out(x: object) -> object:
        is_image = isinstance(x, Tensor) and x.dim() == rank
        return x.to(memory_format=layout) if is_image else x  # type: ignore[attr-defined]

    def prepare(model: nn.Module, is_late: IsLate) -> Callable[..., object]:
        call = route.prepare(model.to(memory_format=layout), is_late)  # type: ignore[call-overload]
        return lambda *args, **kwargs: call(
            *map(laid_out, args), **{name: laid_out(x) for name, x in kwargs.items()}
        )

    code = f"model = model.to(memory_format={layout})  # and the images likewise"
    return Route(f"{route.name}, channels last", prepare, code, route.compiles)


def checkpointed(blocks: Sequence[type] | None = None) -> Route:
    names = "" if blocks is None else f", [{', '.join(cls.__name__ for cls in blocks)}]"
    code = f"torch_lrn_bn.checkpoint_blocks(model{names})"
    return Route("checkpointed", lambda model, _: checkpoint_blocks(model, blocks), code)


def converted(name: str, save_memory: bool = False) -> Route:
    code = f"torch_lrn_bn.convert(model{', save_memory=True' * save_memory})"
    return Route(name, lambda model, _: convert(model, save_memory=save_memory), code)


def compiled(name: str, **options: object) -> Route:
    def prepare(model: nn.Module, is_late: IsLate) -> Callable[..., object]:
        from .._backend import without_codegen  # which loads Dynamo

        def backend(module: fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
            if is_late():
                raise TimeoutError("compiling outlasts the time budget")
            return without_codegen(module, inputs, options=options)

        return torch.compile(model, backend=backend)

    given = f", options={options}".replace("'", '"') if options else ""
    return Route(
        name, prepare, f'model = torch.compile(model, backend="torch_lrn_bn"{given})', True
    )


AS_IT_IS = Route(STOCK, lambda model, _: model)


def routes_for(
    model: nn.Module, trains: bool, blocks: Sequence[type] | None, memory_budget: object
) -> list[Route]:
    """Those that ask less of the user come first."""
    return [
        AS_IT_IS,
        in_channels_last(AS_IT_IS, model),
        *[checkpointed(blocks)] * trains,
        converted(CONVERT),
        *[converted(f"{CONVERT} + save_memory", save_memory=True)] * trains,
        compiled("backend"),
        *[compiled("backend + save_memory", save_memory=True)] * trains,
        *[compiled("backend + budget", memory_budget=memory_budget)] * trains,
    ]


def _has_no_namesake(layer: nn.Module) -> bool:
    is_drop_in = type(layer) in DROP_INS.values() and getattr(layer, "activation", None) is None
    return isinstance(layer, FusedLayer | LRN) and not is_drop_in


def as_stock(model: nn.Module) -> nn.Module:
    """A copy with no route on it. Layers that were written with this package stay."""
    model = copied_model(_compat.uncompiled(model))
    model.zero_grad()
    remove_checkpoints(model)
    return model if any(map(_has_no_namesake, model.modules())) else revert(model)
