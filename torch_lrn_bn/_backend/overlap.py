"""The check at run time that a graph's inputs share no memory where its rewrite counts on that."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

Graph = Callable[..., object]


class Apart(NamedTuple):
    """Inputs, by position. None that is written may overlap any other."""

    written: list[int]
    read: list[int]

    def holds_for(self, inputs: Sequence[Tensor]) -> bool:
        spans = [(*_span(inputs[index]), True) for index in self.written]
        spans += [(*_span(inputs[index]), False) for index in self.read]
        end_of_any = end_of_written = 0
        for begin, end, is_written in sorted(spans):
            if begin < (end_of_any if is_written else end_of_written):
                return False
            end_of_any = max(end_of_any, end)
            end_of_written = end if is_written else end_of_written
        return True

    def checked(self, rewritten: Graph, stock: Graph) -> Graph:
        def run(*inputs: Tensor) -> object:
            if self.holds_for(inputs):
                return rewritten(*inputs)
            warnings.warn(
                "torch_lrn_bn runs a graph unfused, because norms in it share layers or buffers "
                "that they did not share when it was compiled",
                stacklevel=1,
            )
            return stock(*inputs)

        return run


def _span(tensor: Tensor) -> tuple[int, int]:
    if type(tensor) not in (Tensor, nn.Parameter):  # DDP tries a compiled graph on fakes
        return 0, 0
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
