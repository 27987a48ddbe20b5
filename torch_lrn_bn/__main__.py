"""`python -m torch_lrn_bn` prints what a bug report needs."""

import platform
from pathlib import Path

import torch

from . import __version__, _memory_access, get_instruction_set, instruction_sets
from ._cuda_library import cuda_status
from ._functional import relu


def _gpus() -> str:
    names = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return ", ".join(names) or "none visible"


def _way_to_memory(dtype: torch.dtype) -> str:
    relu(torch.zeros(1 << 23, dtype=dtype))  # a large call, at which the kernels choose
    how = "measured" if _memory_access.is_measured(dtype) else "the default: too noisy to measure"
    if _memory_access.SETTING:
        how = "set by TORCH_LRN_BN_PREFETCH"
    return f"{_memory_access.current(dtype)} ({how})"


def _main() -> None:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    facts = {
        "torch_lrn_bn": f"{__version__} in {Path(__file__).parent}",
        "torch": f"{torch.__version__} ({build})",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Instruction set": f"{get_instruction_set()} (can run {', '.join(instruction_sets())})",
        "Threads": torch.get_num_threads(),
        "Memory access": _way_to_memory(torch.float32),
        "With 16 bits": _way_to_memory(torch.bfloat16),
        "CUDA kernels": cuda_status(),
        "GPUs": _gpus(),
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")


if __name__ == "__main__":
    _main()
