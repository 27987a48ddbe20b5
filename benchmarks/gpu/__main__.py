"""Times the CUDA kernels against eager PyTorch, torch.compile and a device copy."""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from . import layers, models
from .bench import LAYOUTS, Bench, Row, Setting, print_table

DTYPES = ["bfloat16", "float16", "float32"]  # eager batch norm uses cuDNN for the last two only

COMPARE = "compare"


class Suite(NamedTuple):
    title: str
    rows: Callable[[Bench, Setting], Iterator[tuple[str, Row]]]
    has_means: bool = True


def suites(names: Sequence[str]) -> dict[str, Suite]:
    """The most important first. `compare` comes second, before any peer is compiled."""
    norms, steps = layers.batch_norm_rows, partial(models.rows, names=names)
    groups = layers.group_norm_rows
    return {
        "kernels": Suite("Each kernel of a step", layers.kernel_rows, has_means=False),
        "bn-add-relu": Suite(
            "BN + add + ReLU. Target in 16-bit channels_last: 1.3 x eager; 1.0 at batch 32",
            partial(norms, activation="relu", adds=True),
        ),
        "models": Suite(
            "A training step. Target: ResNet-50 through the backend no slower than stock",
            partial(steps, routes=models.ROUTES),
            has_means=False,
        ),
        "lrn": Suite("LRN, size 5. Target: 0.8 of copy", layers.lrn_rows),
        "bn-relu": Suite("BN + ReLU", partial(norms, activation="relu", adds=False)),
        "bn-silu": Suite("BN + SiLU", partial(norms, activation="silu", adds=False)),
        "gn-silu": Suite("Group norm + SiLU", partial(groups, activation="silu")),
        "in-leaky-relu": Suite(
            "Instance norm + leaky ReLU", partial(groups, activation="leaky_relu")
        ),
        "in-prelu": Suite("Instance norm + PReLU", partial(groups, activation="prelu")),
        "over-channels": Suite("Layer norm + GELU, RMS norm + SiLU, GRN", layers.channel_norm_rows),
        "models-inductor": Suite(
            "A training step with Inductor",
            partial(steps, routes=models.INDUCTOR_ROUTES),
            has_means=False,
        ),
    }


def parse_arguments() -> argparse.Namespace:
    known = list(suites([]))
    known.insert(1, COMPARE)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=known, default=known)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--batches", nargs="+", type=int, default=[256, 32])
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--rehearse", action="store_true", help="tiny tensors, on the CPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return options


def main() -> None:
    options = parse_arguments()
    bench = Bench("cpu" if options.rehearse else "cuda", not options.no_compile)
    card = torch.cuda.get_device_name() if bench.on_gpu else "Rehearsal: the figures mean nothing"
    print(f"{card}; torch {torch.__version__}; a copy moves {bench.copy_bandwidth / 1e9:.0f} GB/s")
    formats = list(itertools.product(options.dtypes, options.layouts))
    # Every suite gets the first format before any gets the second. Inductor takes minutes a model.
    runs = [(each, name) for each in formats for name in options.suites if "inductor" not in name]
    if "models-inductor" in options.suites and bench.compiles:
        runs.append((formats[0], "models-inductor"))
    for (dtype, layout), name in runs:
        if name in ("models", COMPARE) and (dtype, layout) != formats[0]:
            continue
        if name == COMPARE:
            setting = Setting(getattr(torch, dtype), layout, min(options.batches))
            print(f"\nResNet-50\n{models.comparison(bench, setting)}", flush=True)
            continue
        suite = suites(options.models)[name]
        print(f"\n{suite.title}")
        for batch in options.batches:
            setting = Setting(getattr(torch, dtype), layout, batch)
            print_table(str(setting), suite.rows(bench, setting), suite.has_means)


if __name__ == "__main__":
    main()
