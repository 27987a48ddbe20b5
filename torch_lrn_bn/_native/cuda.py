"""Loads the CUDA kernels, or stands in for them with an error that says how to get them."""

import ctypes
from typing import NoReturn

import torch

from .._compat import native_op_names
from .cpu import library_path

_LIBRARY = library_path("_ops_cuda")
_REBUILD = (
    "Install a CUDA build of torch and the CUDA toolkit (nvcc), then in a checkout run "
    "`TORCH_LRN_BN_REQUIRE_CUDA=1 pip install --no-cache-dir .`"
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


def has_cuda_kernels() -> bool:
    return _why_missing is None


def cuda_status() -> str:
    """One line that says whether there are CUDA kernels, and why not."""
    if _why_missing is None:
        return f"available ({_build_note()})"
    return f"not available: {_why_missing}"


_why_missing = _load()
if _why_missing is not None:
    _stand_ins = torch.library.Library("torch_lrn_bn", "IMPL")
    for _name in native_op_names():
        _stand_ins.impl(_name, _refuse, "CUDA")
