"""Traces paths through one module's forward on stand-ins. The graphs are read, never run.

`fx.Tracer` is not used, because it patches `nn.Module` for the whole process.
"""

import dis
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, GraphAppendingTracer, TraceError

from .. import _compat
from .._graph.calls import IN_PLACE_OPERATORS, step_of
from ..nn._norm import NormLayer
from .branches import Branch, Read, is_users, watch
from .placeholder import autograd_state
from .sites import BranchGuard, Path, branch_key, stack_within
from .snapshot import Snapshot
from .stand_in import StandIns

_MOST_PATHS = 64
_MOST_BRANCHES_ON_A_PATH = 256


def _package_of_forward(module: nn.Module) -> str:
    """Empty where the forward is not that of the module's class."""
    return "" if "forward" in vars(module) else _package_of_classes_forward(module)


def _package_of_classes_forward(module: nn.Module) -> str:
    return getattr(inspect.getattr_static(type(module), "forward"), "__module__", None) or ""


def is_builtin(module: nn.Module) -> bool:
    return _package_of_forward(module).startswith(("torch.nn.modules.", "torch_lrn_bn.nn."))


def is_traceable(module: nn.Module) -> bool:
    """A replaced forward may be anything."""
    return "forward" not in vars(module) and has_traceable_class(module)


def has_traceable_class(module: nn.Module) -> bool:
    """torch's wrappers talk to other processes."""
    if isinstance(module, fx.GraphModule):
        return True
    package = _package_of_classes_forward(module)
    if package.startswith(("torch.", "torch_lrn_bn.")):
        forward = inspect.getattr_static(type(module), "forward")
        return forward is nn.Sequential.forward or can_wait(module)
    return package != ""


def can_wait(module: nn.Module) -> bool:
    plain = isinstance(module, NormLayer) and getattr(module, "activation", None) is None
    return plain and is_builtin(module)


class _Value(fx.Proxy):
    """Unlike its base, tells `a += b` from `a + b`, and will pass for any number.

    Any will do, since a site names its own stack, and no branch on a local is trusted.
    """

    def __getattr__(self, name: str) -> Attribute:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            self.tracer.create_proxy("call_method", "copy_", (self.data, value), {})
        else:
            super().__setattr__(name, value)

    def __index__(self) -> int:
        self.tracer.has_guessed = True  # type: ignore[attr-defined]
        return 2

    __len__ = __index__

    def __iter__(self) -> Iterator[fx.Proxy]:
        # The base's leaves its frame in a cycle, and the forward's values then look stored.
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] == "UNPACK_SEQUENCE":
            return (self[index] for index in range(count))  # type: ignore[index]
        return self.tracer.iter(self)


class _Attribute(Attribute, _Value):
    pass


def _recorder(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda *args: args[0].tracer.create_proxy("call_function", function, args, {})


for _function in IN_PLACE_OPERATORS:
    setattr(_Value, f"__{_function.__name__}__", _recorder(_function))


class Trace(GraphAppendingTracer):
    """One path. A branch on a traced value takes the next of `choices`, and then False.

    `events` is all else that happened, in order: a module that is called, a `BranchGuard`, or the
    text of a turn that cannot be guarded. A node's `time` is the number of events before it, and
    its `last_time` that when the forward let go of its value.
    """

    def __init__(
        self, owner: nn.Module, unfused: set[nn.Module], training: bool, choices: list[bool]
    ) -> None:
        super().__init__(fx.Graph())
        self.choices = list(choices)
        self.branch_points: list[object] = []
        self.events: list[nn.Module | BranchGuard | str] = []
        self.layer_calls: list[fx.Node] = []
        self.has_guessed = False  # a number or a length, which a loop may go by
        self.failure: str | None = None
        self.refuses_input = False  # the path ends at the forward's own `raise` or `assert`
        self.paths: dict[nn.Module, Path] = {}
        self.originals: dict[nn.Module, nn.Module] = {}
        self._enclosing: list[nn.Module] = []
        self._waiting: dict[fx.Node, weakref.ref[fx.Proxy]] = {}
        self._optional: dict[str, tuple[object, object]] = {}  # each default, and what was passed
        self._tested: set[str | None] = set()
        self._shared = Snapshot()

        self._stand_ins = StandIns(self._unknown)
        self.copy = self._stand_ins.of(owner)
        vars(self.copy).pop("forward", None)  # a site names the class's, which a wrapper may call
        self._index(owner, self.copy, (), training)
        self._unfused = {new for new, old in self.originals.items() if old in unfused}
        self._run()

    def _index(self, original: nn.Module, copy: nn.Module, path: Path, training: bool) -> None:
        if copy not in self.paths:
            self.paths[copy], self.originals[copy] = path, original
            vars(copy)["training"] = training
            _compat.intercept_calls(copy, partial(self._call_module, copy))
            for name, child in _compat.children_of(original).items():
                if child is not None:
                    self._index(child, _compat.children_of(copy)[name], (*path, name), training)

    def _run(self) -> None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self.base_state = autograd_state()
                positional, keywords = self._arguments()
                with watch(self._on_call, self._on_branch):
                    result = self.copy(*positional, **keywords)
                self.graph.output(self.create_arg(result))
                del result
            self.still_referenced = set(self._waiting)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            self.refuses_input = _is_deliberate(error)
            # The traceback keeps alive the locals that the rest of the forward could use.
            self.still_referenced = set(self._waiting)
        finally:
            self._shared.restore()

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        positional, keywords = [], {}
        for name, parameter in inspect.signature(self.copy.forward).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                continue
            is_given = parameter.default is parameter.empty or self._choose(name)
            value = self._unknown() if is_given else parameter.default
            if is_given:
                value.node.meta["is_argument"] = True
            if parameter.default is not parameter.empty:
                self._optional[name] = (parameter.default, value)
            if parameter.kind == parameter.KEYWORD_ONLY:
                keywords[name] = value
            else:
                positional.append(value)
        return positional, keywords

    def _unknown(self) -> fx.Proxy:
        return self.create_proxy("get_attr", "unknown", (), {})

    def _choose(self, point: object) -> bool:
        if len(self.branch_points) == _MOST_BRANCHES_ON_A_PATH:
            raise TraceError("too many branches on traced values")
        self.branch_points.append(point)
        if len(self.branch_points) > len(self.choices):
            self.choices.append(False)
        return self.choices[len(self.branch_points) - 1]

    def _on_call(self, frame: FrameType) -> None:
        modules = [value for value in frame.f_locals.values() if isinstance(value, nn.Module)]
        if any(id(module) in self._stand_ins.copies for module in modules):
            raise TraceError("it reaches the model through a global")
        self._shared.note(frame, modules)
        name = frame.f_code.co_name
        is_method = any(hasattr(type(module), name) for module in modules)
        if self._waiting and not is_method and frame.f_back and is_users(frame.f_back):
            self.events.append(f"a call of {name}, which could be replaced,")

    def _on_branch(self, frame: FrameType, branch: Branch) -> None:
        if self._waiting and branch.is_loop and self.has_guessed:
            self.events.append(f"a loop in {frame.f_code.co_name} of unknown length")
        for name, attributes in branch.reads if self._waiting else ():
            value = frame.f_locals.get(name, ...) if name else ...
            if self._takes_both_sides(branch, (name, attributes), value):
                continue
            if isinstance(value, nn.Module) and value in self.paths:
                original = self.originals[value]
                key = branch_key(value if attributes == ("training",) else original, attributes)
                if key is not ... and branch_key(value, attributes) in (key, ...):
                    self.events.append((self.paths[value], attributes, key))
                    continue
            self.events.append(f"a branch in {frame.f_code.co_name} that tracing cannot follow")

    def _takes_both_sides(self, branch: Branch, read: Read, value: object) -> bool:
        name, attributes = read
        default, passed = self._optional.get(str(name), (..., self))
        if passed is not value or len(self._enclosing) > 1:
            return isinstance(value, fx.Proxy) and not branch.by_identity
        self._tested.add(name)  # they are given one at a time
        is_answered = branch.of_none and default is None and not attributes
        return len(self._tested) == 1 and (is_answered or not branch.by_identity)

    def create_proxy(  # type: ignore[override]
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> fx.Proxy:
        arguments: Any = self.create_arg(args), self.create_arg(kwargs)
        node = self.graph.create_node(kind, target, *arguments)
        node.meta.update(time=len(self.events), state=autograd_state())
        proxy = _Value(node, self)
        continues = not self._waiting.keys().isdisjoint(node.all_input_nodes)
        if (kind, target) == ("call_module", "norm") or (
            continues and (step := step_of(node)) and not step.activation
        ):
            self._waiting[node] = weakref.ref(proxy, lambda _: self._let_go(node))
        return proxy

    def _let_go(self, node: fx.Node) -> None:
        node.meta["last_time"] = len(self.events)
        del self._waiting[node]

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, Tensor | nn.Module):
            return self._unknown().node
        return super().create_arg(value)

    def to_bool(self, value: fx.Proxy) -> bool:
        frame = sys._getframe(2)
        place = (self.paths.get(self._enclosing[-1]), frame.f_code, frame.f_lasti)
        return self._choose((*place, *self.choices[: len(self._optional)]))

    def iter(self, value: Any) -> Iterator[fx.Proxy]:
        self.has_guessed = True
        # Two rounds show what one round of a loop hands to the next.
        return (value[index] for index in range(2))

    def _call_module(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.events.append(module)
        self._enclosing.append(module)
        try:
            if can_wait(module) and len(args) + len(kwargs) == 1:
                return module._then(self._record_layer(module, *args, *kwargs.values()))
            if not isinstance(module, NormLayer) and self._looks_inside(module):
                return module.forward(*args, **kwargs)
            proxy = self.create_proxy("call_module", "module", args, kwargs)
            proxy.node.meta["module"] = module
            return proxy
        finally:
            self._enclosing.pop()

    def _record_layer(self, layer: nn.Module, x: Any) -> fx.Proxy:
        proxy = self.create_proxy("call_module", "norm", (x,), {})
        stack = stack_within(self.copy)
        proxy.node.meta.update(module=layer, stack=stack, enclosing=tuple(self._enclosing))
        self.layer_calls.append(proxy.node)
        return proxy

    def _looks_inside(self, module: nn.Module) -> bool:
        if not is_traceable(module):
            # These show up as the functions that they call.
            is_function = isinstance(module, nn.Identity | nn.GELU) or hasattr(module, "inplace")
            is_function |= type(module) is nn.PReLU
            return is_function and _package_of_forward(module).startswith("torch.")
        holds_unfused = not self._unfused.isdisjoint(module.modules())
        return module is self.copy or bool(self._waiting) or holds_unfused


def _is_deliberate(error: Exception) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_users(last.tb_frame):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def trace_paths(owner: nn.Module, unfused: set[nn.Module]) -> Iterator[Trace]:
    """Both modes, with and without each optional argument, and both sides of each traced branch.

    Children are traced through where they hold one of `unfused`, or run while a layer waits.
    """
    for training in (True, False):
        to_do: list[list[bool]] = [[]]
        turned: set[object] = set()
        for choices in to_do:
            try:
                trace = Trace(owner, unfused, training, choices)
            except Exception as error:
                raise TraceError(f"the module cannot be copied: {error}") from error
            for index, point in enumerate(trace.branch_points):
                if point not in turned:
                    turned.add(point)
                    to_do.append([*trace.choices[:index], True])
            if len(to_do) > _MOST_PATHS:
                raise TraceError(f"it has more than {_MOST_PATHS} paths")
            yield trace
