import os
import subprocess
from pathlib import Path

import pytest

from torch_lrn_bn._native import cpu

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    program = tmp_path_factory.mktemp("guarded") / "guarded_kernels"
    flags = ["-std=c++17", "-O1", f"-I{HERE.parents[1] / 'csrc'}", "-ldl"]
    source = HERE / "guarded_kernels.cpp"
    subprocess.run([os.environ.get("CXX", "c++"), source, *flags, "-o", program], check=True)
    return program


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
def test_kernels_stay_inside_their_tensors(checker, instruction_set):
    library = cpu.library_path(f"_kernels_{instruction_set}")
    result = subprocess.run([checker, library], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "300 cases passed\n")
