"""The emulation behaves as CUDA does, and catches what it claims to."""

import ctypes
import shutil
import subprocess
import sys

import pytest
import torch
from emulation import emulator

pytestmark = pytest.mark.emulation
ops = torch.ops.torch_lrn_bn


def launch(name, order="shuffled", blocks=(2, 1), threads=64, shared_bytes=256):
    """Runs a kernel of faults.cu. Returns the emulation's complaint and the kernel's output."""
    path = emulator.build_with("traced", emulator.HERE / "faults.cu", emulator.BUILD / "faults")
    out = (ctypes.c_int * 64)()
    with emulator.emulate(order, path) as library:
        library.launch_by_name.restype = ctypes.c_char_p
        sizes = map(ctypes.c_uint, (*blocks, threads, shared_bytes))
        return library.launch_by_name(name.encode(), *sizes, out).decode(), list(out)


def mutant(variant, source, edited, old, new):
    """A library in which `source` is compiled from a copy of the tree with one fault in it."""
    directory = emulator.BUILD / f"mutant-{variant}-{edited}"
    original = emulator.SOURCES / "cuda" / edited
    assert original.read_text().count(old) == 1
    # Times are copied too, so that nothing is rebuilt until the real sources change.
    copy = shutil.copytree(emulator.SOURCES / "cuda", directory / "cuda", dirs_exist_ok=True)
    (copy / edited).write_text(original.read_text().replace(old, new))
    shutil.copystat(original, copy / edited)
    return emulator.build_with(variant, copy / source, directory)


def test_shuffles_and_votes():
    def source(thread, lane):
        return thread - thread % 32 + lane if 0 <= lane < 32 else thread

    shuffled = [
        source(me, me % 32 - 1) * 10000 + source(me, me % 32 + 2) * 100 + (me ^ 4)
        for me in range(64)
    ]
    assert launch("shuffles", blocks=(1, 1)) == ("", shuffled)
    assert launch("votes", blocks=(1, 1)) == ("", [701] * 32 + [10] * 32)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        ("barrier_after_return", "not all threads reach the barrier"),
        ("two_barriers", "not all threads reach the barrier"),
        ("partial_shuffle", "not all threads reach the shuffle or vote"),
        ("partial_vote", "not all threads reach the shuffle or vote"),
        ("shuffle_from_outside_the_mask", "a lane outside the mask"),
        ("read_what_another_block_wrote", "read before it is written"),
        ("overwrite_while_others_read", "no barrier between"),
        ("overrun_shared_memory", "overrun"),
        ("threads_write_one_word", "in no fixed order"),
        ("read_another_blocks_output", "in no fixed order"),
    ],
)
def test_faults_are_caught_in_any_order(kernel, complaint):
    for order in emulator.ORDERS:
        assert complaint in launch(kernel, order)[0]


@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [
        ({"blocks": (0, 1)}, "an empty launch"),
        ({"blocks": (2**31, 1)}, "too many blocks"),
        ({"blocks": (1, 65536)}, "too many blocks"),
        ({"threads": 1025}, "too many threads"),
        ({"shared_bytes": 48 * 1024 + 1}, "too much shared memory"),
    ],
)
def test_launch_limits(sizes, complaint):
    assert complaint in launch("last_block_wins", **sizes)[0]


@pytest.mark.parametrize("kernel", ["last_thread_wins", "last_block_wins"])
def test_a_race_shows_as_a_result_that_depends_on_the_order(kernel):
    winners = {launch(kernel, order, blocks=(64, 1))[1][0] for order in emulator.ORDERS}
    assert len(winners) == len(emulator.ORDERS)


@pytest.mark.slow
def test_a_removed_barrier_is_caught():
    library = mutant("traced", "batch_norm.cu", "plane_walk.cuh", "__syncthreads();", "")
    for order in emulator.ORDERS:
        with emulator.emulate(order, library), pytest.raises(RuntimeError, match="shared memory"):
            ops.fused_batch_norm(torch.randn(4, 2, 1000), None, None, channel_dim=1)


@pytest.mark.slow
def test_a_misaligned_load_is_caught():
    library = mutant("traced", "relu.cu", "pack.cuh", "(is_aligned(data) && ...)", "true")
    x = torch.randn(65)
    with emulator.emulate(path=library):
        assert torch.equal(ops.relu(x), x.relu())
        with pytest.raises(RuntimeError, match=r"misaligned access .*pack\.cuh"):
            ops.relu(x[1:])


@pytest.mark.slow
def test_an_off_by_one_is_caught():
    """This one only reads one element too many, and gives the right result."""
    library = mutant(
        "sanitized", "relu.cu", "pack.cuh", "size - kPackSize<T>", "size - kPackSize<T> + 1"
    )
    program = (
        "import sys, torch; from emulation import emulator\n"
        "with emulator.emulate(path=sys.argv[1]):\n"
        "    torch.ops.torch_lrn_bn.relu(torch.ones(64)); print('in bounds', flush=True)\n"
        "    torch.ops.torch_lrn_bn.relu(torch.ones(63))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, library],
        env=emulator.sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert done.stdout == "in bounds\n"
    assert "AddressSanitizer" in done.stderr
    assert "READ of size 16" in done.stderr
