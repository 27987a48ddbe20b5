#!/usr/bin/env bash
# Cross-compiles the portable kernels and checks them under qemu-user.
# On Debian: apt-get install g++-aarch64-linux-gnu qemu-user
set -euo pipefail
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
compile="aarch64-linux-gnu-g++ -std=c++17 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno"
$compile -Wall -Icsrc -fPIC -shared csrc/core/*.cpp csrc/cpu/*.cpp -o "$out/kernels.so"
$compile -Icsrc tests/stress/guarded_kernels.cpp -ldl -o "$out/check"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/check" "$out/kernels.so"
