"""Builds, tests, sanitizes and times the CUDA kernels, with this Python and no network."""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
STAGES = ("build", "tests", "sanitizer", "benchmark")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SECONDS_TO_REPORT = 10  # for an interrupted pytest
HEADLINE_LINES = 80
ROW = re.compile(r"  \S.* \d+\.\d{3}")
# Memory checks must see torch's kernels too, as those write the inputs.
SANITIZER_TOOLS = {
    "memcheck": ["--report-api-errors", "no"],
    "initcheck": [],
    "racecheck": ["--kernel-name", "kns=lrn_bn"],
    "synccheck": ["--kernel-name", "kns=lrn_bn"],
}


@dataclass
class Job:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    shared_log: str | None = None  # where its own log goes when it has ended


def build_job(rehearse):
    # --force leaves it to ninja to tell what is stale.
    command = [sys.executable, "setup.py", "egg_info", "build_ext", "--inplace", "--force"]
    required = not rehearse or torch.version.cuda is not None
    return Job("build", command, {"TORCH_LRN_BN_REQUIRE_CUDA": "1"} if required else {})


def tests_job(rehearse, expression=""):
    if rehearse:
        paths = ["tests/cuda/test_cuda_offsets.py", "tests/cuda/test_cuda_models.py"]
        return Job("tests", [*PYTEST, "-m", "emulation", "-k", expression, *paths])
    workers = ["-n", str(min(8, os.cpu_count() or 1)), "--dist", "loadfile"]
    parallel = workers if importlib.util.find_spec("xdist") else []
    # Only files with GPU tests, as others may import what this Python does not have.
    uses_gpu = re.compile(r"def test\w+\([^)]*\bdevice\b|mark\.cuda")
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    paths = [str(path.relative_to(ROOT)) for path in files if uses_gpu.search(path.read_text())]
    return Job("tests", [*PYTEST, *parallel, "-m", "cuda and not slow", "-k", expression, *paths])


def sanitizer_jobs(rehearse):
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    small = "not large and not float64 and (bfloat16 or not float16)"
    cases = [*PYTEST, "tests/kernels/test_cuda_paths.py", "-k", small]
    if rehearse:
        return [Job("sanitizer-cases", [*cases, "-m", "emulation", "--collect-only"])]
    # By default it gives up on a Python that takes ten seconds to reach its first CUDA call.
    command = [sanitizer or "compute-sanitizer", "--launch-timeout", "0", "--error-exitcode", "1"]
    # Otherwise an overrun lands unnoticed in the rest of a cached block.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [
        Job(
            tool,
            [*command, "--tool", tool, *options, *cases, "-m", "cuda"],
            environment,
            "sanitizer",
        )
        for tool, options in SANITIZER_TOOLS.items()
    ]


def benchmark_job(rehearse, arguments=""):
    flags = shlex.split(arguments) + (["--rehearse"] if rehearse else [])
    return Job("benchmark", [sys.executable, "-m", "benchmarks.gpu", *flags])


def run(job, logs, seconds):
    """Returns how the job ended. Its output goes to a file in `logs`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"}
    with (logs / f"{job.name}.log").open("w") as log:
        try:
            process = subprocess.Popen(
                job.command,
                cwd=ROOT,
                env=environment | job.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=log)
            return "could not start"
        try:
            return "ok" if process.wait(max(seconds, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers and compilers too
            process.wait()


def excerpt(name, outcome, lines):
    """What a reader needs first of a job's log."""
    if name == "benchmark":
        return lines[:HEADLINE_LINES] + (
            lines[HEADLINE_LINES:][-10:] if outcome == "FAILED" else []
        )
    if outcome == "ok":
        return lines[-1:]
    causes = re.compile(r"\berror\b ?:|\berror #|undefined reference|^(FAILED|ERROR) |^=+ \w.* at ")
    return [line for line in lines if causes.search(line)][:12] + lines[-4:]


class Summary:
    """Kept up to date in summary.txt, so that a run that is killed leaves one."""

    def __init__(self, logs):
        self.path, self.outcomes, self.parts = logs / "summary.txt", {}, []
        self._lock = threading.Lock()

    def add(self, name, outcome, seconds, lines):
        heading = f"== {name}: {outcome} after {seconds:.0f} s"
        part = "\n".join([heading, *(line[:160] for line in excerpt(name, outcome, lines))])
        with self._lock:
            self.outcomes[name] = outcome
            self.parts.append(part)
            print(part, flush=True)
            self.path.write_text("\n".join([self.verdict(), *self.parts, ""]))

    def verdict(self):
        return ", ".join(f"{name}: {outcome}" for name, outcome in self.outcomes.items())


def run_together(jobs, logs, seconds, summary):
    def run_and_report(job):
        started = time.monotonic()
        outcome = run(job, logs, seconds)
        lines = (logs / f"{job.name}.log").read_text(errors="replace").splitlines()
        if (job.name, outcome) == ("benchmark", "out of time") and not any(map(ROW.match, lines)):
            outcome = "out of time before its first row"
        summary.add(job.name, outcome, time.monotonic() - started, lines)

    # In a shell's background it is ignored, and jobs that inherit that cannot be asked to report.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        list(pool.map(run_and_report, jobs))
    for name in {job.shared_log for job in jobs} - {None}:
        parts = [logs / f"{job.name}.log" for job in jobs if job.shared_log == name]
        texts = [f"== {part.stem}\n{part.read_text(errors='replace')}" for part in parts]
        (logs / f"{name}.log").write_text("".join(texts))
        for part in parts:
            part.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="for pytest's -k")
    parser.add_argument(
        "--benchmark", default="", metavar="FLAGS", help="as in --benchmark='--suites lrn'"
    )
    parser.add_argument("--seconds", type=float, default=470, help="the limit for the whole run")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="run what can run without a GPU")
    options = parser.parse_args()
    rehearse, logs = options.rehearse, options.logs
    if not rehearse and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} of {sys.executable} sees no GPU. Try --rehearse.")
    logs.mkdir(parents=True, exist_ok=True)
    deadline, summary = time.monotonic() + options.seconds - SECONDS_TO_REPORT, Summary(logs)

    def stage(jobs_by_stage, share=1.0):
        jobs = [job for name, jobs in jobs_by_stage.items() if name in options.only for job in jobs]
        run_together(jobs, logs, share * (deadline - time.monotonic()), summary)

    stage({"build": [build_job(rehearse)]})
    if summary.outcomes.get("build", "ok") == "ok":
        tests = tests_job(rehearse, options.tests)
        checks = {"tests": [tests], "sanitizer": sanitizer_jobs(rehearse)}
        stage(checks, share=0.55 if "benchmark" in options.only else 1.0)
        stage({"benchmark": [benchmark_job(rehearse, options.benchmark)]})  # with the GPU to itself
    print(f"{summary.verdict()}\nLogs are in {logs}")
    # The benchmark's rows come most important first, and need not all fit.
    failures = set(summary.outcomes.items()) - {("benchmark", "out of time")}
    sys.exit(any(outcome != "ok" for _, outcome in failures))


if __name__ == "__main__":
    main()
