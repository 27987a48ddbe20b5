"""How far a route's outputs and gradients lie from those of the model in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .steps import Results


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
