"""A step's peak memory, and how many elements went through norms, by torch's profiler."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._graph.kinds import KINDS, OVER_CHANNELS
from ..nn._handled import Handled, handled_class
from .internals import allocations
from .steps import FORWARD, Step

_OURS = {f"torch_lrn_bn::{name}" for kind in KINDS for name in kind.ops}
_TORCHS = {f"aten::{kind.function.__name__}" for kind in KINDS if kind.norm_of}
_OVER_CHANNELS = {kind.op.name() for kind in OVER_CHANNELS} | {"aten::layer_norm", "aten::rms_norm"}


class Profile(NamedTuple):
    peak: int  # the most bytes that the step holds at once, beyond what it was given
    on_our_kernels: int  # elements, as are the next two
    on_torchs: int
    over_channels: int  # among those. One that is written by hand shows only once it is fused.


def _peak(changes: Sequence[tuple[int, int]]) -> int:
    alive: dict[int, int] = {}
    now = peak = 0
    for address, size in changes:
        if size > 0:
            alive[address] = size
        now += size if size > 0 else -alive.pop(address, 0)
        peak = max(peak, now)
    return peak


def profile_of(step: Step) -> Profile:
    step.prepare()
    try:
        with torch.autograd.profiler.profile(profile_memory=True, record_shapes=True) as profile:
            step.run()
    finally:
        step.finish()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    forward_ends = next(event.end_ns() for event in events if event.name() == FORWARD)
    ours = torchs = over_channels = busy_until = 0
    for event in events:
        is_norm = any(event.name() in names for names in (_OURS, _TORCHS, _OVER_CHANNELS))
        if is_norm and busy_until <= event.start_ns() < forward_ends:  # and not within another
            busy_until, elements = event.end_ns(), prod(event.shapes()[0])
            torchs += elements * event.name().startswith("aten::")
            ours += elements * event.name().startswith("torch_lrn_bn::")
            over_channels += elements * (event.name() in _OVER_CHANNELS)
    return Profile(_peak(allocations(profile, step.task.device)), ours, torchs, over_channels)


class CountsComposedNorms(TorchFunctionMode):
    """The elements of torch's LRN and of frozen batch norms, which have no op in a profile."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.elements = 0
        self._frozen = [layer for layer in model.modules() if _is_frozen_elsewhere(layer)]

    def _count(self, layer: nn.Module, args: object, output: Tensor) -> None:
        self.elements += output.numel()

    def __enter__(self) -> "CountsComposedNorms":
        self._hooks = [layer.register_forward_hook(self._count) for layer in self._frozen]
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is F.local_response_norm:
            self.elements += result.numel()
        return result


def _is_frozen_elsewhere(layer: nn.Module) -> bool:
    cls = None if isinstance(layer, Handled) else handled_class(layer)
    return cls is not None and cls._handler.frozen
