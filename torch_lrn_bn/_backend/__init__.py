"""The `torch.compile` backends, which rewrite the graph that Dynamo has captured.

Dynamo's guards vouch for the graph, so the model needs no change and no watching.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from .. import _compat
from .._backend_report import record
from .._ops.dispatch import ops
from .rewriting import Rewriter


def _checkpoints(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    for node in module.graph.nodes:
        if _compat.is_checkpoint(node):
            body: Any = node.args[0]
            yield node, getattr(module, body.target)


def _checkpoint_with(context: Callable[..., Any]) -> Callable[..., Any]:
    def selective_checkpoint(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(*args, context_fn=context, **kwargs)

    return selective_checkpoint


def _rewrite(module: fx.GraphModule, for_inductor: bool) -> None:
    for node, body in _checkpoints(module):
        _rewrite(body, for_inductor)
        if not for_inductor:
            # Dynamo's own node counts on a compiler to replay random numbers, and so does not.
            node.target = checkpoint
            node.kwargs = {"use_reentrant": False, **node.kwargs}
            if (context := _compat.checkpoint_context(body)) is not None:
                node.target = _checkpoint_with(context)
    record(Rewriter(module.graph, for_inductor).run())
    module.recompile()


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
    _rewrite(module, for_inductor=True)
    # Or Inductor copies each convolution's channels-last result back to the traced layout.
    _compat.let_inductor_choose_layouts(
        [getattr(ops, name).default for name in _compat.native_op_names()]
    )
    return _compat.compile_with_inductor(module, example_inputs, mode, options)
