import subprocess
import sys

import pytest
from emulation import emulator

pytestmark = [pytest.mark.emulation, pytest.mark.slow]


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(["kernels/test_cuda_paths.py", "-k", "not large"], id="paths"),
        pytest.param(
            ["kernels", "distributed/test_sync_phases.py"], id="all", marks=pytest.mark.slow
        ),
    ],
)
def test_kernels_under_asan_and_ubsan(selection):
    emulator.build("sanitized")
    # A sanitizer ends the process, and would take a report that pytest had captured with it.
    options = [
        "-q",
        "-x",
        "--capture=sys",
        "-p",
        "no:cacheprovider",
        "-m",
        "emulation and not slow",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *selection],
        cwd=emulator.HERE.parent,
        env=emulator.sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout
