"""The hooks that pickles of format 1 name. At the first call they become open plans."""

from torch import nn
from torch.compiler import is_dynamo_compiling

from ._convert.plan import Plan, drop_format_1_plan
from ._ops.dispatch import is_plain_eager
from .nn._norm import NormLayer


def enter(sites: object, owner: nn.Module, args: object) -> None:
    if not is_dynamo_compiling() and is_plain_eager(()) and drop_format_1_plan(owner):
        for layer in owner.modules():
            if isinstance(layer, NormLayer) and layer._plan is None:
                layer._plan = Plan.of_earlier_format()


def leave(owner: nn.Module, args: object, output: object) -> None:
    """`enter` has removed it by the time that it would run."""
