"""How far a route's outputs and gradients lie from those of the model in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .steps import Results

MOST_ERROR = 10  # times stock's, in a row that is advised


def most_error(stocks: float) -> float:
    return max(MOST_ERROR * stocks, 1e-5)


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return math.inf
    difference = size = 0.0
    for a, e in zip(actual, expected, strict=True):
        if e.is_floating_point():  # a mask of -inf is no error where both have it
            a, e = a.double(), e.double()
            difference += (
                torch.where((a == e) | (a.isnan() & e.isnan()), 0, a - e).square().sum().item()
            )
            size += e.nan_to_num(0, 0, 0).square().sum().item()
    return math.inf if math.isnan(difference) else math.sqrt(difference / (size or 1))


def error_of(actual: Results, expected: Results) -> float:
    """The larger of the outputs' and the gradients' relative distance."""
    return max(map(_distance, actual, expected))


def nudged(model: nn.Module) -> nn.Module:
    """Moves its float32 weights by a few roundings, in place."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dtype == torch.float32:
                weight.mul_(1 + 1e-6 * torch.randn_like(weight))
    return model
