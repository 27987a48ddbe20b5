"""Importing this loads Dynamo, which is slow, so only code that Dynamo is tracing does."""

import torch

from .norm.call import run_in_graph

__all__ = ["run_in_graph"]

torch.compiler.allow_in_graph(run_in_graph)
