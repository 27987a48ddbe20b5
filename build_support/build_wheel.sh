#!/usr/bin/env bash
# Builds one manylinux_2_28 wheel with the CPU and the CUDA kernels into dist/. micromamba fetches
# the toolchain from conda-forge: CUDA 12, which older drivers run too, and glibc 2.28 to link with.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba > /dev/null || { echo "This needs micromamba on PATH." >&2 && exit 1; }
tools=$PWD/build/wheel
toolchain=$tools/toolchain
machine=$(uname -m)
platform=linux-${machine/x86_64/64}

[ -x "$toolchain/bin/nvcc" ] || micromamba create --quiet --yes --prefix "$toolchain" \
  --override-channels --channel conda-forge \
  cuda-nvcc=12.8 cuda-cudart-static=12.8 "gxx_$platform=13" "sysroot_$platform=2.28"
"${PYTHON:-python3}" -m venv "$tools/environment"
export PATH=$tools/environment/bin:$PATH
pip install --quiet 'pip>=25.1'
pip install --quiet --no-compile --group build build auditwheel patchelf wheel "${TORCH:?name a CUDA build of torch}"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
compiler=$toolchain/bin/$machine-conda-linux-gnu
# The linker finds only the static libstdc++ there, as old distributions lack this one's members.
mkdir "$scratch/static"
ln -s "$("$compiler-g++" -print-file-name=libstdc++.a)" "$scratch/static"
link="$compiler-g++ -shared -L$scratch/static -Wl,--exclude-libs,ALL"
# A kernel that spills registers, on any architecture, fails the build.
CC=$compiler-gcc CXX=$compiler-g++ LDSHARED=$link LDCXXSHARED=$link \
  CUDA_HOME=$toolchain TORCH_LRN_BN_REQUIRE_CUDA=1 TORCH_CUDA_ARCH_LIST='7.0;7.5;8.0;9.0;10.0;12.0+PTX' \
  NVCC_APPEND_FLAGS='-Wno-deprecated-gpu-targets -Xptxas=--warn-on-spills,--warning-as-error' \
  python -m build --no-isolation --outdir "$scratch"

# The run paths name this machine's folders.
python -m zipfile --extract "$scratch"/*.whl "$scratch/files"
patchelf --remove-rpath "$scratch"/files/torch_lrn_bn/*.so
wheel pack --dest-dir "$scratch" "$scratch/files"
# torch's libraries are already loaded when ours are, and must not be copied in.
auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' --strip \
  --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist "$scratch"/*.whl
