"""A native library that cannot be loaded is reported with its real cause and a cure."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_lrn_bn._native import cpu

OPS = cpu.library_path("_ops_cpu")


@pytest.fixture
def package(tmp_path):
    """A copy of the package without its native libraries."""
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    return Path(shutil.copytree(OPS.parent, tmp_path / "torch_lrn_bn", ignore=ignore))


def load_error(package):
    with pytest.raises(ImportError) as raised:
        runpy.run_path(str(package / "_native" / "cpu.py"))
    return str(raised.value)


@pytest.mark.parametrize("arguments", [["-c", "import torch_lrn_bn"], ["-m", "torch_lrn_bn"]])
def test_running_from_an_unbuilt_checkout(package, arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert result.returncode != 0
    message = (result.stdout + result.stderr).strip().splitlines()[-1]
    assert f"{package / OPS.name} does not exist" in message
    assert "pip install" in message
    assert "another directory" in message


def test_a_damaged_library(package):
    (package / OPS.name).write_text("not a shared library\n" * 100)
    message = load_error(package)
    assert str(package / OPS.name) in message
    assert "invalid ELF header" in message or "mach-o" in message
    assert "pip install" in message


@pytest.mark.skipif(sys.platform != "linux", reason="other linkers refuse undefined symbols")
def test_a_library_that_needs_a_symbol_which_this_torch_lacks(package):
    source = "void torch_from_the_future(void); void call(void) { torch_from_the_future(); }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", package / OPS.name]
    subprocess.run(command, input=source, text=True, check=True)
    message = load_error(package)
    assert "undefined symbol: torch_from_the_future" in message
    assert f"torch {torch.__version__}" in message
    assert "pip install" in message


def test_missing_kernels(package, monkeypatch):
    monkeypatch.setenv("TORCH_LRN_BN_ISA", "portable")
    (package / OPS.name).symlink_to(OPS)  # A copy would register the ops a second time.
    assert "_kernels_portable.abi3.so does not exist" in load_error(package)


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1+cu128", "2.2.0a0+git1234567"])
def test_a_torch_that_is_too_old(package, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    message = load_error(package)
    assert f"needs torch 2.10 or later, but this is torch {version}" in message
    assert "pip install --upgrade torch" in message


def test_an_unknown_instruction_set(package, monkeypatch):
    monkeypatch.setenv("TORCH_LRN_BN_ISA", "sse9")
    (package / OPS.name).symlink_to(OPS)
    message = load_error(package)
    assert all(word in message for word in ("TORCH_LRN_BN_ISA", "'sse9'", "portable"))
