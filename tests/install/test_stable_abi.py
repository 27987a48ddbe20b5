"""One binary serves every torch release only if it calls nothing but torch's stable C functions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_lrn_bn

LIBRARIES = sorted(Path(torch_lrn_bn.__file__).parent.glob("*.so"))
STABLE_FUNCTION = re.compile(r"(aoti_)?torch_[a-z0-9_]+|aoti_torch_aten_fill__Scalar")
# The static CUDA runtime names dlsym without a version.
SYSTEM_VERSION = re.compile(r".*@+(GLIBC_|GLIBCXX_|CXXABI_|GCC_|libcudart\.).*|dlsym")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbol versions")


def imports_beyond_the_system(library):
    command = ["nm", "--dynamic", "--undefined-only", "--with-symbol-versions", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    symbols = [line.split() for line in listing.splitlines()]
    return {name for kind, name in symbols if kind == "U" and not SYSTEM_VERSION.fullmatch(name)}


def unstable_imports(library):
    return {
        name for name in imports_beyond_the_system(library) if not STABLE_FUNCTION.fullmatch(name)
    }


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: path.name)
def test_libraries_import_only_stable_symbols(library):
    assert unstable_imports(library) == set()


def test_only_the_ops_libraries_see_torch():
    seeing_torch = {path.name for path in LIBRARIES if imports_beyond_the_system(path)}
    assert "_ops_cpu.abi3.so" in seeing_torch
    assert not any(name.startswith("_kernels_") for name in seeing_torch)


def test_the_check_notices_unstable_symbols():
    bindings = Path(torch.__file__).parent / "lib" / "libtorch_python.so"
    names = unstable_imports(bindings)
    assert any(name.startswith("_ZN3c10") for name in names)
    assert any(name.startswith("Py") for name in names)
