"""What every batch norm layer shares."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._compat import buffers_of, is_watched, parameters_of
from .._ops.arguments import NARROW, channel_dim_of, promote_under_autocast
from .._ops.batch_norm import OUTPUT, BatchNorm
from .._ops.dispatch import call_native, is_plain_eager
from .._ops.norm.call import new_tuple, record
from .._ops.norm.kind import NormCall, Peers
from .._ops.norm.reruns import counts_batch
from .._ops.norm.running_stats import UNTRACKED, Tracking
from .._ops.norm.tail import NO_TAIL, Tail
from .._ops.sync_batch_norm import SyncBatchNorm
from ._fx import refuse_scripting
from ._layouts import has_torchs_layout
from ._norm import NormLayer, check_channels, has_no_kernels
from ._torch_exceptions import guard_against_converters

_Self = TypeVar("_Self", bound="BatchNormBase")
_STATISTICS = ("running_mean", "running_var")
_get_parameters = itemgetter("weight", "bias")
_get_buffers = itemgetter(*_STATISTICS, "num_batches_tracked")


def is_leaving_training(training: bool) -> bool:
    """Whether a graph is being captured for tools that know only torch's batch norm."""
    if is_dynamo_compiling():
        return not training or _compat.is_exporting()
    return _compat.is_exporting() or _compat.is_jit_tracing()


class BatchNormBase(NormLayer, _compat.BatchNorm):
    """Its settings have defaults on the class, so a layer pickled before one existed loads."""

    data_format: str = "NCHW"
    frozen: bool = False
    _biased_running_var: bool = False  # as in Keras 3
    _skipped: Tensor | None = None
    _training_when_unfrozen: bool = True
    _trainable_when_unfrozen: tuple[str, ...] = ()

    _synchronize: ClassVar[Callable[[Any, Any], Any]]  # set where whole models are converted

    __prepare_scriptable__ = refuse_scripting

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._widen_statistics()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self._is_plain():
            guard_against_converters()

    def _is_plain(self) -> bool:
        """Whether a layer of torch's could take its place."""
        return not self.frozen

    def _short_cut(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor | None:
        """What `_call` and `_run` come to in plain training and inference; else None.

        Between other layers Python runs from cold caches, so each call saved here shows.
        """
        if type(x) is not Tensor or is_dynamo_compiling() or (x.is_cuda and has_no_kernels(x)):
            return None
        try:
            weight, bias = _get_parameters(parameters_of(self))
            mean, variance, batches = _get_buffers(buffers_of(self))
        except KeyError:  # parametrized, pruned or a replica
            return None
        if weight is None or mean is None or variance is None or not self.eps > 0:
            return None
        side_input, slopes, activation, _, _ = tail
        if is_watched((x, weight, bias, side_input, slopes)):
            return None
        if side_input is not None and not (
            type(side_input) is Tensor and side_input.dtype == x.dtype
        ):
            return None
        if not has_torchs_layout(x):
            return None
        self._check_input_dim(x)
        plan, elements = None if activation else self._plan, x.numel()
        dim = channel_dim_of(self.data_format)
        if not torch.is_grad_enabled():
            if self.training or (plan is not None and elements >= plan.fewest_in_inference):
                return None
            if plan is not None:
                plan.last_input_was_small = True
            settings = (self.eps, dim, activation, tail.negative_slope)
            return call_native(
                OUTPUT, x, weight, bias, side_input, *settings, mean, variance, slopes
            )
        if not (
            self.training
            and self.track_running_stats
            and self.momentum is not None
            and not self.frozen
            and weight.requires_grad
            and elements > weight.numel()
            and (plan is None or elements < plan.fewest_in_training)
            and self._peers() is None
        ):
            return None
        if plan is not None:
            plan.last_input_was_small = True
        moved = (mean, variance, batches, self.momentum, True, self._biased_running_var, None)
        tracking = new_tuple(Tracking, moved) if counts_batch(mean) else UNTRACKED
        norm = new_tuple(BatchNorm, (self.eps, dim, True, tracking, 1, False, None, None))
        return record(x, weight, bias, side_input, slopes, (norm, tail))

    def _call(self, x: Tensor, tail: Tail = NO_TAIL) -> NormCall:
        """Checks the input, and says what the layer is to do with it as it stands now."""
        dim = channel_dim_of(self.data_format)
        weight, bias, mean, variance, batches = self._tensors()
        training = self.training and not self.frozen
        of_batch = training or (mean is None and variance is None)
        peers = self._peers() if training else None
        if isinstance(x, Tensor):  # and not an fx proxy
            self._check_input_dim(x)
            if weight is None and mean is not None:
                check_channels(x, dim, mean.shape[0])
            if peers is not None:
                # Before the collective, which cannot survive rows of different lengths.
                check_channels(x, dim, self.num_features if weight is None else weight.shape[0])
            elif of_batch:
                self._check_batch(x, dim)
        if tail.side_input is not None:
            x, side_input = promote_under_autocast(x, tail.side_input)
            tail = Tail(side_input, *tail[1:])
        if self.frozen:
            # A parent's requires_grad_() reaches the parameters without passing through here.
            weight, bias = (
                None if tensor is None else tensor.detach() for tensor in (weight, bias)
            )
            if isinstance(tail.slopes, Tensor):
                tail = Tail(tail.side_input, tail.slopes.detach(), *tail[2:])
        if not of_batch:
            tracking = Tracking(mean, variance)
        elif training and self.track_running_stats:
            # With no counter to average by, torch's layers stand still.
            momentum = 0.0 if self.momentum is None and batches is None else self.momentum
            skipped = self._skipped_batches(x, mean) if momentum is None else None
            biased = self._biased_running_var
            tracking = Tracking(mean, variance, batches, momentum, True, biased, skipped)
        else:
            tracking = UNTRACKED
            if training and mean is not None and is_plain_eager((x,)):
                counts_batch(mean, tracks=False)
        kind = BatchNorm if peers is None else SyncBatchNorm
        return NormCall(x, weight, bias, kind(self.eps, dim, of_batch, tracking, peers=peers), tail)

    def _skipped_batches(self, x: Tensor, mean: Tensor | None) -> Tensor | None:
        """How many of the counted batches each channel has left out. Graphs do without it."""
        if mean is None or not is_plain_eager((x,)) or type(mean) is not Tensor:
            return None
        if self._skipped is None or self._skipped.shape != mean.shape or self._skipped.is_meta:
            self._skipped = torch.zeros_like(mean)
        self._skipped = self._skipped.to(mean.device)
        return self._skipped

    def _tensors(self) -> tuple[Any, ...]:
        return (
            *self._weight_and_bias(),
            self.running_mean,
            self.running_var,
            self.num_batches_tracked,
        )

    def _check_batch(self, x: Tensor, channel_dim: int) -> None:
        """Refuses an input that the layer will not take statistics of."""

    def _peers(self) -> Peers | None:
        """Who else's batches count in training."""
        return None

    def freeze(self: _Self) -> _Self:
        """Fixes the statistics and the parameters, whatever `train()` is called later."""
        if not self.frozen:
            parameters = dict(self.named_parameters())
            self._trainable_when_unfrozen = tuple(
                name for name, parameter in parameters.items() if parameter.requires_grad
            )
            for parameter in parameters.values():
                parameter.requires_grad_(False)
                parameter.grad = None  # an optimizer steps whatever has a gradient
            self.frozen = True
            guard_against_converters()
            self.train(self.training)
        return self

    def unfreeze(self: _Self) -> _Self:
        """Undoes `freeze()`. The layer takes the mode that it was last asked to be in."""
        if self.frozen:
            self.frozen = False
            for name, parameter in self.named_parameters():
                if name in self._trainable_when_unfrozen:
                    parameter.requires_grad_(True)
            self.train(self._training_when_unfrozen)
        return self

    def train(self: _Self, mode: bool = True) -> _Self:
        super().train(mode)
        if self.frozen:
            self._training_when_unfrozen = mode
            super().train(False)
        return self

    def _widen_statistics(self) -> None:
        """16 bits would overflow, and lose the small steps of a running average."""
        for name in _STATISTICS:
            buffer = buffers_of(self).get(name)
            if buffer is not None and buffer.dtype in NARROW:
                buffers_of(self)[name] = buffer.float()

    def reset_running_stats(self) -> None:
        if not self.frozen:  # it would never learn them again
            super().reset_running_stats()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        was_wide = self.running_mean is not None and self.running_mean.dtype not in NARROW
        super()._load_from_state_dict(*args, **kwargs)
        self.__dict__.pop("_skipped", None)
        if was_wide:
            self._widen_statistics()  # assign=True brings the checkpoint's dtype

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        before = dict(buffers_of(self))
        super()._apply(fn, recurse)
        for name in (*_STATISTICS, "num_batches_tracked"):
            old, new = before.get(name), buffers_of(self).get(name)
            if old is None or new is None or new.dtype == old.dtype:
                continue
            if not old.is_floating_point():  # Module.type() casts the counter too
                buffers_of(self)[name] = old.to(new.device)
            elif new.dtype in NARROW:
                buffers_of(self)[name] = old.to(new.device, torch.float32)
        return self

    def extra_repr(self) -> str:
        return super().extra_repr() + (", frozen=True" if self.frozen else "")
