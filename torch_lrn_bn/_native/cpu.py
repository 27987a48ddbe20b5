"""Loads the native libraries, and chooses the CPU kernels for this processor."""

import ctypes
import os
from pathlib import Path

import torch

_DIRECTORY = Path(__file__).parents[1]
_INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # best first
_OLDEST_TORCH = (2, 10)
_REINSTALL = "Rebuild it on this machine: in a checkout, run `pip install --no-cache-dir .`"


def library_path(name: str) -> Path:
    return _DIRECTORY / f"{name}.abi3.so"


def _open(name: str) -> ctypes.CDLL:
    path = library_path(name)
    if not path.exists():
        raise ImportError(
            f"torch_lrn_bn's native library {path} does not exist. If that is a source checkout, "
            "build it with `pip install -e .`, or run Python from another directory to use an "
            "installed copy."
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"torch_lrn_bn could not load {path} under torch {torch.__version__}: {error}. "
            f"{_REINSTALL}."
        ) from error


def _open_ops() -> ctypes.CDLL:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"torch_lrn_bn needs torch 2.10 or later, but this is torch {torch.__version__}. "
            "Run `pip install --upgrade torch`."
        )
    return _open("_ops_cpu")


native_ops = _open_ops()
_active_instruction_set = ""


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor can run, best first."""
    return tuple(
        name for name in _INSTRUCTION_SETS if native_ops.torch_lrn_bn_cpu_runs(name.encode())
    )


def get_instruction_set() -> str:
    """The instruction set of the CPU kernels in use."""
    return _active_instruction_set


def set_instruction_set(name: str) -> None:
    """Forces the CPU kernels of one of `instruction_sets()`, for the whole process."""
    if name not in instruction_sets():
        raise ValueError(
            f"instruction set must be one of {', '.join(instruction_sets())} on this processor, "
            f"but got {name!r}"
        )
    use_cpu_kernels(_open(f"_kernels_{name}"), name)


def use_cpu_kernels(library: ctypes.CDLL, name: str) -> None:
    """Sends CPU tensors to the kernel table that `library` exports."""
    global _active_instruction_set
    library.torch_lrn_bn_kernels.restype = ctypes.c_void_p
    native_ops.torch_lrn_bn_use_cpu_kernels(ctypes.c_void_p(library.torch_lrn_bn_kernels()))
    _active_instruction_set = name


try:
    set_instruction_set(os.environ.get("TORCH_LRN_BN_ISA", "").lower() or instruction_sets()[0])
except ValueError as error:
    raise ImportError(f"TORCH_LRN_BN_ISA: {error}") from None
