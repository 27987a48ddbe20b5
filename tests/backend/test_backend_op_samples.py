"""The backend on the inputs that the installed torch tests its own ops with."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_lrn_bn as tlb
from torch_lrn_bn._backend import effects


@pytest.fixture(scope="module")
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db  # slow

    return op_db


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def results(call, sample):
    x, args, kwargs = copy.deepcopy((sample.input, sample.args, sample.kwargs))
    y, given = call(x, *args, **kwargs), tensors_in(x, args, kwargs)
    leaves = [tensor for tensor in given if tensor.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True), given


@pytest.mark.parametrize(
    "name", ["batch_norm", "group_norm", "instance_norm", "local_response_norm"]
)
def test_the_norms_match_eager(op_infos, name):
    info = next(info for info in op_infos if info.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    tlb.backend_report(clear=True)
    for sample in samples:
        torch.compiler.reset()
        compiled = torch.compile(lambda *a, **k: info.op(*a, **k), backend="torch_lrn_bn")
        torch.testing.assert_close(
            results(compiled, sample), results(info.op, sample), equal_nan=True
        )
    assert len(tlb.backend_report().converted) > len(samples) / 2


@pytest.mark.filterwarnings("ignore")
def test_what_is_listed_as_harmless_is(op_infos):
    checked = set()
    for info in op_infos:
        name = info.name.removeprefix("nn.functional.")
        if name not in effects.FRESH | effects.VIEWS or not info.supports_dtype(
            torch.float32, "cpu"
        ):
            continue
        for sample in list(info.sample_inputs("cpu", torch.float32))[:30]:
            if sample.kwargs.get("inplace"):
                continue
            given = tensors_in(sample.input, sample.args, sample.kwargs)
            before = [tensor.clone() for tensor in given]
            outputs = tensors_in(info(sample.input, *sample.args, **sample.kwargs))
            torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True, msg=name)
            storages = [tensor.untyped_storage() for tensor in given]
            apart = set(storages) - set(storages[:1] if name in effects.VIEWS else ())
            assert not apart & {output.untyped_storage() for output in outputs}, name
            checked.add(name)
    assert len(checked) > 0.8 * len(effects.FRESH | effects.VIEWS)
