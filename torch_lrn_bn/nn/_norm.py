"""What every norm layer but LRN shares."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compat import is_plain_fake, parameters_of
from .._native.cuda import is_left_to_torch
from .._ops.norm.call import as_plain_tuples, run
from .._ops.norm.kind import Norm, NormCall
from .._ops.norm.tail import NO_TAIL, Tail
from .._stored import upgrade_layer


class Runner(Protocol):
    """Takes over a layer's eager calls on inputs of at least so many elements."""

    fewest_in_training: float
    fewest_in_inference: float
    last_input_was_small: bool

    def run(self, layer: "NormLayer", call: NormCall) -> Tensor: ...


class NormLayer(nn.Module):
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_plan"]
    _plan: Runner | None = None
    _make_plan: ClassVar[Callable[..., Runner]]  # set where whole models are converted
    _kind: ClassVar[type[Norm]] = Norm  # as far as it tells what may follow in the same call
    _original_keeps_input = True  # for backward, so that the model cannot be overwriting it

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        upgrade_layer(self)
        if isinstance(sizes := self._plan, dict):
            self._plan = NormLayer._make_plan(**sizes)

    def _weight_and_bias(self) -> tuple[Any, Any]:
        """Quicker than as attributes, which they are only if parametrized, pruned or replicated."""
        own = {} if is_dynamo_compiling() else parameters_of(self)
        if "weight" not in own or "bias" not in own:
            return self.weight, self.bias
        return own["weight"], own["bias"]

    def _then(self, y: Tensor) -> Tensor:
        """What the layer's forward does with the normalised value."""
        return y

    def _short_cut(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor | None:
        """The output, where the layer has a quicker way to it than through `_run`."""
        return None

    def _run(self, call: NormCall) -> Tensor:
        if is_dynamo_compiling():
            from .._ops.in_dynamo import run_in_graph

            return run_in_graph(*as_plain_tuples(call))
        return run(call) if self._plan is None else self._plan.run(self, call)


def has_no_kernels(x: object) -> bool:
    """Whether a drop-in has to leave it to torch, as it lies on a GPU that they do not run on."""
    if not (isinstance(x, Tensor) and x.is_cuda) or is_plain_fake(x):
        return False
    return is_left_to_torch(x.device)


def check_channels(
    x: Tensor, channel_dim: int, channels: int, option: str = "num_features"
) -> None:
    """The op checks this against the weight, where there is one."""
    if x.shape[channel_dim] != channels:
        hint = "; another axis has that many, so check data_format" if channels in x.shape else ""
        raise RuntimeError(
            f"x must have {option} = {channels} channels on axis {channel_dim}, but has shape "
            f"{tuple(x.shape)}{hint}"
        )
