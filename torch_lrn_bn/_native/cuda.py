"""Loads the CUDA kernels, finds out whether they run on a GPU, and says why not."""

import ctypes
import functools
import warnings
from typing import NoReturn

import torch

from .. import _compat
from .cpu import library_path

_LIBRARY = library_path("_ops_cuda")
_REBUILD = (
    "With a CUDA build of torch, install a release's wheel, or in a checkout run "
    "`TORCH_LRN_BN_REQUIRE_CUDA=1 pip install --no-cache-dir .`, which fetches nvcc if need be"
)


def _build_note() -> str:
    """What the build wrote down: the GPU architectures, or why it left CUDA out."""
    try:
        return _LIBRARY.with_name("_cuda_build.txt").read_text(encoding="utf-8").strip()
    except OSError:
        return "the build left no note"


def _load() -> str | None:
    """Registers the CUDA kernels, or returns why that cannot be done."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if not _LIBRARY.exists():
        return f"this copy was built without them ({_build_note()})"
    try:
        ctypes.CDLL(str(_LIBRARY))
    except OSError as error:
        return f"they failed to load ({error})"
    return None


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        f"torch_lrn_bn got a CUDA tensor but has no CUDA kernels: {_why_missing}. {_REBUILD}."
    )


def _launch_one(device: torch.device) -> None:
    with _compat.without_modes(), _compat.below_autograd():
        torch.ops.torch_lrn_bn.relu.default(torch.empty(1, device=device, dtype=torch.float32))


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    """With its cure. Only a launch shows whether the driver and the GPU take the library's code."""
    if _why_missing is not None:
        return f"{_why_missing}. {_REBUILD}."
    try:
        _launch_one(device)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # which would stop torch's kernels as well
            return str(error).partition("\n")[0]
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"torch_lrn_bn leaves CUDA tensors to torch: {obstacle}", stacklevel=1)


@_compat.constant_under_dynamo
def is_left_to_torch(device: torch.device) -> bool:
    """Of a GPU: whether the kernels cannot run on it. It says so once."""
    if (obstacle := _obstacle(device)) is not None:
        _warn_once(obstacle)
    return obstacle is not None


def cuda_status() -> str:
    """One line that says whether the CUDA kernels run on each visible GPU, and why not."""
    if _why_missing is not None:
        return f"not available: {_why_missing}"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    obstacles = {index: _obstacle(torch.device("cuda", index)) for index in range(count)}
    if faults := [f"GPU {index}: {text}" for index, text in obstacles.items() if text]:
        return f"built ({_build_note()}), but not available on {'; '.join(faults)}"
    return (
        f"available ({_build_note()})"
        if count
        else f"built ({_build_note()}); there is no GPU to try them on"
    )


_why_missing = _load()
if _why_missing is not None:
    _stand_ins = torch.library.Library("torch_lrn_bn", "IMPL")
    for _name in _compat.native_op_names():
        _stand_ins.impl(_name, _refuse, "CUDA")
