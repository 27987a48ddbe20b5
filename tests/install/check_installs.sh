#!/usr/bin/env bash
# Installs the last commit as users would, each time in a new environment outside the checkout.
#
#   check_installs.sh [wheel] [sdist] [git] [other-torch]      (default: all four)
#
# The first three run the demo. other-torch runs the tests under each torch in OTHER_TORCH, on one
# wheel that was built against TORCH; PYTEST_ADDOPTS can choose among them.
#
#   check_installs.sh released-wheel
#
# This runs the demo on the wheel in dist/ under each torch in OTHER_TORCH, with nothing on PATH.
set -euo pipefail

python=${PYTHON:-python3}
torch=${TORCH:?name the torch to build against, as in TORCH=torch==2.13.0}
other_torch=${OTHER_TORCH:-torch==2.14.1}
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
[ $# -gt 0 ] || set -- wheel sdist git other-torch
for check; do
  case $check in
    wheel | sdist | git | other-torch | released-wheel) ;;
    *) echo "unknown check '$check': choose from wheel, sdist, git, other-torch and released-wheel" >&2 && exit 2 ;;
  esac
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE # pip skips byte-compiling below, so Python must cache its own.
git clone --quiet "$repository" "$scratch/source"
# The examples and tests run from a copy that has no package to shadow the installed one.
cp -r "$scratch/source" "$scratch/user"
rm -r "$scratch/user/torch_lrn_bn"
cd "$scratch/user"

new_environment() {
  rm -rf "$scratch/environment"
  "$python" -m venv "$scratch/environment"
  bin=$scratch/environment/bin
  pip_install 'pip>=25.1'
}

pip_install() { "$bin/python" -m pip install --quiet --no-compile "$@"; }

# `build` makes the wheel from the sdist, which shows that the sdist is complete.
build_distributions() {
  [ ! -d "$scratch/dist" ] || return 0
  new_environment
  pip_install --group build build "$torch"
  PATH=$bin:$PATH "$bin/python" -m build --quiet --no-isolation --outdir "$scratch/dist" ../source
}

run_demo() {
  PATH=$bin "$bin/python" -m torch_lrn_bn | tee "$scratch/status.txt"
  pip_install --group examples
  PATH=$bin "$bin/python" examples/train_classifier.py | tee "$scratch/demo.txt"
  grep -Eq '^torch_lrn_bn +held-out accuracy (9[789]|100)\.' "$scratch/demo.txt"
}

# Under a CUDA build of torch.
has_cuda_kernels() {
  grep -Eq '^CUDA kernels: +(available|built|not available: torch .* is not a CUDA build)' "$scratch/status.txt"
}

check_released_wheel() {
  for each in $other_torch; do
    new_environment
    pip_install --only-binary :all: "$each" "$repository"/dist/*manylinux*.whl
    run_demo
    has_cuda_kernels
  done
}

check_wheel() {
  build_distributions
  new_environment
  pip_install "$torch" "$scratch"/dist/*.whl
  run_demo
}

check_sdist() {
  build_distributions
  new_environment
  pip_install --group build "$torch"
  PATH=$bin:$PATH pip_install --no-build-isolation "$scratch"/dist/*.tar.gz
  run_demo
}

check_git() {
  new_environment
  pip_install "git+file://$scratch/source"
  run_demo
  has_cuda_kernels
}

check_other_torch() {
  build_distributions
  for each in $other_torch; do
    new_environment
    pip_install --group build --group test "$each" "$scratch"/dist/*.whl
    "$bin/python" -m torch_lrn_bn
    PATH=$bin:$PATH OMP_WAIT_POLICY=PASSIVE "$bin/python" -m pytest -q -n 2 --dist loadfile
  done
}

for check; do
  echo "== $check"
  "check_${check//-/_}"
done
echo "== passed: $*"
