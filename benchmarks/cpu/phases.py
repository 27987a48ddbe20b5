"""Each pass over memory against the torch op that moves the same bytes, to show which is slow."""

from collections.abc import Iterator

import torch

from .report import OURS, Times
from .timing import Step, interleave, timer
from .workloads import EPSILON, LRN_ALPHA, LRN_BETA, LRN_SIZE, Case, Operands, cases

TITLE = "Each phase against the torch op that moves the same bytes"
_SHAPES = [(32, 64, 112, 112), (32, 144, 28, 28), (32, 512, 7, 7)]
# `x * g` writes a tensor as well, which the gradient sums do not.
_YARDSTICKS = {
    "statistics": "x.sum()",
    "apply": "x * 2",
    "gradient sums": "x * g",
    "gradient apply": "x * g",
    "LRN": "x * 2",
    "LRN gradient": "x * g",
}


def _steps(case: Case) -> dict[str, Step]:
    ops, operands = torch.ops.torch_lrn_bn, Operands(case)
    x, g, scale, offset = operands.x, operands.gradient, operands.scale, operands.offset
    moments = ops._batch_norm_moments(x, 1)[None]
    *_, mean, variance, count = ops._batch_norm_merge(x, 1, moments)
    forward = (x, scale, offset, None, EPSILON, 1, 1, 0.0, mean, variance)
    call, relu = (g, x, scale, mean, variance, EPSILON, 1), (offset, 1, 0.0)
    sums = ops._fused_batch_norm_grad(*call, True, *relu, sums_only=True)[0][None]
    lrn = (LRN_SIZE // 2, 1.0, LRN_ALPHA / LRN_SIZE, LRN_BETA, 1)
    return {
        "x.sum()": x.sum,
        "x * 2": lambda: x * 2,
        "x * g": lambda: x * g,
        "statistics": lambda: ops._batch_norm_moments(x, 1),
        "apply": lambda: ops._fused_batch_norm_output(*forward),
        "gradient sums": lambda: ops._fused_batch_norm_grad(*call, True, *relu, sums_only=True),
        "gradient apply": lambda: ops._batch_norm_grad_apply(sums, count, *call, *relu),
        "LRN": lambda: ops.lrn(x, *lrn),
        "LRN gradient": lambda: ops.lrn_grad(g, x, None, *lrn),
    }


def rows(rounds: int) -> Iterator[tuple[str, Times]]:
    for case in cases(_SHAPES, torch.float32, torch.bfloat16):
        with torch.inference_mode():
            times = interleave({name: timer(step) for name, step in _steps(case).items()}, rounds)
        yield str(case), times | {OURS: sum(times[phase] for phase in _YARDSTICKS)}


def ratios(times: Times) -> Times:
    return {f"{a} / {b}": times[a] / times[b] for a, b in _YARDSTICKS.items()}
