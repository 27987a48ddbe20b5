"""The `torch.compile` backends, which rewrite the graph that Dynamo has captured.

Dynamo's guards vouch for the graph, so the model needs no change and no watching.
"""

import copy
from collections.abc import Sequence

from torch import fx

from .. import _compat
from .._backend_report import record
from .._ops.dispatch import ops
from .checkpoints import checkpoints_in, eager_checkpoint
from .overlap import Graph
from .rewriting import Rewriter


class _Rewrite:
    """Rewrites a graph in place, and the bodies of its checkpoints."""

    def __init__(self, module: fx.GraphModule, for_inductor: bool, is_body: bool = False) -> None:
        self._module, self._stock = module, copy.deepcopy(module.graph)
        twins = dict(zip(module.graph.nodes, self._stock.nodes, strict=True))
        for node, body in checkpoints_in(module):
            inner = _Rewrite(body, for_inductor, is_body=True)
            twins[node].target = eager_checkpoint(body, inner.eager(), inner.only_read)
            if not for_inductor:
                node.target = twins[node].target
        rewriter = Rewriter(module, for_inductor, runs_again=is_body and not for_inductor)
        inputs = module.graph.find_nodes(op="placeholder")
        self.only_read: list[bool] = [rewriter.accesses.is_only_read(node) for node in inputs]
        record(rewriter.run())
        self._apart = rewriter.accesses.assumed_apart()
        module.recompile()

    def eager(self) -> Graph:
        return self.checked(_compat.forward_of(self._module))

    def checked(self, rewritten: Graph) -> Graph:
        if not self._apart.written:
            return rewritten
        return self._apart.checked(rewritten, fx.GraphModule(self._module, self._stock).forward)


def without_codegen(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, object] | None = None,
) -> Graph:
    """The backend "torch_lrn_bn"."""
    if mode or options:
        given = f"mode={mode!r}" if mode else f"options={options!r}"
        raise ValueError(
            f'The backend "torch_lrn_bn" generates no code, so it has no use for {given}. '
            'For Inductor\'s modes and options, use backend="torch_lrn_bn_inductor".'
        )
    return _Rewrite(module, for_inductor=False).eager()


def with_inductor(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, object] | None = None,
) -> Graph:
    """The backend "torch_lrn_bn_inductor"."""
    rewrite = _Rewrite(module, for_inductor=True)
    # Or Inductor copies each convolution's channels-last result back to the traced layout.
    _compat.let_inductor_choose_layouts(
        [getattr(ops, name).default for name in _compat.native_op_names()]
    )
    return rewrite.checked(_compat.compile_with_inductor(module, example_inputs, mode, options))
