"""Times forward + backward on the CPU against other implementations and the memory floor."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import torch

import torch_lrn_bn
from torch_lrn_bn._compare.machine import processor

from .cpu import phases, report, suites
from .cpu.onednn_peer import OneDnnPeer
from .cpu.tensorflow_peer import TensorFlowPeer
from .cpu.timing import interleave, interleave_finely

HEADLINE = ["lrn", "bn-relu"]
PHASES = "phases"
OF_MODELS = [
    "models",
    "models-inductor",
    "models-inference",
    "memory",
    "budgets",
    "planning",
    "curves",
]


def parse_arguments() -> argparse.Namespace:
    known = [*suites.SUITES, PHASES, *OF_MODELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        default=[*HEADLINE, PHASES],
        help=f"any of {', '.join(known)} (the last seven need `make bench-models`), or `layers`;"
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
    parser.add_argument("--chart", type=Path, help="draw the default suites, or `curves`, to here")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="only these architectures")
    layouts = ["NCHW", "channels_last"]
    parser.add_argument(
        "--layouts", nargs="+", choices=layouts, default=layouts[:1], help="of models"
    )
    arguments = parser.parse_args()
    if arguments.suites == ["layers"]:
        arguments.suites = list(suites.SUITES)
    if unknown := [name for name in arguments.suites if name not in known]:
        parser.error(f"unknown suite {unknown[0]}; choose from {', '.join(known)}")
    if (
        arguments.chart
        and arguments.suites != ["curves"]
        and not set(HEADLINE) <= set(arguments.suites)
    ):
        parser.error(f"--chart needs the suites {' and '.join(HEADLINE)}, or curves")
    return arguments


def describe_machine() -> str:
    allocator = "warm" if os.environ.get("MALLOC_MMAP_MAX_") == "0" else "default"
    return (
        f"{processor()}, {torch_lrn_bn.get_instruction_set()}, "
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


def run_on_models(name: str, arguments: argparse.Namespace) -> None:
    from .cpu import chart, memory, models

    names, rounds = arguments.models, arguments.rounds
    if name == "budgets":
        memory.print_budgets(names or memory.MODELS)
    elif name == "planning":
        memory.print_planning(names or memory.DRAWN[:1], rounds)
    elif name == "memory":
        table = ((model, memory.rows_of(model, rounds)) for model in names or memory.MODELS)
        models.print_table(memory.TITLE, table)
    elif name == "curves":
        curves = {}
        for model in names or memory.DRAWN:
            curves[model] = memory.curves_of(model, rounds, not arguments.no_compile)
            models.print_table(memory.CURVES, [(model, curves[model])])
        if arguments.chart:
            chart.draw_memory(curves, describe_machine(), arguments.chart)
    else:
        suite = models.SUITES[name]
        if arguments.no_compile:
            suite = suite._replace(routes=[r for r in suite.routes if r is not models.INDUCTOR])
        rows = models.rows(suite, names or models.MODELS, arguments.layouts, rounds)
        models.print_table(suite.title, rows)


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
        if name in OF_MODELS:
            run_on_models(name, arguments)
            continue
        suite = suites.SUITES[name]
        measure = interleave_finely if suite is suites.host else interleave
        rows = (
            (label, report.best_of_tensorflow(measure(timers, arguments.rounds)))
            for label, timers in suite(peers)
        )
        measured = report.print_table(str(suite.__doc__), rows)
        if name in HEADLINE:
            headline[str(suite.__doc__)] = measured
    if tensorflow:
        tensorflow.close()
    if arguments.chart and headline:
        from .cpu import chart

        caption = f"Forward + backward, {chart.DRAWN}, geometric means.\n{describe_machine()}"
        chart.draw(headline, caption, arguments.chart)


if __name__ == "__main__":
    main()
