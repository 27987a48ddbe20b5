"""What a bug report needs to know of the package and the machine."""

import contextlib
import platform
import re
from pathlib import Path

import torch

from . import _memory_access
from ._cuda_library import cuda_status
from ._functional import relu
from ._library import get_instruction_set, instruction_sets
from ._version import __version__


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


def describe_machine() -> str:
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
    return "\n".join(f"{name + ':':<17}{value}" for name, value in facts.items())


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
