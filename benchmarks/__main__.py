"""Times forward + backward on the CPU against other implementations and the memory floor."""

import argparse
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

import torch

import torch_lrn_bn

from .cpu import phases, report, suites
from .cpu.onednn_peer import OneDnnPeer
from .cpu.tensorflow_peer import TensorFlowPeer
from .cpu.timing import interleave

HEADLINE = ["lrn", "bn-relu"]
PHASES, MODELS = "phases", "models"


def parse_arguments() -> argparse.Namespace:
    known = [*suites.SUITES, PHASES, MODELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        default=[*HEADLINE, PHASES],
        help=f"any of {', '.join(known)} (which needs torchvision), or `layers` for all the others;"
        f" default: {' '.join(HEADLINE)} {PHASES}",
    )
    parser.add_argument("--rounds", type=int, default=7, help="bursts of each contender")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--tensorflow",
        metavar="PYTHON",
        default=sys.executable if importlib.util.find_spec("tensorflow") else None,
        help="a Python that has tensorflow-cpu; default: this one, if it does",
    )
    parser.add_argument("--chart", type=Path, help="draw the default suites to this image file")
    arguments = parser.parse_args()
    if arguments.suites == ["layers"]:
        arguments.suites = list(suites.SUITES)
    if unknown := [name for name in arguments.suites if name not in known]:
        parser.error(f"unknown suite {unknown[0]}; choose from {', '.join(known)}")
    if arguments.chart and not set(HEADLINE) <= set(arguments.suites):
        parser.error(f"--chart needs the suites {' and '.join(HEADLINE)}")
    return arguments


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    allocator = "warm" if os.environ.get("MALLOC_MMAP_MAX_") == "0" else "default"
    return (
        f"{model[1] if model else platform.machine()}, {torch_lrn_bn.get_instruction_set()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}, {allocator} allocator"
    )


def find_onednn() -> OneDnnPeer | None:
    try:
        peer = OneDnnPeer()
    except OSError as error:
        print(f"oneDNN is left out: {error}")
        return None
    print(f"oneDNN {peer.version}")
    return peer


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    print(describe_machine())
    tensorflow = None
    if arguments.tensorflow:
        tensorflow = TensorFlowPeer(arguments.tensorflow, torch.get_num_threads())
    peers = suites.Peers(not arguments.no_compile, tensorflow, find_onednn())
    headline = {}
    for name in arguments.suites:
        if name == PHASES:
            report.print_table(phases.TITLE, phases.rows(arguments.rounds), phases.ratios)
            continue
        if name == MODELS:
            from .cpu import models

            title = f"A training step after convert, batch {models.BATCH}"
            report.print_table(title, models.rows(arguments.rounds))
            continue
        suite = suites.SUITES[name]
        rows = (
            (label, report.best_of_tensorflow(interleave(timers, arguments.rounds)))
            for label, timers in suite(peers)
        )
        measured = report.print_table(str(suite.__doc__), rows)
        if name in HEADLINE:
            headline[str(suite.__doc__)] = measured
    if tensorflow:
        tensorflow.close()
    if arguments.chart:
        from .cpu import chart

        caption = f"Forward + backward, geometric means. {describe_machine()}"
        chart.draw(headline, caption, arguments.chart)


if __name__ == "__main__":
    main()
