"""Makes inputs, times work on the device, and prints rows."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LAYOUTS = {"channels_last": torch.channels_last, "NCHW": torch.contiguous_format}

Work = Callable[..., object]
Inputs = list[list[Tensor]]
Row = dict[str, float]


class Setting(NamedTuple):
    dtype: torch.dtype
    layout: str
    batch: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.layout}, batch {self.batch}"


class Bench:
    """On the CPU it only rehearses, with tiny tensors."""

    def __init__(self, device: str, compiles: bool) -> None:
        self.device = device
        self.on_gpu = device == "cuda"
        self.compiles = compiles
        self.samples, self.calls = (5, 8) if self.on_gpu else (1, 1)
        self.cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size if self.on_gpu else 1
        self.ballast = torch.randn(2, 2**27 if self.on_gpu else 2**10, device=device)
        seconds = self.seconds(torch.Tensor.copy_, [list(self.ballast)])
        self.copy_bandwidth = self.ballast.nbytes / seconds

    def inputs(self, count: int, sample: Sequence[int], setting: Setting) -> Inputs:
        """Sets of tensors to use in turn, so many that none is still in L2 at its next turn."""
        dtype, layout, batch = setting
        shape = (batch, *sample) if self.on_gpu else (2, 8, 5, 5)
        sets = math.ceil(4 * self.cache_bytes / (math.prod(shape) * dtype.itemsize))

        def tensor() -> Tensor:
            values = torch.randn(shape, device=self.device, dtype=dtype)
            return values.contiguous(memory_format=LAYOUTS[layout])

        return [[tensor() for _ in range(count)] for _ in range(sets)]

    def seconds(self, work: Work, inputs: Inputs, head_start: bool = True) -> float:
        """The median time of a call. A head start lets the host get ahead of the device."""
        turns = itertools.cycle(inputs)

        def calls() -> None:
            for arguments in itertools.islice(turns, self.calls):
                work(*arguments)

        calls()
        samples = (self._time(calls, head_start) for _ in range(self.samples))
        return statistics.median(samples) / self.calls

    def _time(self, calls: Callable[[], None], head_start: bool) -> float:
        for _ in range(48 if head_start else 0):
            self.ballast[0].copy_(self.ballast[1])
        if not self.on_gpu:
            started = time.perf_counter()
            calls()
            return time.perf_counter() - started
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        calls()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def share_of_copy(self, passes: int, inputs: Inputs, seconds: float) -> float:
        return passes * inputs[0][0].nbytes / seconds / self.copy_bandwidth

    def kernel_seconds(self, work: Work, inputs: Inputs) -> dict[str, float]:
        """What each kernel takes of a call, by the profiler."""
        work(*inputs[0])
        with torch.profiler.profile() as profile:
            for arguments in itertools.islice(itertools.cycle(inputs), self.calls):
                work(*arguments)
            if self.on_gpu:
                torch.cuda.synchronize()
        kind = torch.autograd.DeviceType.CUDA if self.on_gpu else torch.autograd.DeviceType.CPU
        return {
            event.key: (event.device_time_total or event.cpu_time_total) / 1e6 / self.calls
            for event in profile.key_averages()
            if event.device_type == kind and "lrn_bn" in event.key
        }


def print_table(title: str, rows: Iterable[tuple[str, Row]], means: bool = True) -> None:
    """Prints rows as they come, so that a run that is cut short still tells something."""
    seen: list[Row] = []
    for label, row in rows:
        if not seen:
            print(f"{title:44}", *(f"{name:>12}" for name in row))
        seen.append(row)
        _print_row(label, row.values())
    if means and seen:
        columns = zip(*(row.values() for row in seen), strict=True)
        _print_row("geometric mean", (math.prod(column) ** (1 / len(seen)) for column in columns))


def _print_row(label: str, values: Iterable[float]) -> None:
    cells = ("-" if math.isnan(value) else f"{value:.3f}" for value in values)
    print(f"  {label:42}", *(f"{cell:>12}" for cell in cells), flush=True)
