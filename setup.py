"""Builds the CPU and CUDA libraries, on LibTorch's stable ABI."""

import copy
import os
import platform
import sys
from pathlib import Path

if sys.platform == "win32":
    sys.exit(
        "torch_lrn_bn does not build on Windows: its kernels need the vector extensions of GCC or "
        "Clang. Build it under WSL."
    )

from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension

sys.path.insert(0, str(Path(__file__).parent))  # pip's build does not put it there

from build_support import cuda_toolkit

ROOT = Path(__file__).parent.resolve()
CUDA_LIBRARY = "torch_lrn_bn._ops_cuda"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
# Contraction is off so that a value's bits never depend on which loop computed it.
CXX_FLAGS = ["-O2", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
CXX_FLAGS += ["-Werror=switch"]  # so that a missed activation does not compile
# Linked before torch, or some of its members bind to the copies that torch happens to export.
STANDARD_LIBRARY = ["stdc++"] if sys.platform == "linux" else []
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def files(pattern: str) -> list[str]:
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


def ops_sources(device: str) -> list[str]:
    shared = [name for name in files("csrc/ops/*.cpp") if name != "csrc/ops/schemas.cpp"]
    return shared + files(f"csrc/ops/{device}/*.cpp")


def cpu_ops_library() -> Extension:
    return CppExtension(
        "torch_lrn_bn._ops_cpu",
        ["csrc/ops/schemas.cpp", *ops_sources("cpu")],
        depends=files("csrc/core/*.h") + files("csrc/ops/*.h"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=[*CXX_FLAGS, STABLE_ABI, "-DLRN_BN_DISPATCH_KEY=CPU"],
        libraries=list(STANDARD_LIBRARY),
        py_limited_api=True,
    )


def cpu_kernel_libraries() -> list[Extension]:
    """Separate libraries, so the linker cannot give one set's inline functions to another."""
    flags: dict[str, list[str]] = {"portable": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        flags |= {"avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}
    return [
        Extension(
            f"torch_lrn_bn._kernels_{name}",
            files("csrc/core/*.cpp") + files("csrc/cpu/*.cpp"),
            depends=files("csrc/core/*.h") + files("csrc/cpu/**/*.h"),
            include_dirs=[str(ROOT / "csrc")],
            # Python's own flags include -fwrapv, which costs the loops their strength reduction.
            extra_compile_args=[*CXX_FLAGS, "-fno-wrapv", "-ftree-vectorize", *set_flags],
            extra_link_args=["-Wl,-Bsymbolic"] if sys.platform == "linux" else [],
            language="c++",
            py_limited_api=True,
        )
        for name, set_flags in flags.items()
    ]


def cuda_libraries() -> tuple[list[Extension], str]:
    """The CUDA library if it can be built, and a note that says for what, or why not."""
    try:
        toolkit, architectures = cuda_toolkit.choose_build()
    except cuda_toolkit.NoCuda as reason:
        return [], str(reason)
    cpp_extension.CUDA_HOME = str(toolkit.home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = architectures
    library = CppExtension(
        CUDA_LIBRARY,
        ops_sources("cuda") + files("csrc/core/*.cpp"),
        depends=files("csrc/core/*.h") + files("csrc/ops/*.h") + files("csrc/cuda/*"),
        include_dirs=[str(ROOT / "csrc"), *toolkit.include_dirs],
        extra_compile_args={
            "cxx": [*CXX_FLAGS, STABLE_ABI, "-DLRN_BN_DISPATCH_KEY=CUDA", "-DUSE_CUDA"],
            "nvcc": list(cuda_toolkit.NVCC_FLAGS),
        },
        # With a private, static CUDA runtime the library works under any CUDA build of torch.
        library_dirs=list(toolkit.library_dirs),
        libraries=[*STANDARD_LIBRARY, "cudart_static", "dl", "rt", "pthread", "torch_cuda"],
        extra_link_args=["-Wl,--exclude-libs,ALL", "-Wl,-Bsymbolic"],
        py_limited_api=True,
    )
    return [library], f"CUDA {toolkit.version}, compute capability {architectures}"


CUDA_LIBRARIES, CUDA_NOTE = cuda_libraries()


class BuildLibraries(BuildExtension):
    build_temp: str
    parallel: int | None

    def finalize_options(self) -> None:
        super().finalize_options()
        # One library has too few source files to keep a large machine busy.
        if self.parallel is None and "MAX_JOBS" not in os.environ:
            self.parallel = (os.cpu_count() or 1) // 4

    def build_extension(self, extension: Extension) -> None:
        # Each library has its own object directory, as several compile the same sources.
        apart = copy.copy(self)
        apart.build_temp = str(Path(self.build_temp, extension.name))
        is_cuda = extension.name == CUDA_LIBRARY
        if is_cuda:
            # Added late, as torch refuses .cu files if nvcc's major version is not its own. That
            # does not matter here, and pip's isolated build picks its torch regardless of nvcc.
            extension.sources = sorted({*extension.sources, *files("csrc/cuda/*.cu")})
        try:
            BuildExtension.build_extension(apart, extension)
        except RuntimeError as error:
            if not is_cuda:
                raise
            raise RuntimeError(
                f"The CUDA kernels did not compile ({CUDA_NOTE}); the compiler's messages are "
                f"above. To build without them, set {cuda_toolkit.SKIP_SWITCH}=1."
            ) from error

    def run(self) -> None:
        with_or_without = "with" if CUDA_LIBRARIES else "without"
        print(
            f"torch_lrn_bn: building {with_or_without} CUDA kernels: {CUDA_NOTE}", file=sys.stderr
        )
        super().run()
        # pip hides this output, so the package keeps the note for its own error messages.
        package = Path(self.get_ext_fullpath(CUDA_LIBRARY)).parent
        (package / "_cuda_build.txt").write_text(CUDA_NOTE + "\n", encoding="utf-8")
        if not CUDA_LIBRARIES:
            for left_over in package.glob("_ops_cuda.*"):
                left_over.unlink()


setup(
    # The one that is likeliest to fail comes first.
    ext_modules=[*CUDA_LIBRARIES, cpu_ops_library(), *cpu_kernel_libraries()],
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
