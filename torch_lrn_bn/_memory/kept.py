"""A tensor that is kept for backward, and who else holds its memory."""

import enum
import threading
import weakref
from collections.abc import Sequence

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .. import _compat
from .._compat import version_of
from . import checksums


def plain(tensor: Tensor) -> Tensor | None:
    """The same memory and version counter, where it is a strided view and no more."""
    if type(tensor) is not Tensor:
        if not _compat.has_no_ops_of_its_own(tensor):
            return None
        tensor = tensor.as_subclass(Tensor).detach()
    return tensor if _compat.is_only_its_memory(tensor) else None


def is_ordinary(value: object) -> bool:
    """Whether it is no tensor, or one that is a strided view and no more."""
    if type(value) in (Tensor, Parameter):
        return _compat.is_only_its_memory(value)  # type: ignore[arg-type]
    return not isinstance(value, Tensor)


def span_of(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    steps = zip(shape, stride, strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if all(shape) else 0


def _stretch(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span_of(tensor.shape, tensor.stride()),), (1,))


def is_whole(tensor: Tensor) -> bool:
    """Whether it fills its storage."""
    is_dense = span_of(tensor.shape, tensor.stride()) == tensor.numel()
    return is_dense and tensor.untyped_storage().nbytes() == tensor.nbytes


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, which choose torch's kernel and so its rounding."""
    return _stretch(tensor).clone().as_strided(tensor.shape, tensor.stride()).detach()


class Fate(enum.Enum):
    OPEN = "the model can still write to it"
    SEALED = "it is as it was, and the model has let go of it"
    CHANGED = "it has been written to"


class Holder(enum.Enum):
    OP = "an op's backward"
    OTHER = "something that may be gone before backward"


class Kept:
    """Hooks switch off autograd's own check for changes, so this repeats it."""

    work = 0

    def __init__(self, tensor: Tensor) -> None:
        # An op's own output would make a cycle through its grad_fn. A leaf's `data` may be another
        # by backward, as under sharding and offloading.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version_of(tensor)

    def get(self) -> Tensor:
        if (version := version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at "
                f"version {version}; expected version {self.version} instead."
            )
        return self.tensor


class KeptMemory(Kept):
    """Of a plain tensor. It is listed by its storage, so that other holders can be told apart."""

    def __init__(self, tensor: Tensor, holder: Holder) -> None:
        super().__init__(tensor if holder is Holder.OP else tensor.detach())
        self.holder, self._is_private = holder, self.tensor is not tensor
        _keepers.by_storage.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(self)

    def fate(self) -> Fate:
        """By the version counter alone."""
        if version_of(self.tensor) != self.version:
            return Fate.CHANGED
        return Fate.OPEN if self.is_within_reach() else Fate.SEALED

    def is_within_reach(self) -> bool:
        """Of the model."""
        storage = self.tensor.untyped_storage()
        ours = sum(kept._is_private for kept in _keepers.by_storage.get(storage, ()))
        return _compat.tensors_on(storage) != ours


class Checked(KeptMemory):
    """A planned recipe's input that code beyond the graph can reach."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, Holder.OTHER)
        self._checksum = checksums.checksum(_stretch(tensor))

    def get(self) -> Tensor:
        tensor = super().get()
        checksums.require_same(checksums.checksum(_stretch(tensor)), self._checksum)
        return tensor


class Borrowed(KeptMemory):
    """A recipe's input that the model may still overwrite. Off the CPU, backward finds that out."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, Holder.OTHER)
        self._checksum = (
            checksums.checksum_of_storage(self.tensor) if checksums.are_at_hand(tensor) else None
        )
        self._fate = Fate.OPEN

    def fate(self) -> Fate:
        if self._fate is Fate.OPEN:
            self._fate = super().fate()
            if self._fate is Fate.SEALED and self._checksum is not None:
                is_same = checksums.checksum_of_storage(self.tensor).equal(self._checksum)
                self._fate = Fate.SEALED if is_same else Fate.CHANGED
        return self._fate


class _Keepers(threading.local):
    def __init__(self) -> None:
        self.by_storage = weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[KeptMemory]]()


_keepers = _Keepers()


def is_kept(tensor: Tensor, by: Holder) -> bool:
    """Whether its memory is alive for backward already."""
    keepers, version = _keepers.by_storage.get(tensor.untyped_storage(), ()), version_of(tensor)
    return any(kept.holder is by and kept.version == version for kept in keepers)
