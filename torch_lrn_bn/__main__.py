"""With no arguments, prints what a bug report needs."""

import argparse
import os

from ._compare import command
from ._compare.machine import describe_machine


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_lrn_bn", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    command.add_arguments(
        commands.add_parser("compare", help=command.SUMMARY, description=command.SUMMARY)
    )
    arguments = parser.parse_args()
    if arguments.command is None:
        print(describe_machine())
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which finds the peaks, is chatty
    try:
        print(command.run(arguments))
    except command.BadArgument as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    _main()
