"""When the CUDA library is built, and what a user without it is told."""

import sys

import pytest
import torch

from build_support import cuda_toolkit
from torch_lrn_bn import _compat
from torch_lrn_bn._native import cuda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux only")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A CUDA torch, no GPU, no settings, and on PATH a wrapper of the nvcc in tmp_path/toolkit."""
    switches = (cuda_toolkit.SKIP_SWITCH, cuda_toolkit.REQUIRE_SWITCH)
    for variable in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", *switches):
        monkeypatch.delenv(variable, raising=False)
    for folder in (tmp_path / "toolkit" / "bin", tmp_path / "wrappers"):
        folder.mkdir(parents=True)
        (folder / "nvcc").write_text(
            f'#!/bin/sh\necho "release $RELEASE, V1"; echo "#$ _HERE_={tmp_path}/toolkit/bin"\n'
            "echo sm_75 sm_80 sm_86 sm_90 sm_100\n"
        )
        (folder / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "wrappers"))
    monkeypatch.setenv("RELEASE", "12.6")
    monkeypatch.setattr(cuda_toolkit, "_USUAL_NVCC", str(tmp_path / "nothing"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "packages")])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return monkeypatch


def test_the_toolkit_is_found_behind_a_wrapper_and_need_not_match_torch(machine, tmp_path):
    machine.setenv(cuda_toolkit.SKIP_SWITCH, "0")
    toolkit, _ = cuda_toolkit.choose_build()
    assert (toolkit.home, toolkit.version) == (tmp_path.resolve() / "toolkit", "12.6")


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        (cuda_toolkit.SKIP_SWITCH, "1", "SKIP_CUDA was set"),
        ("PATH", "/nowhere", "nvcc is not on PATH"),
        ("RELEASE", "11.8", "CUDA 12 or later"),
        (None, None, "not a CUDA build"),
    ],
)
def test_a_cpu_only_build_has_a_reason_and_can_be_made_an_error(machine, variable, value, reason):
    if variable is None:
        machine.setattr(torch.version, "cuda", None)
    else:
        machine.setenv(variable, value)
    with pytest.raises(cuda_toolkit.NoCuda, match=reason):
        cuda_toolkit.choose_build()
    machine.setenv(cuda_toolkit.REQUIRE_SWITCH, "1")
    with pytest.raises(SystemExit, match=reason):
        cuda_toolkit.choose_build()


def plug_in(machine, gpus):
    machine.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    machine.setattr(torch.cuda, "device_count", gpus.__len__)
    machine.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], "7.5;8.0;9.0;10.0+PTX"),
        ([(10, 0), (8, 6), (8, 6)], "8.6;10.0+PTX"),
        ([(6, 1), (8, 0)], "8.0+PTX"),
        ([(12, 0)], "7.5;8.0;9.0;10.0+PTX"),
    ],
    ids=["none", "known", "one-too-old", "newer-than-nvcc"],
)
def test_architectures_are_the_users_or_the_gpus_or_the_default(machine, gpus, expected):
    plug_in(machine, gpus)
    assert cuda_toolkit.choose_build()[1] == expected
    machine.setenv("TORCH_CUDA_ARCH_LIST", "8.9 Hopper")
    assert cuda_toolkit.choose_build()[1] == "8.9 Hopper"


def add_nvidia_smi(tmp_path, row):
    (tmp_path / "wrappers" / "nvidia-smi").write_text(f"#!/bin/sh\necho '{row}'\n")
    (tmp_path / "wrappers" / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("row", "release", "reason"),
    [
        ("7.0, 580.65.06", "13.0", "no longer supports any GPU"),
        ("8.6, 550.54.15", "13.0", "needs driver 580, and this is 550"),
        ("8.6, 550.54.15", "11.8", "CUDA 12 or later"),
    ],
)
def test_a_gpu_without_kernels_stops_the_build(machine, tmp_path, row, release, reason):
    add_nvidia_smi(tmp_path, row)
    machine.setenv("RELEASE", release)
    with pytest.raises(SystemExit, match=rf"(?s){reason}.*make wheel.*SKIP_CUDA=1"):
        cuda_toolkit.choose_build()
    machine.setenv(cuda_toolkit.SKIP_SWITCH, "1")
    with pytest.raises(cuda_toolkit.NoCuda):
        cuda_toolkit.choose_build()


def test_a_gpu_that_torch_cannot_see_is_built_for(machine, tmp_path):
    add_nvidia_smi(tmp_path, "8.6, 550.54.15")
    assert cuda_toolkit.choose_build()[1] == "8.6+PTX"


def test_pip_is_asked_for_nvcc_only_where_it_is_missing(machine, tmp_path):
    assert cuda_toolkit.missing_requirements() == []
    machine.setenv("PATH", "/nowhere")
    for torchs, release in ("12.8", "13.0"), ("13.2", "13.2"):
        machine.setattr(torch.version, "cuda", torchs)
        assert f"nvidia-cuda-nvcc=={release}.*" in cuda_toolkit.missing_requirements()
    machine.setenv(cuda_toolkit.SKIP_SWITCH, "1")
    assert cuda_toolkit.missing_requirements() == []
    machine.delenv(cuda_toolkit.SKIP_SWITCH)
    (tmp_path / "packages" / "nvidia").mkdir(parents=True)
    (tmp_path / "packages" / "nvidia" / "cu13").symlink_to(tmp_path / "toolkit")
    assert cuda_toolkit.missing_requirements() == []
    assert cuda_toolkit.choose_build()[0].home == tmp_path.resolve() / "toolkit"


def test_every_op_with_a_cpu_kernel_has_a_cuda_kernel_or_a_stand_in():
    def ops_with(key):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name.split("::")[1] for name in names if name.startswith("torch_lrn_bn::")}

    assert ops_with("CUDA") == ops_with("CPU") == set(_compat.native_op_names())


@pytest.mark.skipif(not cuda.cuda_status().startswith("not"), reason="has CUDA kernels")
def test_a_call_on_cuda_without_the_kernels_says_how_to_rebuild():
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"has no CUDA kernels: .*REQUIRE_CUDA=1 pip install"):
        torch.ops.torch_lrn_bn.relu.default.redispatch(keys, torch.ones(1))


def test_a_missing_or_broken_library_is_explained(monkeypatch, tmp_path):
    library = tmp_path / "_ops_cuda.abi3.so"
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda, "_LIBRARY", library)
    (tmp_path / "_cuda_build.txt").write_text("nvcc is not on PATH\n")
    assert cuda._load() == "this copy was built without them (nvcc is not on PATH)"
    library.write_text("not a library")
    assert cuda._load().startswith(f"they failed to load ({library}")
