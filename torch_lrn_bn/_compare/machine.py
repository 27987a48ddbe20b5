"""What a bug report needs to know of the package and the machine."""

import contextlib
import platform
import re
from pathlib import Path

import torch

from .._native.cpu import get_instruction_set, instruction_sets
from .._native.cuda import cuda_status
from .._version import __version__


def _gpus() -> str:
    names = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return ", ".join(names) or "none visible"


def describe_machine() -> str:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    facts = {
        "torch_lrn_bn": f"{__version__} in {Path(__file__).parents[1]}",
        "torch": f"{torch.__version__} ({build})",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Instruction set": f"{get_instruction_set()} (can run {', '.join(instruction_sets())})",
        "Threads": torch.get_num_threads(),
        "CUDA kernels": cuda_status(),
        "GPUs": _gpus(),
    }
    return "\n".join(f"{name + ':':<17}{value}" for name, value in facts.items())


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
