"""The ways to train in less memory: save_memory, a budget, checkpoints, and Inductor's budget."""

import statistics
import time
from collections.abc import Sequence

import torch

from torch_lrn_bn import backend_report
from torch_lrn_bn._backend.memory.probes import probe
from torch_lrn_bn._compare.accuracy import error_of
from torch_lrn_bn._compare.profiling import profile_of
from torch_lrn_bn._compare.routes import Route, checkpointed, compiled
from torch_lrn_bn._compare.steps import Step, Task
from torch_lrn_bn._compare.values import copied_model

from ..architectures import HUNGRY, loss_of
from ..whole_models import BACKEND, SAVING, STOCK, Rows, inductor_within, measure
from .models import model_and_input
from .report import print_row

TITLE = "A training step in less memory"
MODELS = [
    "torchvision mobilenet_v2",
    "torchvision efficientnet_b0",
    "torchvision densenet121",
    "torchvision mobilenet_v3_large",
    "torchvision resnet50",
    "ultralytics yolo11n",
    "monai BasicUNet",
    "smp Unet",
    "monai UNet",
    "monai DynUNet",
    "monai SegResNet",
    "diffusers AutoencoderKL",
    *HUNGRY,
]
CURVES = "Peak memory against time"
DRAWN = ["torchvision resnet50", "torchvision mobilenet_v2", "monai SegResNet"]
CHECKPOINTED = checkpointed()
_NOT_CHECKPOINTED = ["diffusers AutoencoderKLWan"]  # its blocks fill a cache, and cannot run twice


class _Subject:
    def __init__(self, name: str) -> None:
        self.model, self.x = model_and_input(name)
        self._task = Task.of(self.model, (self.x,), {}, loss_of)

    def step(self, route: Route) -> Step:
        """After its first run."""
        torch.compiler.reset()
        torch.manual_seed(0)  # a detector's sizes depend on its draws
        model = copied_model(self.model)
        step = Step(self._task, model, route.prepare(model, lambda: False))
        step.once()
        return step

    def first_call(self, route: Route) -> float:
        probe.cache_clear()
        started = time.perf_counter()
        self.step(route)
        return time.perf_counter() - started

    def peak(self, route: Route) -> int:
        return profile_of(self.step(route)).peak

    def least(self) -> int:
        """The smallest budget that is accepted."""
        self.step(_within("least"))
        return backend_report(clear=True).plans[-1].peak


def _within(budget: object, name: str = "") -> Route:
    return compiled(name or f"budget {budget}", memory_budget=budget)


def rows_of(name: str, rounds: int) -> Rows:
    subject = _Subject(name)
    # A budget of 0 is refused, so both cells then show a failure.
    peak = 0 if name in _NOT_CHECKPOINTED else subject.peak(CHECKPOINTED)
    matched = _within(peak, "a budget of checkpointing's peak")
    routes = [SAVING, CHECKPOINTED, matched, _within("least")]
    return measure(subject.model, subject.x, routes, rounds)


def curves_of(name: str, rounds: int, with_inductor: bool) -> Rows:
    subject = _Subject(name)
    least = subject.least() / subject.peak(STOCK)
    shares = [share for share in (1.0, 0.6, 0.4, 0.27) if share > least + 0.02]
    routes = [*map(_within, [*shares, "least"]), CHECKPOINTED]
    routes += map(inductor_within, (1.0, 0.5, 0.1) if with_inductor else ())
    return measure(subject.model, subject.x, routes, rounds)


def print_budgets(names: Sequence[str]) -> None:
    """Five budgets, from the least to stock's peak. No figure here is a time."""
    print("\n### The measured peak as a share of the budget; * is below save_memory's peak\n")
    print_row("", "least, as a share of stock's peak", *"12345", "same bits")
    print_row("---", *["---:"] * 7)
    for name in names:
        subject = _Subject(name)
        least, stock, saving = subject.least(), subject.peak(STOCK), subject.peak(SAVING)
        expected, cells, is_same = subject.step(BACKEND).results(), [], True
        for budget in (round(least * (stock / least) ** (n / 4)) for n in range(5)):
            try:
                step = subject.step(_within(budget))
            except RuntimeError as error:
                if "out of reach" not in str(error):
                    raise
                cells.append("refused")
                continue
            is_same &= error_of(step.results(), expected) == 0
            cells.append(f"{profile_of(step).peak / budget:.3f}" + "*" * (budget < saving))
        print_row(name, f"{least / stock:.3f}", *cells, "yes" if is_same else "no")


def print_planning(names: Sequence[str], rounds: int) -> None:
    print("\n### Seconds that planning adds to the backend's first call (their range)\n")
    planned = [SAVING, _within("least"), _within(0.5)]
    print_row("", *(route.name for route in planned))
    print_row("---", *["---:"] * len(planned))
    for name in names:
        subject = _Subject(name)
        subject.step(SAVING)  # the first compilation of a process also imports
        added: list[list[float]] = [[] for _ in planned]
        for _ in range(rounds):
            plain = subject.first_call(BACKEND)
            for seconds, route in zip(added, planned, strict=True):
                seconds.append(subject.first_call(route) - plain)
        print_row(name, *(f"{statistics.median(a):.1f} ({min(a):.1f}-{max(a):.1f})" for a in added))
