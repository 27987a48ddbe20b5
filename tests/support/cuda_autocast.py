"""CUDA's rules for autocast, on the CPU: group norm and upsampling run in float32."""

import contextlib
import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import torch_lrn_bn as tlb
from torch_lrn_bn._backend.memory.probes import probe

ROUTES = {"convert": tlb.convert, "backend": lambda m: torch.compile(m, backend="torch_lrn_bn")}
_WIDENED = ("group_norm", "upsample_nearest2d", "upsample_bilinear2d", "upsample_trilinear3d")


def _in_float32(op):
    def kernel(*args):
        with torch.autocast("cpu", enabled=False):
            return op(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args))

    return kernel


@contextlib.contextmanager
def cudas_rules():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _WIDENED:
            library.impl(name, _in_float32(getattr(torch.ops.aten, name).default), "AutocastCPU")
        with mock.patch("torch_lrn_bn.nn._group_norm._WIDENED_ON", ("cpu",)):
            probe.cache_clear()  # what it has learned holds under one set of rules
            yield
            probe.cache_clear()


def bytes_saved(model, route, x):
    """By save_memory, which must change no bit."""
    results = []
    for context in contextlib.nullcontext, tlb.save_memory:
        torch.compiler.reset()
        torch.manual_seed(0)
        twin = copy.deepcopy(model)
        call = ROUTES[route](twin)
        with torch.autocast("cpu"), context() as saved:
            y = tree_leaves(call(x))[0]
        results.append(torch.autograd.grad(y.float().square().sum(), next(twin.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return saved.bytes
