"""The private names of torch that the package uses, but for those of `compare`.

Subclasses of torch's layers also override documented private methods.
"""

import contextlib
import functools
import gc
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import Node
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., object])

# Ops.

OpOverload: TypeAlias = torch._ops.OpOverload
check = torch._check
below_autograd = torch._C._AutoDispatchBelowAutograd
# What an op's `__call__` goes on to. Dynamo cannot trace it.
without_frame = attrgetter("_op")


def schema_defaults(op: OpOverload) -> dict[str, object]:
    """The op's argument names, in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def native_op_names() -> list[str]:
    prefix = "torch_lrn_bn::"
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


# The public attributes take several times as long, for each tensor that is computed again.
fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter


def backend_flag(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    """Its getter and setter. After `disable_global_flags` the public attributes refuse a value."""
    return getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")


# Autograd.

allow_single_level = enable_single_level_autograd_function
forward_grad_is_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
hooks_are_enabled = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
backward_pass_id = torch._C._current_graph_task_id
_transforms_are_active = torch._C._are_functorch_transforms_active
# The innermost pack and unpack hook, or None.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def single_level_apply(name: str, **steps: Callable[..., object]) -> Callable[..., object]:
    """The `apply` of a Function of `steps` that binds no signature and ignores `torch.func`."""
    steps["_compiled_autograd_key"] = torch.autograd.Function._compiled_autograd_key
    methods = {key: staticmethod(step) for key, step in steps.items()}
    return type(name, (_SingleLevelFunction,), methods).apply  # type: ignore[attr-defined]


def lean_apply(function: Any) -> Callable[..., Tensor]:
    """A Function's `apply`, without the Python that torch runs before its forward and backward."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode may want a derivative that grad mode does not show."""
    return _transforms_are_active() or forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """What it raises, the running backward pass raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def frees_the_graph() -> bool:
    """Whether a backward pass is running, and without retain_graph."""
    return is_in_backward() and not torch._C._autograd._get_current_graph_task_keep_graph()


next_sequence_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def saved_by(node: Node) -> list[Tensor]:
    """Without running any hook. What a hook has made into something else is left out."""
    fields = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    saved = (each for f in fields for each in (f if isinstance(f, list | tuple) else [f]))
    return [each.data for each in saved if isinstance(getattr(each, "data", None), Tensor)]


@contextlib.contextmanager
def allocations_by_range(names: Sequence[str]) -> Iterator[list[list[int]]]:
    """Afterwards, for each `record_function`: its allocations in bytes, with frees negative.

    Only the legacy profiler is a thread's own, and so can run beside the user's.
    """
    autograd: Any = torch.autograd
    options = (False, True, False, False, False, torch._C._profiler._ExperimentalConfig())
    collects = gc.isenabled()
    gc.disable()  # or others' tensors would be freed in here
    autograd._enable_profiler_legacy(autograd.ProfilerConfig(autograd.ProfilerState.CPU, *options))
    found: list[list[int]] = [[] for _ in names]
    try:
        yield found
    finally:
        threads = autograd._disable_profiler_legacy()
        if collects:
            gc.enable()
    changes, handle = list[int](), None
    for event in sorted(itertools.chain(*threads), key=lambda event: event.start_us()):
        if (kind := event.kind()) == "memory_alloc":
            changes.append(event.cpu_memory_usage() + event.cuda_memory_usage())
        elif kind == "push" and event.name() in names:
            changes, handle = found[names.index(event.name())], event.handle()
        elif kind == "pop" and event.handle() == handle:
            changes = []


# Tracers and compilers.

is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # gone in torch 2.16
_DYNAMO_MISREADS_EXPORT = torch.__version__ < "2.13"  # as true under torch.compile too


def is_exporting() -> bool:
    if _DYNAMO_MISREADS_EXPORT:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def is_exporting_to_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    onnx = sys.modules.get("torch.onnx")  # importing it is slow
    return onnx is not None and hasattr(onnx, "is_in_onnx_export") and onnx.is_in_onnx_export()


def is_watched(tensors: tuple[object, ...]) -> bool:
    """Outside Dynamo: whether more than reverse-mode autograd has to see a call on these."""
    return (
        has_torch_function(tensors)  # also true under make_fx and export, which are such modes
        or is_jit_tracing()
        or _transforms_are_active()
        or forward_ad._current_level >= 0
    )


def is_between_compiled_graphs() -> bool:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def never_a_compiled_frame(function: _Function) -> _Function:
    """Called from eager code, it and its callees run as they are. Dynamo may still inline it.

    Unlike `torch.compiler.disable`, this breaks no graph and does not load Dynamo.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_under_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, but it does not load Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For a real call on real tensors, whatever is tracing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_dry_run() -> bool:
    """On fake tensors, with nothing recording. Unlike `is_compiling`, this holds in torch 2.10."""
    return torch._guards.detect_fake_mode() is not None and _make_fx()[1] is None


def ends_its_frame(module: fx.GraphModule) -> bool:
    """Of Dynamo's graph: whether it ends at a return, rather than at a graph break."""
    return not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def disables_hooks(node: fx.Node) -> bool:
    """As `torch.func.grad` does."""
    return getattr(node.target, "__name__", None) == "_saved_tensors_hooks_disable"


def switches_a_mode(node: fx.Node) -> bool:
    """One that `Modes` holds."""
    name, module = (getattr(node.target, key, None) for key in ("__name__", "__module__"))
    is_of_attention = module == "torch.nn.attention"
    return is_of_attention or name in ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")


def frames_of_compiled_call() -> list[FrameType]:
    """Up to that of the outermost function that `torch.compile` has returned.

    The caller's own is left out, as that would make a cycle which holds all their tensors.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    while frames and frames[-1].f_code.co_name != "compile_wrapper":
        frames.pop()
    return frames


class CompiledFrame(NamedTuple):
    """A function that Dynamo has traced."""

    code: CodeType
    number: int

    @property
    def is_resumed(self) -> bool:
        """After a graph break."""
        return self.code.co_name.startswith("torch_dynamo_resume_in")

    def is_past_the_limit(self) -> bool:
        """Whether Dynamo has refused to compile it once more."""
        dynamo = torch._dynamo
        versions = len(dynamo.eval_frame._debug_get_cache_entry_list(self.code))
        limit = min(dynamo.config.recompile_limit, dynamo.config.accumulated_recompile_limit)
        return limit <= versions < dynamo.convert_frame.FRAME_COMPILE_COUNTER.get(self.number, 0)


def compiled_frame() -> CompiledFrame:
    """In a backend. One that is called by hand has only its own."""
    codes = getattr(torch._guards.TracingContext.try_get(), "traced_code", None)
    compilation = torch._guards.CompileContext.current_compile_id()
    code = codes[0] if codes else compiled_frame.__code__
    return CompiledFrame(code, -1 if compilation is None else compilation.frame_id or 0)


def _make_fx() -> tuple[Any, Any]:
    """Its module, and its mode if it is running."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracing, tracing and tracing.get_proxy_mode()


def current_decompositions() -> Mapping[OpOverload, Callable[..., object]]:
    """The table that the running `make_fx` was given."""
    tracing, mode = _make_fx()
    table = getattr(mode, "decomposition_table", None)
    table = table or getattr(tracing, "CURRENT_DECOMPOSITION_TABLE", {})
    return table.get({}) if isinstance(table, ContextVar) else table  # as in torch 2.12


def record_running_module_as(cls: type) -> None:
    """In the metadata of the nodes that non-strict export makes until that module returns."""
    _, mode = _make_fx()
    if stack := getattr(mode and mode.tracer, "module_stack", None):
        key = next(reversed(stack))
        stack[key] = (stack[key][0], cls)


def size_hint(size: int | torch.SymInt) -> int:
    """A symbolic size as it is in the example, which makes no guard. An unknown one is 1."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def with_sizes(value: Any, sizes: Sequence[tuple[object, int]]) -> Any:
    """A symbolic number, given what some symbols are. The others are as in the example."""
    if not isinstance(value, torch.SymInt):
        return value.node.hint if isinstance(value, torch.SymFloat | torch.SymBool) else value
    known = {each.node.expr: size for each, size in sizes if isinstance(each, torch.SymInt)}
    number = value.node.expr.subs(known)
    return int(number) if number.is_number else size_hint(value)


def is_functionalized(tensor: Tensor) -> bool:
    """By AOTAutograd, which torch 2.10 does not count as compiling."""
    return isinstance(tensor, FunctionalTensor)


def is_plain_fake(value: object) -> bool:
    return type(value) is FakeTensor


def is_checkpoint(node: fx.Node) -> bool:
    return node.op == "call_function" and str(node.target) == "tag_activation_checkpoint"


def checkpoint_context(body: fx.GraphModule) -> object:
    return body.meta.get("_checkpoint_context_fn")


def is_held_outside(node: fx.Node) -> bool:
    """Whether an input of Dynamo's graph comes from a module, a global or a closure."""
    source = repr(getattr(node.meta.get("grapharg"), "source", None))
    return any(mark in source for mark in ("NNModule", "Global", "is_derefed_cell_contents=True"))


def forward_of(module: fx.GraphModule) -> Callable[..., object]:
    """Dynamo's modules generate their code lazily, and would then run it as a module's call."""
    _ = module.code  # generates it
    return module.forward


def let_inductor_choose_layouts(ops: list[OpOverload]) -> None:
    """Inductor holds an op to the traced layout only when it makes that op's fallback itself."""
    from torch._inductor.lowering import make_fallback

    for op in ops:
        make_fallback(op, warn=False)


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[object], mode: str | None, options: object
) -> Callable[..., object]:
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)


def all_gather_by_group_name(row: Tensor, ranks: int, group_name: str) -> Tensor:
    """The collective as a graph can hold it."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(row, ranks, group_name))


# Tensors.

make_wrapper_tensor = Tensor._make_wrapper_subclass


@functools.cache
def _plain_keys(device: torch.device) -> object:
    with torch.inference_mode(False):
        return torch._C._dispatch_keys(torch.empty(0, device=device))


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, views included, hold it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the Python object holds it too


def is_only_its_memory(tensor: Tensor) -> bool:
    """Whether it is a strided view and no more: not sparse, nested, wrapped or negated."""
    if not (tensor.is_cpu or tensor.is_cuda):
        return False
    return torch._C._dispatch_keys(tensor) == _plain_keys(tensor.device)


def has_no_ops_of_its_own(tensor: Tensor) -> bool:
    """True of plain tensors, and of subclasses that only ride along, such as MONAI's."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_nested


def become(tensor: Tensor, other: Tensor) -> None:
    """Makes the object `tensor` into what `other` was. `other` must not be used again."""
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:  # a profiler refers weakly to whatever an op has been given
        torch._C._swap_tensor_impl(tensor, other := other.view_as(other))
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, {}


# Modules.

BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
NormBase = _NormBase
DDP_REFUSAL_OF_CPU = "_passing_sync_batchnorm_handle"


def children_of(module: nn.Module) -> dict[str, Any]:
    """Its own dictionary, with repeats and Nones. Dynamo can trace this, but no `attrgetter`."""
    return module._modules


# Likewise, for eager calls alone.
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")


_OWN_HOOK = -0x4C524F  # fixed, as a counted id could meet another once it has been pickled


def set_own_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """It runs before and after the forward, even if that raises, and must change no value."""
    module._forward_pre_hooks[_OWN_HOOK] = module._forward_hooks[_OWN_HOOK] = hook
    module._forward_hooks_always_called[_OWN_HOOK] = True


def has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_pre_hooks or module._backward_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    """Other than this package's own."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    return len(before) > (_OWN_HOOK in before) or len(after) > (_OWN_HOOK in after)


def holds_tensors(module: nn.Module) -> bool:
    """Unlike `state_dict`, this runs none of the user's code."""
    held = (value for m in module.modules() for value in (m._parameters | m._buffers).values())
    return any(value is not None for value in held)


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_backward_pre_hooks
        or _module._global_backward_hooks
    )


def quantization_fusers() -> dict[tuple[type, ...], Callable[..., object]]:
    """By the classes that `fuse_modules` folds together."""
    return torch.ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD


def is_overridden(module: nn.Module) -> bool:
    """Whether a call runs something else than the forward of the module's class."""
    return "forward" in vars(module) or vars(module).get("_compiled_call_impl") is not None


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or vars(module).get("_compiled_call_impl") is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """The model that `torch.compile` has wrapped, or else the module itself."""
    return children_of(module).get("_orig_mod", module)


def intercept_calls(module: nn.Module, call: Callable[..., object]) -> None:
    """Makes this one module's `__call__` run `call`, and no hook."""
    vars(module)["_compiled_call_impl"] = call


def remove_forward_hooks(module: nn.Module, is_meant: Callable[[int, object], bool]) -> bool:
    """Those before and after the forward, by id and hook. Returns whether there were any."""
    tables = (module._forward_pre_hooks, module._forward_hooks)
    found = [(hooks, key) for hooks in tables for key in hooks if is_meant(key, hooks[key])]
    for hooks, key in found:
        del hooks[key]
        module._forward_hooks_always_called.pop(key, None)
    return bool(found)
