"""The ReLU layer."""

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops.relu import call_relu
from ._fx import record_as_leaf, refuse_scripting
from ._namesake import Namesake

_TORCHS = Namesake(torch.nn.ReLU, "relu")


class ReLU(torch.nn.ReLU):
    """A drop-in for `torch.nn.ReLU`, of any shape, with `relu_grad` as its gradient.

    Args:
        inplace: Whether to overwrite the input. That is left to torch's own op.
    """

    inplace = False

    __prepare_scriptable__ = refuse_scripting

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy) and (node := record_as_leaf(self, input)) is not None:
            return node
        return super().forward(input) if self.inplace or _TORCHS.is_patched() else call_relu(input)
