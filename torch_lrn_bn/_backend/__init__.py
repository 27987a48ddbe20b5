"""The `torch.compile` backends, which rewrite the graph that Dynamo has captured.

Four passes go over a graph: recognise.py, fuse.py, layout.py and memory/. Dynamo's guards vouch
for the graph, so the model needs no change and no watching.
"""

import copy
import functools
from collections.abc import Sequence

from torch import fx

from .. import _compat
from .._graph.backend_report import Finding, is_whole_model, record
from .._graph.report import RegionReport
from .._memory.budget import Budget, parse_budget
from .._memory.tally import Notice
from .._ops.dispatch import ops
from .accesses import Accesses
from .checkpoints import checkpoints_in, eager_checkpoint
from .fuse import Fuser
from .layout import choose_layouts
from .layout_ops import backward_reads_output
from .memory import Planned, always_saving, records_gradients, take_out_marks
from .overlap import Graph
from .recognise import recognise
from .strides import mark_unknown_strides

# The graphs of one compiled model are given the same options. An entry keeps its key in use.
_notices: dict[int, tuple[object, Notice]] = {}


class _Rewrite:
    """Rewrites a graph in place, and the bodies of its checkpoints."""

    def __init__(
        self,
        module: fx.GraphModule,
        for_inductor: bool,
        channels_last: bool | None = None,
        is_body: bool = False,
    ) -> None:
        self._module, self._stock, graph = module, copy.deepcopy(module.graph), module.graph
        if not is_body:
            mark_unknown_strides(module)
        self.findings: list[Finding] = []
        self.regions: list[RegionReport] = []
        twins = dict(zip(graph.nodes, self._stock.nodes, strict=True))
        for node, body in checkpoints_in(module):
            take_out_marks(body.graph)
            inner = _Rewrite(body, for_inductor, channels_last, is_body=True)
            self.findings += inner.findings
            self.regions += inner.regions
            twins[node].target = eager_checkpoint(body, inner.eager(), inner.only_read)
            if not for_inductor:
                node.target = twins[node].target
        norms = recognise(graph)
        accesses = Accesses(graph, norms)
        inputs = graph.find_nodes(op="placeholder")
        self.only_read: list[bool] = [accesses.is_only_read(node) for node in inputs]
        fuser = Fuser(module, accesses, for_inductor, runs_again=is_body and not for_inductor)
        self.findings += fuser.fuse(norms)
        # What leaves a region is a copy, and backward would not see a write to that.
        saved = {n for n in graph.nodes if n in fuser.exposed and backward_reads_output(n)}
        self.regions += choose_layouts(
            graph, fuser.revealed | saved, channels_last, not for_inductor
        )
        self._apart = accesses.assumed_apart()
        module.recompile()

    def eager(self) -> Graph:
        return self.checked(_compat.forward_of(self._module))

    def eager_or_saving(self) -> Graph:
        if not records_gradients(self._module.graph):
            return self.eager()
        return self.checked(Planned(self._module).maybe_saving)

    def within(self, budget: Budget) -> Graph:
        stock = None if budget.share is None else fx.GraphModule(self._module, self._stock)
        planned = Planned(self._module, stock)
        return self.checked(functools.partial(planned.within, budget, is_whole_model(self._module)))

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
    others = dict(options or {})
    saves_memory = others.pop("save_memory", False)
    if not isinstance(saves_memory, bool):
        raise TypeError(f'options["save_memory"] must be a bool, but got {saves_memory!r}')
    channels_last = others.pop("channels_last", None)
    if not isinstance(channels_last, bool | None):
        raise TypeError(
            f'options["channels_last"] must be a bool or None, but got {channels_last!r}'
        )
    budget = others.pop("memory_budget", None)
    budget = None if budget is None else parse_budget(budget)
    if mode or others:
        given = f"mode={mode!r}" if mode else f"options={others!r}"
        raise ValueError(
            f'The backend "torch_lrn_bn" generates no code, so it has no use for {given}. '
            'For Inductor\'s modes and options, use backend="torch_lrn_bn_inductor".'
        )
    marks = take_out_marks(module.graph)
    rewrite = _Rewrite(module, False, channels_last)
    graph = rewrite.eager_or_saving() if budget is None else rewrite.within(budget)
    graph = record(rewrite.findings, rewrite.regions, module, example_inputs, graph)
    if budget is not None or not (saves_memory or marks):
        return graph
    notice = Notice() if any(marks) else None
    if saves_memory:
        _, notice = _notices.setdefault(id(options), (options, Notice()))
    ends_the_pass = bool(rewrite.findings) and is_whole_model(module)
    return always_saving(module, graph, notice, any(marks), ends_the_pass)


def with_inductor(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, object] | None = None,
) -> Graph:
    """The backend "torch_lrn_bn_inductor"."""
    options = dict(options or {})
    if options.pop("save_memory", False) or options.pop("memory_budget", None) is not None:
        raise ValueError(
            'Inductor decides for itself what backward keeps. For the options "save_memory" and '
            '"memory_budget", use backend="torch_lrn_bn".'
        )
    if options.pop("channels_last", None) is not None:
        raise ValueError(
            'Inductor chooses the layout itself. For the option "channels_last", use '
            'backend="torch_lrn_bn".'
        )
    rewrite = _Rewrite(module, for_inductor=True)
    # Or Inductor copies each convolution's channels-last result back to the traced layout.
    _compat.let_inductor_choose_layouts(
        [getattr(ops, name).default for name in _compat.native_op_names()]
    )
    graph = rewrite.checked(_compat.compile_with_inductor(module, example_inputs, mode, options))
    return record(rewrite.findings, rewrite.regions, module, example_inputs, graph)
