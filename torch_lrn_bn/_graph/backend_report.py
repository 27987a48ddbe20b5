"""What the backends have made of the graphs that they were given, and which layers were in none."""

import contextlib
import itertools
import re
import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import NamedTuple

from torch import Tensor, fx, nn

from .. import _compat
from .kinds import has_kernel, is_normalization, no_kernel_for
from .report import ConversionReport, LayerReport, PlanReport, RegionReport

LEFT_TO_INDUCTOR = "Inductor can fold it into its neighbours"
NO_KERNEL_FOR_KIND = "there is no kernel for its kind"
NO_CUDA_KERNELS = "the CUDA kernels do not run here; `python -m torch_lrn_bn` says why"
_UNSEEN = "it is in no graph that the backend was given: it has not run, or Dynamo gave up on it"
_AT_THE_LIMIT = "Dynamo has reached its limit on recompiling, and runs new cases uncompiled"
_NOTHING_SEEN = (
    "The backends have been given no graph with a norm. Dynamo passes over what it cannot trace, "
    "and over a bare Sequential inside DistributedDataParallel; convert(model) needs no graph."
)


class Finding(NamedTuple):
    """A graph's row for one call, named from the frame that Dynamo compiled."""

    row: LayerReport
    layer_class: type | None  # of the module that made the call
    layer_id: str


@dataclass
class _Model:
    """What is known of a compiled model, or of a function."""

    unseen: dict[str, str] = field(default_factory=dict)  # each layer's name, and the reason
    seen: set[str] = field(default_factory=set)
    has_converted: bool = False
    has_warned: bool = False
    number: int = field(default_factory=itertools.count().__next__)


@dataclass
class _Records:
    # Each row with what tells its layer from others of that name.
    rows: list[tuple[object, LayerReport]] = field(default_factory=list)
    regions: list[RegionReport] = field(default_factory=list)
    plans: dict[object, PlanReport] = field(default_factory=dict)
    models: dict[int, _Model] = field(default_factory=dict)
    frames: dict[tuple[object, str], _compat.CompiledFrame] = field(default_factory=dict)


_records = _Records()
_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
_functions: dict[tuple[str, int], _Model] = defaultdict(_Model)  # by where they are defined


def origin_of(node: fx.Node) -> tuple[str, type | None, str]:
    """The module that the node was traced in, as Dynamo reached it, its class and its id."""
    modules = node.meta.get("nn_module_stack") or {"": (node.name, None)}
    key, (path, cls) = list(modules.items())[-1]
    path = re.sub(r"^L\['(self|fn)'\]|\._modules|\.__dict__\['_modules'\]|getattr\(", "", path)
    path = re.sub(r"___stack\d+", getattr(cls, "__name__", ""), re.sub(r"^[LG]\[", "", path))
    return ".".join(re.findall(r"\w+", path)), cls, key.partition("@")[0]


def running_modules() -> Iterator[nn.Module]:
    """In this thread, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is nn.Module.__call__.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _compiled_modules() -> list[nn.Module]:
    """Those that are running, from the compiled model inwards."""
    running = list(running_modules())[::-1]
    first = next((index for index, m in enumerate(running) if _compat.is_compiled(m)), 0)
    return list(dict.fromkeys(map(_compat.uncompiled, running[first:])))


def _layer_of(finding: Finding, running: Sequence[nn.Module]) -> nn.Module | None:
    name = finding.row.name
    for module, path in itertools.product(running[::-1], (name, name.partition(".")[2])):
        with contextlib.suppress(AttributeError):
            if type(layer := module.get_submodule(path)) is finding.layer_class:
                return layer
    is_own_call = running and finding.layer_class is None and is_normalization(running[-1])
    return running[-1] if is_own_call else None


def _named_from(finding: Finding, running: Sequence[nn.Module]) -> Finding:
    """Dynamo names a module by the way that it came to it, such as a place on Python's stack."""
    for module in reversed(running):
        for name, layer in module.named_modules():
            if name and str(id(layer)) == finding.layer_id:
                return finding._replace(row=replace(finding.row, name=name))
    return finding


def is_whole_model(module: fx.GraphModule) -> bool:
    """In a backend: whether the graph runs from the start of the compiled call to its end."""
    is_resumed = _compat.compiled_frame().is_resumed
    return _compat.ends_its_frame(module) and not is_resumed and len(_compiled_modules()) <= 1


def _record(
    findings: Sequence[Finding], frame: _compat.CompiledFrame, ends_its_frame: bool
) -> _Model:
    running, place = _compiled_modules(), (frame.code.co_filename, frame.code.co_firstlineno)
    model = _models.setdefault(running[0], _Model()) if running else _functions[place]
    names = {layer: name for name, layer in running[0].named_modules()} if running else {}
    _records.models[model.number] = model
    calls: Counter[str] = Counter()
    for finding in findings:
        layer, row = _layer_of(finding, running), finding.row
        row = replace(row, name=names.get(layer, row.name)) if layer is not None else row
        calls[row.name] += layer is None or not is_normalization(layer)  # a functional call
        _records.rows.append((key := (model.number, row.name, calls[row.name]), row))
        _records.frames[key, row.name] = frame
        model.seen.add(row.name)
    model.unseen = {
        name: _UNSEEN if has_kernel(layer) else f"{no_kernel_for(layer)} that it has met"
        for layer, name in names.items()
        if name not in model.seen and is_normalization(layer)
    }
    rows = [finding.row for finding in findings]
    model.has_converted |= any(row.converted or row.reason == LEFT_TO_INDUCTOR for row in rows)
    model.has_warned |= any(row.reason == NO_CUDA_KERNELS for row in rows)
    is_whole = ends_its_frame and len(running) <= 1
    reasons = [row.reason for row in rows] + list(model.unseen.values()) * is_whole
    may_yet_convert = _UNSEEN in model.unseen.values() and not _has_kernels(findings)
    if reasons and not (model.has_converted or model.has_warned or may_yet_convert):
        model.has_warned = True
        message = f"the torch_lrn_bn backend has left every norm that it met: {reasons[0]}"
        warnings.warn(f"{message}. Print backend_report() for all of them", stacklevel=1)
    return model


def _warn_of_subclasses(model: _Model, inputs: Sequence[object]) -> None:
    """Dynamo may never get as far as a norm of a model whose layers are given one."""
    classes = [type(x) for x in inputs if isinstance(x, Tensor)]
    subclass = next((cls for cls in classes if cls not in (Tensor, nn.Parameter)), None)
    has_no_news = model.has_converted or model.has_warned or _UNSEEN not in model.unseen.values()
    if subclass and not has_no_news:
        model.has_warned = True
        message = f"the torch_lrn_bn backend leaves every norm that is given a {subclass.__name__}"
        warnings.warn(f"{message}. Pass plain tensors, or use convert(model)", stacklevel=1)


def _has_kernels(findings: Sequence[Finding]) -> bool:
    return any(not str(finding.row.reason).startswith(NO_KERNEL_FOR_KIND) for finding in findings)


def record(
    findings: Sequence[Finding],
    regions: Sequence[RegionReport],
    module: fx.GraphModule,
    inputs: Sequence[object],
    graph: Callable[..., object],
) -> Callable[..., object]:
    """Returns what to run. A graph of a part of a model may go on to serve other parts like it."""
    frame, running = _compat.compiled_frame(), _compiled_modules()
    _records.regions += regions
    findings = [_named_from(finding, running) for finding in findings]
    model = _record(findings, frame, _compat.ends_its_frame(module))
    if len(running) > 1:
        _warn_of_subclasses(model, inputs)
    if not findings or len(running) < 2:
        return graph
    served = weakref.WeakSet(running[-1:])

    def run(*inputs: object) -> object:
        if (innermost := next(running_modules(), None)) is not None and innermost not in served:
            served.add(innermost)
            _record(findings, frame, ends_its_frame=False)
        return graph(*inputs)

    return run


def record_plan(key: object, plan: PlanReport) -> None:
    """It takes the place of the last one with that key."""
    _records.plans[key] = plan


def _merged(rows: Sequence[LayerReport]) -> LayerReport:
    """One layer's rows from several graphs or calls."""
    patterns = " or ".join(dict.fromkeys(row.fused for row in rows if row.fused))
    converted = any(row.converted for row in rows)
    worse = [row for row in rows if (not row.fused if patterns else row.converted != converted)]
    reason = f"elsewhere {worse[0]}" if worse else None if patterns else rows[0].reason
    return LayerReport(rows[0].name, converted, patterns or None, reason)


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """What is compiled inside it stays out of the report."""
    global _records
    kept, _records = _records, _Records()
    try:
        yield
    finally:
        _records = kept


def backend_report(*, clear: bool = False) -> ConversionReport:
    """What the compile backends have rewritten in this process, what they have left, and why.

    It prints each layer once. Its `layers` has a row for each graph that a layer is in, in the
    order of compilation, and then one for each norm of a compiled model that is in none.

    Args:
        clear: Whether to start the next report afresh.
    """
    global _records
    keyed, regions = list(_records.rows), tuple(_records.regions)
    plans = tuple(_records.plans.values())
    for (key, name), frame in _records.frames.items():
        if frame.is_past_the_limit():
            keyed.append((key, LayerReport(name, False, None, _AT_THE_LIMIT)))
    for number, model in _records.models.items():
        unseen = (LayerReport(name, False, None, reason) for name, reason in model.unseen.items())
        keyed += [((number, row.name, 0), row) for row in unseen]
    by_layer: dict[object, list[LayerReport]] = {}
    for key, row in keyed:
        by_layer.setdefault(key, []).append(row)
    if clear:
        _records = _Records()
    distinct = tuple(map(_merged, by_layer.values()))
    return ConversionReport(
        tuple(row for _, row in keyed), distinct, "" if keyed else _NOTHING_SEEN, regions, plans
    )
