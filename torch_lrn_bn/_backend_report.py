"""What the backends have made of the graphs that they were given."""

import re

from torch import fx

from ._report import ConversionReport, LayerReport

_layers: list[LayerReport] = []


def name_of(node: fx.Node) -> str:
    """The module that the node was traced in, as Dynamo reached it."""
    modules = node.meta.get("nn_module_stack")
    path = list(modules.values())[-1][0] if modules else node.name
    path = re.sub(r"^L\['(self|fn)'\]|\._modules|getattr\(", "", path)
    return ".".join(re.findall(r"\w+", re.sub(r"^[LG]\[", "", path)))


def record(layers: list[LayerReport]) -> None:
    _layers.extend(layers)


def backend_report(*, clear: bool = False) -> ConversionReport:
    """What the compile backends have rewritten in this process, what they have left, and why.

    A model is compiled at its first call, and again for each new mode, so a layer has a row for
    each graph that it is in.

    Args:
        clear: Whether to start the next report afresh.

    Returns:
        A report in the order of compilation. Print it for a table.
    """
    report = ConversionReport(tuple(_layers))
    if clear:
        _layers.clear()
    return report
