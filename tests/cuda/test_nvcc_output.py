"""What nvcc makes of the kernels. This needs no GPU."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from emulation import emulator

from build_support import cuda_toolkit

DIRECTORY = emulator.ROOT / "build" / "nvcc"
SOURCES = sorted(emulator.SOURCES.glob("cuda/*.cu"))
# Where NVIDIA's packages put cuobjdump and nvdisasm.
TOOLS = list(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin"))
# Each with a C++ standard: torch builds with 17 before 2.13, and with 20 from then on.
ARCHITECTURES = {"80": "c++17", "90": "c++20"}
NORM_KERNELS = ("sweep_kernel", "both_sweeps_kernel", "whole_groups_kernel")
FEWER_LOADS = (
    "relu_kernel",
    "lrn_rows_kernel",
    "pixel_output_kernel",
    "pixel_grad_kernel",
    "small_planes_kernel",
)
# Bytes in a load, where a main loop does not have 16. See "Kernels" in docs/contributing/cuda.md.
NARROWER = {
    r"lrn_columns_kernel<\w+, 1,|lrn_general_kernel|finish_kernel|running_stats_kernel": None,
    r"groups_kernel|parameter_grads_kernel|checksum_kernel": None,
    r"pixel_\w+_kernel<.*Holding[12]": None,
}


@pytest.fixture(scope="module", params=[pytest.param("80", marks=pytest.mark.slow), "90"])
def compiled(request):
    """The PTX of all sources, the assembler's report on it, and the folder of its output."""
    try:
        nvcc = cuda_toolkit.find_toolkit().nvcc
    except cuda_toolkit.NoCuda as reason:
        pytest.skip(str(reason))
    directory, rules = DIRECTORY / request.param, {}
    for source in SOURCES:
        name = source.stem
        flags = [*cuda_toolkit.NVCC_FLAGS, f"-arch=sm_{request.param}", "-Werror=all-warnings"]
        flags += [f"-std={ARCHITECTURES[request.param]}", f"-I{emulator.SOURCES}"]
        flags += ["-MMD", "-MF", f"{name}.ptx.d"]
        to_ptx = shlex.join([str(nvcc), *flags, "-ptx", str(source)])
        assemble = shlex.join([str(nvcc), f"-arch=sm_{request.param}", "-cubin", "-Xptxas=-v"])
        report = f"{assemble} {name}.ptx 2> {name}.txt || (cat {name}.txt; false)"
        rules[f"{name}.ptx"] = ([source], f"{to_ptx} && ({report})")
    emulator.run_ninja(directory, rules)

    def read(suffix):
        text = "".join(
            (directory / source.name).with_suffix(suffix).read_text() for source in SOURCES
        )
        return demangled(text)

    return read(".ptx"), read(".txt"), directory


def demangled(text):
    text = subprocess.check_output(["c++filt"], input=text, text=True)
    text = re.sub(r"lrn_bn::|cuda::|\(anonymous namespace\)::|\bvoid ", "", text)
    return text.replace("(Holding)", "Holding")  # so that a name ends at its first bracket


def branches_for_each_element(cubin):
    """The kernels in which 8 values a pack take more branches than 4 do.

    A branch for each value, in any one activation, adds at least 16: 4 in each of 4 packs.
    """
    path = os.pathsep.join([*map(str, TOOLS), os.environ["PATH"]])
    listing = subprocess.check_output(["cuobjdump", "-sass", cubin], env={"PATH": path}, text=True)
    counts = {
        body.split("(")[0]: len(re.findall(r"\bBSSY\b", body))
        for body in demangled(listing).split("Function : ")[1:]
    }
    narrow = [name for name in counts if re.match(f"({'|'.join(NORM_KERNELS)})<B?Float16", name)]
    assert len(narrow) in (8, 12)
    return [n for n in narrow if counts[n] >= counts[re.sub("B?Float16", "float", n)] + 8]


def kernels_in(ptx):
    return {body.split("(")[0]: body for body in ptx.split(".entry ")[1:]}


def load_widths(code):
    loads = re.findall(r"ld\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", code)
    return [int(count or 1) * int(bits) // 8 for count, bits in loads]


def store_widths(code):
    return load_widths(code.replace("ld.", "").replace("st.", "ld."))


def loops_in(body):
    """The code from each label to the last branch back to it."""
    for label in re.finditer(r"^(\$L__\w+):", body, re.MULTILINE):
        end = max(body.rfind(f"bra \t{label[1]};"), body.rfind(f"bra.uni \t{label[1]};"))
        if end > label.end():
            yield body[label.end() : end]


def test_no_kernel_spills_registers_or_keeps_arrays_in_memory(compiled):
    ptx, report, _ = compiled
    frames = dict(re.findall(r"Function properties for (.*?)\(.*\n\s*(.*)", report))
    assert len(kernels_in(ptx)) > 90
    for name in kernels_in(ptx):
        assert frames[name] == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", (
            name
        )


def test_main_loops_load_and_store_16_bytes_at_a_time(compiled):
    checked = set()
    for name, body in kernels_in(compiled[0]).items():
        width = next((width for kind, width in NARROWER.items() if re.match(kind, name)), 16)
        if width is None:
            continue
        family = name.split("<")[0]
        # In a call that widens, x has half the bytes of the others.
        widths = {width, 8} if re.search("Widened|16, float, Shape", name) else {width}
        checked.add(family)
        # The others make one visit a thread.
        code = loops_in(body) if family in (*NORM_KERNELS, "lrn_columns_kernel") else [body]
        if not re.search("(ShiftedSums|Lengths|Products)Pass", name):  # these store nothing
            code = [part for part in code if widths & set(store_widths(part))]
        most_loads = max((sum(w in widths for w in load_widths(p)) for p in code), default=0)
        assert most_loads >= (2 if family in FEWER_LOADS else 4), name
    assert checked == {*NORM_KERNELS, *FEWER_LOADS, "lrn_columns_kernel"}


@pytest.mark.parametrize("source", ["batch_norm", "batch_norm_grad", "table_phases", "group_norm"])
def test_no_activation_branches_for_each_element(compiled, source):
    assert branches_for_each_element(compiled[2] / f"{source}.cubin") == []


@pytest.mark.slow
def test_a_planted_branch_for_each_element_is_caught(tmp_path):
    copy = shutil.copytree(emulator.SOURCES, tmp_path / "csrc")
    header, select = copy / "cuda" / "activation.cuh", "{ return v > high ? high : v; }"
    branch = '{ if (v > high) { asm volatile("bar.warp.sync 1;"); return high; } return v; }'
    assert select in header.read_text()
    header.write_text(header.read_text().replace(select, branch))
    flags = [*cuda_toolkit.NVCC_FLAGS, "-arch=sm_90", "-std=c++20", f"-I{copy}", "-cubin"]
    nvcc, source = cuda_toolkit.find_toolkit().nvcc, copy / "cuda" / "batch_norm.cu"
    subprocess.run([nvcc, *flags, source, "-o", tmp_path / "planted.cubin"], check=True)
    assert branches_for_each_element(tmp_path / "planted.cubin")


def test_no_sum_depends_on_timing(compiled):
    """`bar.red` is a barrier with a vote, and no atomic."""
    assert re.findall(r"(?<!bar\.)\b(?:atom|red)\.\S+", compiled[0]) == []


def test_the_assembler_may_not_fuse_or_flush_what_the_emulation_does_not(compiled):
    """It may fuse any product and sum that name no rounding."""
    assert set(re.findall(r"\b(?:mul|add|sub)(?:\.ftz|\.f32|\.f64)\S*", compiled[0])) == set()
    assert set(re.findall(r"\b(?:mul|add|sub|fma|cvt)\S*\.ftz\S*", compiled[0])) == set()
