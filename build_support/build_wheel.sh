#!/usr/bin/env bash
# Builds a CPU wheel into dist/, with the oldest manylinux tag that this system allows.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/environment"
export PATH=$scratch/environment/bin:$PATH
pip install --quiet 'pip>=25.1'
pip install --quiet --group build build auditwheel patchelf "${TORCH:-torch==2.13.0}"
TORCH_LRN_BN_SKIP_CUDA=1 python -m build --no-isolation --outdir "$scratch"
# torch's libraries are already loaded when ours are, and must not be copied in.
auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' --wheel-dir dist "$scratch"/*.whl
