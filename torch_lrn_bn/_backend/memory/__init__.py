"""The last pass: plans what backward keeps and what it computes again, for the real inputs."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Container, Hashable, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from ... import _compat
from ..._graph.backend_report import record_plan
from ..._graph.calls import function_of
from ..._graph.report import PlanReport
from ..._memory.block import (
    IN_A_TRANSFORM,
    IN_GRAPH,
    Block,
    is_saving,
    obstacle_to_saving,
    open_blocks,
)
from ..._memory.budget import Budget
from ..._memory.calls import Modes, items_in
from ..._memory.in_dynamo import save_memory_here
from ..._memory.kept import is_ordinary
from ..._memory.orders import Run
from ..._memory.tally import Notice
from ..overlap import Graph
from ..values import value_of
from . import planner
from .calls import report_of, running_call
from .facts import facts_of, facts_of_stock
from .joining import describe
from .probes import apart
from .schedule import Schedule
from .splits import split_casts, split_dropouts
from .stops import MOST_PLANS, Orders, Tree
from .visits import Observer, Program, Visit

_UNKNOWN_SIZES = "memory_budget has to guess at tensors whose sizes depend on the values of others"
_UNUSUAL = "a graph is given a tensor that is sparse, nested or of a subclass"


def take_out_marks(graph: fx.Graph) -> list[bool]:
    """Where the compiled code itself asks for `save_memory`: whether each wants its warning."""
    marks = graph.find_nodes(op="call_function", target=save_memory_here)
    warns = [bool(mark.args[0]) for mark in marks]
    for mark in marks:
        graph.erase_node(mark)
    return warns


def _followed(node: fx.Node, function: Callable[..., object]) -> Callable[..., object]:
    def planned(run: Run, /, *args: object, **kwargs: object) -> object:
        return run.call(node, function, args, kwargs)

    return planned


def _symbols_of(example: object) -> set[object]:
    """Of a number, or of a tensor's sizes and strides."""
    if isinstance(example, torch.SymInt):
        return set(free_symbols(example))
    if isinstance(example, Tensor) and example.layout == torch.strided and not example.is_nested:
        return set(free_symbols([*example.shape, *example.stride()]))
    return set()


def _inputs_that_set_sizes(module: fx.GraphModule) -> list[int]:
    """A number that sets none, such as a count of steps, needs no plan for each of its values."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    tensors = items_in([value_of(node) for graph in graphs for node in graph.nodes], Tensor)
    in_sizes = set[object]().union(*map(_symbols_of, tensors))
    examples = map(value_of, module.graph.find_nodes(op="placeholder"))
    return [index for index, example in enumerate(examples) if _symbols_of(example) & in_sizes]


def records_gradients(graph: fx.Graph) -> bool:
    outputs = items_in(list(map(value_of, graph.output_node().all_input_nodes)), Tensor)
    return any(output.requires_grad for output in outputs)


class Planned:
    """Runs a rewritten graph as it is, or by a plan."""

    def __init__(self, module: fx.GraphModule, stock: fx.GraphModule | None = None) -> None:
        split_casts(module.graph)  # which costs no time, unlike the next
        module.recompile()
        self._plain = _compat.forward_of(module)
        split_dropouts(graph := copy.deepcopy(module.graph))
        split = fx.GraphModule(module, graph)
        self._program = Program(split, facts_of(split), object())
        self._stock = stock and Program(stock, facts_of_stock(stock), None)
        held = map(_compat.is_held_outside, module.graph.find_nodes(op="placeholder"))
        self._state = {index for index, is_held in enumerate(held) if is_held}
        self._symbolic = _inputs_that_set_sizes(module)
        self._records = records_gradients(graph)
        self._has_a_transform = any(map(_compat.disables_hooks, graph.nodes))
        tensors = items_in(list(map(value_of, graph.nodes)), Tensor)
        sizes = (size for x in tensors if x.requires_grad and not x.is_nested for size in x.shape)
        self._has_unknown_sizes = any(map(has_free_unbacked_symbols, sizes))
        self._saving: tuple[Orders, PlanReport] | None = None
        self._tree = Tree()
        self._lean: dict[Hashable, Orders] = {}

    @functools.cached_property
    def _following(self) -> Graph:
        """Takes a `Run` first."""
        (module, facts, _), graph, twins = self._program, fx.Graph(), dict[fx.Node, fx.Node]()
        run = graph.placeholder("run_of_the_plan")
        graph.output(graph.graph_copy(module.graph, twins))
        for node, fact in facts.items():
            if fact.is_known and (function := function_of(node)) is not None:
                twin = twins[node]
                twin.op, twin.target = "call_function", _followed(node, function)
                twin.args = (run, *twin.args)
        return fx.GraphModule(module, graph).forward

    def _run(self, run: Run, orders: Orders, inputs: Sequence[object]) -> object:
        return run.graph(self._following, orders, *inputs) if orders else self._plain(*inputs)

    def _visit(self, observer: Observer, inputs: Sequence[object], given: Container[int]) -> Visit:
        stock = self._stock or self._program
        return Visit(self._program, stock, Modes.now(), *observer.see(inputs, given))

    def _plan_alone(
        self, inputs: Sequence[object], repeats_products: bool
    ) -> tuple[Orders, PlanReport]:
        """Whatever other graphs there are."""
        visit = self._visit(Observer(), inputs, range(len(inputs)))

        def plan() -> tuple[Orders, PlanReport]:
            description = describe([visit], repeats_products=repeats_products)
            choose = planner.lean_plan if repeats_products else planner.cheap_plan
            schedule = Schedule(description.step, choose(description.step))
            report = report_of(description, schedule, max(schedule.memory()), None)
            return description.orders(schedule.plan).get(0, {}), report

        return apart(plan)

    def maybe_saving(self, *inputs: object) -> object:
        """Inside `save_memory`, the plan for the first shapes serves all."""
        if not (open_blocks and is_saving() and all(map(is_ordinary, inputs))):
            return self._plain(*inputs)
        if self._saving is None:
            self._saving = self._plan_alone(inputs, repeats_products=False)
        orders, report = self._saving
        record_plan(self._program.name, report)
        return self._run(Run(), orders, inputs)

    def within(self, budget: Budget, is_whole: bool, *inputs: object) -> object:
        if not torch.is_grad_enabled() and not self._records:
            return self._plain(*inputs)
        if (obstacle := self._obstacle(inputs)) is not None:
            if not (_compat.is_dry_run() or _compat.is_in_backward()):
                warnings.warn(f"memory_budget does not hold here: {obstacle}", stacklevel=1)
            return self._plain(*inputs)
        if self._has_unknown_sizes:
            warnings.warn(_UNKNOWN_SIZES, stacklevel=1)
        call = running_call(budget)
        if not (self._records or call.stops):
            return self._plain(*inputs)
        chosen = map(inputs.__getitem__, self._symbolic)
        shapes = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in chosen)
        is_whole = is_whole and call.is_alone and not call.stops
        given = range(len(inputs)) if is_whole else self._state
        stop = call.arrive(
            self._tree, (self, shapes), inputs, lambda: self._visit(call.observer, inputs, given)
        )
        if call.is_learning and is_whole:
            call.plan()
        orders = self._lean_orders(shapes, inputs) if call.is_learning else stop.orders
        if not (has_hooks := bool(orders) or call.is_learning):
            call.observer.note_no_hooks(inputs)
        with Block() if has_hooks else contextlib.nullcontext():
            outputs = self._run(Run() if call.is_learning else call.run, orders, inputs)
        if not is_whole:
            call.observer.note_weights(inputs)
        call.leave(outputs, is_whole)
        return outputs

    def _lean_orders(self, shapes: Hashable, inputs: Sequence[object]) -> Orders:
        if shapes not in self._lean:
            if len(self._lean) >= MOST_PLANS:
                self._lean.pop(next(iter(self._lean)), None)
            self._lean[shapes] = self._plan_alone(inputs, repeats_products=True)[0]
        return self._lean[shapes]

    def _obstacle(self, inputs: Sequence[object]) -> str | None:
        if self._has_a_transform:
            return IN_A_TRANSFORM
        return obstacle_to_saving() or (None if all(map(is_ordinary, inputs)) else _UNUSUAL)


def always_saving(
    module: fx.GraphModule,
    graph: Graph,
    notice: Notice | None,
    is_marked: bool,
    ends_the_pass: bool,
) -> Graph:
    obstacle = IN_A_TRANSFORM if any(map(_compat.disables_hooks, module.graph.nodes)) else None

    def run(*inputs: object) -> object:
        with Block(notice, IN_GRAPH if is_marked else None, obstacle, ends_the_pass):
            return graph(*inputs)

    return run
