"""Builds the CUDA sources for the host, and sends CPU tensors to them.

There are two builds, as their instrumentation does not mix. The traced one checks for races
and alignment, and reports through the launch's error. The sanitized one runs under ASan and UBSan
in a process that has `sanitizer_environment()`.
"""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from torch_lrn_bn._native import cpu

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "emulation"
SOURCES = ROOT / "csrc"
ORDERS = ("shuffled", "ascending", "descending")

_COMPILER = "g++"
_FLAGS = (
    "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -ffp-contract=off "
    "-Wall -Werror=switch -Wno-unknown-pragmas"
)
# Stack checks are left to UBSan, as ASan cannot follow the fibers' stacks.
_ASAN = "-fsanitize=address --param asan-stack=0"
_KERNEL_FLAGS = {
    "traced": "-O1 -fsanitize=thread,alignment --param tsan-instrument-func-entry-exit=0",
    "sanitized": f"-Og -g1 {_ASAN} -fsanitize=undefined -fno-sanitize-recover=all",
}
_RUNTIME_FLAGS = {"traced": "-O2", "sanitized": f"-O2 {_ASAN}"}
_LINK_FLAGS = {"traced": "-Wl,--no-undefined", "sanitized": "-fsanitize=address,undefined"}


def unavailable_reason():
    if platform.system() != "Linux" or shutil.which(_COMPILER) is None:
        return "the CUDA emulation needs Linux and g++"
    return None


def run_ninja(directory, rules):
    """Brings `directory` up to date. `rules` maps each output to its inputs and its command."""
    directory.mkdir(parents=True, exist_ok=True)
    lines = ["rule run", "  command = $command_line", "  depfile = $out.d", "  deps = gcc"]
    for output, (inputs, command) in rules.items():
        escaped = " ".join(str(path).replace(" ", "$ ") for path in inputs)
        lines += [f"build {output}: run {escaped}", f"  command_line = {command}"]
    ninja = shutil.which("ninja", path=Path(sys.executable).parent) or "ninja"
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with FileLock(directory / "lock"):
        (directory / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = str(len(os.sched_getaffinity(0)))
        done = subprocess.run(
            [ninja, "-j", jobs], cwd=directory, env=environment, capture_output=True, text=True
        )
    if done.returncode != 0:
        raise RuntimeError(f"the build in {directory} failed:\n{done.stdout}{done.stderr}")


def _compile_rule(source, flags):
    # A header in a copy of csrc/cuda is preferred to the real one.
    headers = [HERE / "include", source.parents[1], SOURCES]
    paths = shlex.join([*(f"-I{path}" for path in headers), "-x", "c++", str(source)])
    target = f"{source.stem}.o"
    return {target: ([source], f"{_COMPILER} {_FLAGS} {flags} -MMD -MF {target}.d -c {paths}")}


def _link(directory, variant, rules, built_objects=()):
    objects = [*rules, *map(str, built_objects)]
    link = f"{_COMPILER} -shared {shlex.join(objects)} {_LINK_FLAGS[variant]} -o kernels.so"
    run_ninja(directory, {**rules, "kernels.so": (objects, link)})
    return directory / "kernels.so"


def _all_rules(variant):
    rules = {}
    for source in sorted(SOURCES.glob("cuda/*.cu")):
        rules |= _compile_rule(source, _KERNEL_FLAGS[variant])
    for source in [SOURCES / "core" / "kernels.cpp", *sorted(HERE.glob("runtime/*.cpp"))]:
        rules |= _compile_rule(source, _RUNTIME_FLAGS[variant])
    return rules


@functools.cache
def build(variant):
    """The path of a library with every kernel."""
    return _link(BUILD / variant, variant, _all_rules(variant))


def build_with(variant, source, directory):
    """The same with one more source file, which replaces any of the same name."""
    rules = _compile_rule(source, _KERNEL_FLAGS[variant])
    others = [build(variant).parent / name for name in _all_rules(variant) if name not in rules]
    return _link(directory, variant, rules, others)


def sanitizer_environment():
    """For a process whose `emulate()` uses the sanitized build, with red zones around tensors."""
    libraries = [
        subprocess.check_output([_COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(Path(cpu.__file__).parents[2])]),
        # New memory is filled with NaN, which shows up scratch or outputs that nothing wrote.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:allocator_may_return_null=1:"
        "malloc_fill_byte=255:max_malloc_fill_size=100000000",
    }


@contextlib.contextmanager
def emulate(order="shuffled", path=None, multiprocessors=132):
    """Runs the ops' CUDA kernels on CPU tensors, with blocks and threads in the given order."""
    variant = "sanitized" if "libasan" in os.environ.get("LD_PRELOAD", "") else "traced"
    library = ctypes.CDLL(str(path or build(variant)))
    library.emulation_set_order(ORDERS.index(order))
    library.emulation_set_device(multiprocessors, False)
    before = cpu.get_instruction_set()
    cpu.use_cpu_kernels(library, "emulation")
    try:
        yield library
    finally:
        cpu.set_instruction_set(before)
