"""The `torch.compile` backends, which rewrite the graph that Dynamo has captured.

Dynamo's guards vouch for the graph, so the model needs no change and no watching.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .. import _compat
from .._backend_report import record
from .._ops.dispatch import ops
from .._patterns import writes_in_place
from .rewriting import Rewriter
from .values import storages, written_by


def _checkpoints(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    for node in module.graph.nodes:
        if _compat.is_checkpoint(node):
            body: Any = node.args[0]
            yield node, getattr(module, body.target)


def _eager_checkpoint(body: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's own node counts on a compiler to replay random numbers, and so does not."""
    context = _compat.checkpoint_context(body)
    options: dict[str, Any] = {} if context is None else {"context_fn": context}
    options["use_reentrant"] = False
    written = set().union(*(written_by(node) for node in body.graph.nodes if writes_in_place(node)))
    # A counter has become an argument, which the checkpoint would refuse to find changed.
    is_state = [
        bool(storages([node]) & written) for node in body.graph.find_nodes(op="placeholder")
    ]

    def eager_checkpoint(_: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        state = [
            arg if held and not arg.requires_grad else None
            for arg, held in zip(args, is_state, strict=True)
        ]

        def run(*rest: Any) -> Any:
            return body.forward(*(a if s is None else s for a, s in zip(rest, state, strict=True)))

        rest = (a if s is None else None for a, s in zip(args, state, strict=True))
        return checkpoint(run, *rest, **options | kwargs)

    return eager_checkpoint


def _rewrite(module: fx.GraphModule, for_inductor: bool) -> bool:
    """Returns whether any layer runs on this package's ops."""
    in_checkpoints = False
    for node, body in _checkpoints(module):
        if not for_inductor:
            node.target = _eager_checkpoint(body)
        in_checkpoints |= _rewrite(body, for_inductor)
    record(reports := Rewriter(module.graph, for_inductor).run())
    module.recompile()
    return in_checkpoints or any(report.converted for report in reports)


def without_codegen(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend "torch_lrn_bn"."""
    _rewrite(module, for_inductor=False)
    return module.forward


def with_inductor(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend "torch_lrn_bn_inductor"."""
    is_on_cpu = all(value.is_cpu for value in example_inputs if isinstance(value, Tensor))
    if _rewrite(module, for_inductor=True) and is_on_cpu and torch.is_grad_enabled():
        # Inductor's move to channels last adds transposes to backward, which our ops cannot absorb.
        options = {"layout_optimization": False} | (options or {})
    # Or Inductor copies each convolution's channels-last result back to the traced layout.
    _compat.let_inductor_choose_layouts(
        [getattr(ops, name).default for name in _compat.native_op_names()]
    )
    return _compat.compile_with_inductor(module, example_inputs, mode, options)
