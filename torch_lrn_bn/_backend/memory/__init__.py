"""The last pass: a second form of a graph for `save_memory`, in which cheap ops offer recipes."""

import functools

from torch import Tensor, fx

from ... import _compat
from ..._graph.calls import VIEWS, function_of, name_of_call, names
from ..._memory.block import IN_A_TRANSFORM, IN_GRAPH, Block, is_saving, open_blocks
from ..._memory.hooks import set_dead_end, set_proved
from ..._memory.in_dynamo import save_memory_here
from ..._memory.offers import CheapOp, Held
from ..._memory.tally import Notice
from ..accesses import Accesses
from ..effects import Effect, effect_of
from ..overlap import Graph
from ..values import tensor_of, value_of

IS_PROVED = "torch_lrn_bn.is_proved"  # of a norm: nothing writes to its tensors afterwards
_CHEAP = names(
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "cat interpolate pixel_shuffle pad masked_fill where mul add"
)
_PASS_ON = VIEWS | names("cat pixel_shuffle masked_fill where add")  # or their recipes do
_SAVE_NOTHING = names("stack concat sum mean roll flip clone sub neg size output")


def take_out_marks(graph: fx.Graph) -> list[bool]:
    """Where the compiled code itself asks for `save_memory`: whether each wants its warning."""
    marks = graph.find_nodes(op="call_function", target=save_memory_here)
    warns = [bool(mark.args[0]) for mark in marks]
    for mark in marks:
        graph.erase_node(mark)
    return warns


def _possibly_saved(graph: fx.Graph) -> set[fx.Node]:
    saved: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        name = name_of_call(node)
        if name not in _SAVE_NOTHING and (name not in _PASS_ON or node in saved):
            saved.update(node.all_input_nodes)
    return saved


def _dead_ends(graph: fx.Graph) -> list[fx.Node]:
    """The calls whose results reach no output. A recipe cannot count on what they keep."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node.op.startswith("call") and node not in live]


def _cheap_op(node: fx.Node, accesses: Accesses, may_be_saved: bool) -> CheapOp | None:
    name, function = name_of_call(node), function_of(node)
    if name not in _CHEAP or function is None or tensor_of(node) is None:
        return None
    if effect_of(node) not in (Effect.FRESH, Effect.VIEW):
        return None
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), lambda operand: operands.append(operand))
    tensors = [operand for operand in operands if isinstance(value_of(operand), Tensor)]
    stays_unchanged = [accesses.stays_unchanged(tensor, node) for tensor in tensors]
    result_stays = accesses.stays_unchanged(node, node)
    return CheapOp(name, function, stays_unchanged, result_stays, may_be_saved)


def with_cheap_recipes(module: fx.GraphModule, accesses: Accesses, plain: Graph) -> Graph:
    """Runs `plain`, or inside `save_memory` that second form."""
    saved, nodes = _possibly_saved(module.graph), module.graph.nodes
    cheap = {node: op for node in nodes if (op := _cheap_op(node, accesses, node in saved))}
    proved = [node for node in nodes if node.meta.get(IS_PROVED)]
    if not (cheap or proved):
        return plain

    @functools.cache
    def saving() -> Graph:
        graph, twins = fx.Graph(), dict[fx.Node, fx.Node]()
        held = graph.placeholder("held_recipes")
        graph.output(graph.graph_copy(module.graph, twins))
        for node, op in cheap.items():
            twin = twins[node]
            twin.op, twin.target, twin.args = "call_function", op.as_function(), (held, *twin.args)
        for switch, calls in (set_dead_end, _dead_ends(module.graph)), (set_proved, proved):
            for node in calls:
                with graph.inserting_before(twins[node]):
                    graph.call_function(switch, (True,))
                with graph.inserting_after(twins[node]):
                    graph.call_function(switch, (False,))
        return fx.GraphModule(module, graph).forward

    def run(*inputs: object) -> object:
        if not (open_blocks and is_saving()):
            return plain(*inputs)
        try:
            return saving()(Held(), *inputs)
        finally:
            set_dead_end(False)
            set_proved(False)

    return run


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
