"""Stores what a user of a release could have stored: `python store.py DIRECTORY`.

Run it with that release installed. A directory is written once, and never again.
"""

import copy
import io
import sys
import zipfile
from pathlib import Path

import torch
from stored_models import MODELS, step

import torch_lrn_bn


def save_program(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds local paths
    torch.export.save(program, path)


def save_trace(trace, path):
    whole = io.BytesIO()
    torch.jit.save(trace, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # holds local paths
                target.writestr(name, source.read(name))


def store(name, make, directory):
    model, x = make().double(), torch.randn(3, 4, 2, 3, dtype=torch.float64)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model(x * 2 + 1)
    torch.save(model, directory / f"{name}.pickle.pt")
    torch.save(model.state_dict(), directory / f"{name}.state.pt")
    torch.save(torch_lrn_bn.conversion_report(model), directory / f"{name}.report.pt")
    results = {"x": x}
    for mode in ("train", "eval"):

        def fresh(training=mode == "train"):
            return copy.deepcopy(model).train(training)

        results[mode] = step(fresh(), x)
        save_program(torch.export.export(fresh(), (x,)), directory / f"{name}.{mode}.pt2")
        trace = torch.jit.trace(fresh(), x, check_trace=False)
        trace.load_state_dict(model.state_dict())
        save_trace(trace, directory / f"{name}.{mode}.trace.pt")
    torch.save(results, directory / f"{name}.results.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, make in MODELS.items():
        store(name, make, Path(sys.argv[1]))
