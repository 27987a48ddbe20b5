"""Runs as much of the GPU check as needs no GPU, so that it does not fail on a typo later."""

import subprocess
import sys

import gpu_check
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux only")


@pytest.mark.emulation
def test_a_rehearsal_passes(tmp_path):
    stages = ["--only", "tests", "sanitizer", "benchmark", "--tests", "not models"]
    rows = "--benchmark=--dtypes bfloat16 --batches 2 --models resnet50 --no-compile"
    command = [sys.executable, gpu_check.__file__, "--rehearse", "--logs", tmp_path, *stages, rows]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdict, *rest = (tmp_path / "summary.txt").read_text().splitlines()
    assert set(verdict.split(", ")) == {"tests: ok", "sanitizer-cases: ok", "benchmark: ok"}
    for text in "Rehearsal", "BN + add + ReLU", "resnet50: backend + save_memory":
        assert any(text in line for line in rest)
    log = (tmp_path / "benchmark.log").read_text()
    assert log.count("geometric mean") == 8 * 2
    assert log.index("Each kernel") < log.index("first call") < log.index("BN + add + ReLU")


def test_the_real_jobs_find_the_gpu_tests():
    command = gpu_check.tests_job(rehearse=False).command
    assert "tests/cuda/test_cuda_execution.py" in command
    assert "tests/cuda/test_cuda_models.py" in command
    assert "tests/autograd/test_gradcheck.py" in command
    assert "tests/cuda/test_nvcc_output.py" not in command
    for job in (jobs := gpu_check.sanitizer_jobs(rehearse=False)):
        assert f"--launch-timeout 0 --error-exitcode 1 --tool {job.name}" in " ".join(job.command)
    assert [job.name for job in jobs] == ["memcheck", "initcheck", "racecheck", "synccheck"]


def run_commands(logs, commands, seconds):
    summary = gpu_check.Summary(logs)
    jobs = [gpu_check.Job(name, command) for name, command in commands.items()]
    gpu_check.run_together(jobs, logs, seconds, summary)
    return [summary.outcomes[name] for name in commands], summary.path.read_text()


def test_a_job_that_fails_hangs_or_is_missing_does_not_stop_the_others(tmp_path):
    commands = {
        "passes": ["true"],
        "fails": ["false"],
        "hangs": ["sh", "-c", "trap 'echo what it had so far' INT; sleep 600"],
        "missing": [str(tmp_path / "nothing")],
    }
    outcomes, summary = run_commands(tmp_path, commands, seconds=2)
    assert outcomes == ["ok", "FAILED", "out of time", "could not start"]
    assert "what it had so far" in summary


@pytest.mark.parametrize(
    ("line", "outcome"),
    [("  32x64x56x56  0.125", "out of time"), ("A card", "out of time before its first row")],
)
def test_a_benchmark_that_is_cut_short_must_have_a_row(tmp_path, line, outcome):
    command = ["sh", "-c", f"echo '{line}'; sleep 600"]
    assert run_commands(tmp_path, {"benchmark": command}, seconds=1)[0] == [outcome]


def test_the_sanitizers_leave_one_log(tmp_path):
    jobs = gpu_check.sanitizer_jobs(rehearse=False)
    for job in jobs:
        job.command = ["echo", f"{job.name} ran"]
    gpu_check.run_together(jobs, tmp_path, 60, gpu_check.Summary(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == {"summary.txt", "sanitizer.log"}
    assert (tmp_path / "sanitizer.log").read_text().count(" ran\n") == 4


def test_a_failed_build_shows_the_compilers_error(tmp_path):
    script = "echo 'lrn.cu(7): error: expected a ;'; seq 200; false"
    assert "expected a ;" in run_commands(tmp_path, {"build": ["sh", "-c", script]}, 60)[1]
