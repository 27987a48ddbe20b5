"""Decides whether the CUDA kernels can be built, with which toolkit and for which GPUs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

SKIP_SWITCH = "TORCH_LRN_BN_SKIP_CUDA"
REQUIRE_SWITCH = "TORCH_LRN_BN_REQUIRE_CUDA"
# Code for 8.0 runs on all of 8.x, and the driver compiles the last one's PTX for newer GPUs.
DEFAULT_CAPABILITIES = {(7, 0), (7, 5), (8, 0), (9, 0), (10, 0), (12, 0)}
NVCC_PACKAGES = [f"nvidia-cuda-{part}" for part in ("nvcc", "crt", "runtime")] + ["nvidia-nvvm"]
# Contraction is off, as in the emulation, so that no bit depends on a loop's unrolling.
NVCC_FLAGS = ["-O3", "-fmad=false", "-Xcompiler=-fvisibility=hidden"]

_OLDEST_TOOLKIT = (12, 0)
_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
_WAYS_ON = f"""Go on in one of these ways:
  - Run plain `pip install .`, which fetches a CUDA build of torch and nvcc 13 for the build.
  - Install the wheel that `make wheel` builds. It takes drivers from 525 and GPUs from Volta.
  - Set CUDA_HOME to a CUDA toolkit that suits this GPU and its driver.
  - Set {SKIP_SWITCH}=1 to build for the CPU alone."""


class NoCuda(Exception):
    """The reason why the CUDA kernels are left out."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    library_dirs: list[str]
    include_dirs: list[str]
    capabilities: set[tuple[int, int]]  # of the GPUs that it can compile for

    @property
    def nvcc(self) -> Path:
        return self.home / "bin" / "nvcc"


def _is_on(switch: str) -> bool:
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Gpus:
    capabilities: set[tuple[int, int]]
    driver: int | None = None


def _find_gpus() -> Gpus:
    """nvidia-smi comes first, as a torch that is too new for the driver sees none."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    has_tool = shutil.which(query[0]) is not None
    listing = subprocess.run(query, capture_output=True, text=True).stdout if has_tool else ""
    if rows := re.findall(r"^(\d+)\.(\d+), (\d+)", listing, re.MULTILINE):
        return Gpus({(int(major), int(minor)) for major, minor, _ in rows}, int(rows[0][2]))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Gpus({torch.cuda.get_device_capability(index) for index in range(count)})


def _from_pip(path: str) -> list[Path]:
    """An isolated build has NVIDIA's packages in two places: with torch, and with nvcc."""
    return [found for folder in sys.path for found in Path(folder).glob(f"nvidia/cu[0-9]*/{path}")]


def _compilers() -> Iterator[str]:
    """A toolkit that the user has named is the only one."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if nvcc := shutil.which("nvcc", path=Path(os.environ.get(variable) or os.devnull, "bin")):
            yield nvcc
            return
    yield from filter(None, map(shutil.which, ("nvcc", _USUAL_NVCC)))
    yield from map(str, _from_pip("bin/nvcc"))


def _ask(nvcc: str, *arguments: str) -> str:
    try:
        return subprocess.check_output([nvcc, *arguments], stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoCuda(f"{nvcc} does not run: {error}") from error


def _toolkit_of(nvcc: str) -> Toolkit:
    release = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    if release is None or (int(release[1]), int(release[2])) < _OLDEST_TOOLKIT:
        raise NoCuda(f"{nvcc} is not from CUDA {_OLDEST_TOOLKIT[0]} or later")
    # The nvcc on PATH may be a wrapper outside its toolkit, so ask where it really is.
    settings = _ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    here = re.search(r"_HERE_=(.*)", settings)
    home = Path(here[1].strip() if here else Path(nvcc).parent).resolve().parent
    parts = _from_pip("") if Path(nvcc) in _from_pip("bin/nvcc") else []
    directories = [*re.findall(r'"-L([^"]+)"', settings), home / "lib64", home / "lib"]
    directories += [part / "lib" for part in parts]
    include_dirs = [str(part / "include") for part in parts]
    library_dirs = [str(path) for path in directories if Path(path, "libcudart_static.a").exists()]
    codes = re.findall(r"sm_(\d+)", _ask(nvcc, "--list-gpu-code"))
    capabilities = {divmod(int(code), 10) for code in codes}
    return Toolkit(home, f"{release[1]}.{release[2]}", library_dirs[:1], include_dirs, capabilities)


def _check_it_suits(toolkit: Toolkit, gpus: Gpus) -> None:
    if gpus.capabilities and max(gpus.capabilities) < min(toolkit.capabilities):
        raise NoCuda(f"CUDA {toolkit.version} no longer supports any GPU of this machine")
    oldest = _OLDEST_DRIVERS.get(int(toolkit.version.partition(".")[0]), 0)
    if gpus.driver is not None and gpus.driver < oldest:
        raise NoCuda(f"CUDA {toolkit.version} needs driver {oldest}, and this is {gpus.driver}")


def find_toolkit() -> Toolkit:
    """The first that suits this machine's GPUs."""
    gpus, reasons = _find_gpus(), []
    for nvcc in _compilers():
        try:
            _check_it_suits(toolkit := _toolkit_of(nvcc), gpus)
        except NoCuda as reason:
            reasons.append(str(reason))
        else:
            return toolkit
    raise NoCuda("; ".join(reasons) or "nvcc is not on PATH, in CUDA_HOME or among pip's packages")


def _architectures(toolkit: Toolkit) -> str:
    """A TORCH_CUDA_ARCH_LIST: the user's, else that of this machine's GPUs, else the default."""
    given = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if given and given != "native":
        return given
    chosen = {gpu for gpu in _find_gpus().capabilities if gpu >= min(toolkit.capabilities)}
    if not chosen or not chosen <= toolkit.capabilities:
        chosen = DEFAULT_CAPABILITIES & toolkit.capabilities
    return ";".join(f"{major}.{minor}" for major, minor in sorted(chosen)) + "+PTX"


def _check_cuda_is_wanted() -> None:
    if _is_on(SKIP_SWITCH):
        raise NoCuda(f"{SKIP_SWITCH} was set")
    if torch.version.cuda is None:
        raise NoCuda(f"the build ran under torch {torch.__version__}, not a CUDA build")
    if sys.platform != "linux":
        raise NoCuda("they are built on Linux only")


def missing_requirements() -> list[str]:
    """What pip has to fetch for the build."""
    try:
        _check_cuda_is_wanted()
    except NoCuda:
        return []
    with contextlib.suppress(NoCuda):
        find_toolkit()
        return []
    # Any other release would conflict with torch's own. PyPI has no whole nvcc of CUDA 12.
    release = "13.0" if str(torch.version.cuda).startswith("12") else torch.version.cuda
    headers = "nvidia-cuda-cccl"  # of which torch takes the newest
    return [*(f"{name}=={release}.*" for name in NVCC_PACKAGES), headers]


def choose_build() -> tuple[Toolkit, str]:
    """The toolkit and the architectures to build for.

    Raises NoCuda for a CPU-only build. That ends the build instead where there is a GPU, or where
    the user has ruled it out.
    """
    try:
        _check_cuda_is_wanted()
        toolkit = find_toolkit()
        return toolkit, _architectures(toolkit)
    except NoCuda as reason:
        if _is_on(REQUIRE_SWITCH):
            sys.exit(f"error: {REQUIRE_SWITCH} is set, but there can be no CUDA kernels: {reason}")
        if not _is_on(SKIP_SWITCH) and _find_gpus().capabilities:
            sys.exit(
                f"error: there is a GPU, but there can be no CUDA kernels: {reason}.\n{_WAYS_ON}"
            )
        raise
