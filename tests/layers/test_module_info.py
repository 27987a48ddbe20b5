"""The drop-ins on the inputs that the installed torch tests its own layers with."""

import copy

import pytest
import torch

from torch_lrn_bn import nn


@pytest.fixture(
    scope="module",
    params=[
        "GroupNorm",
        *(f"{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in "123"),
    ],
)
def infos(request):
    from torch.testing._internal.common_modules import module_db  # slow

    stock = getattr(torch.nn, request.param)
    (info,) = (info for info in module_db if info.module_cls is stock)
    return info, getattr(nn, request.param)


def build(cls, sample):
    return cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sample_inputs(infos, dtype, training):
    info, ours = infos
    samples = info.module_inputs_func(info, "cpu", dtype, True, training)
    assert samples
    for sample in samples:
        results = []
        for cls in ours, info.module_cls:
            layer = build(cls, sample).to(dtype).train(training)
            (x,) = copy.deepcopy(sample.forward_input.args)
            y = layer(x)
            grads = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
            state = layer.state_dict()
            if x.numel() == 0:  # the listed difference: an empty batch is not counted
                state.pop("num_batches_tracked", None)
            results.append((y, y.stride(), grads, state))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_error_inputs(infos):
    info, ours = infos
    if info.module_error_inputs_func is None:
        pytest.skip("this torch has none")
    for error in info.module_error_inputs_func(info, "cpu", torch.float32, False, True):
        sample = error.module_error_input
        if sample.constructor_input.kwargs.get("eps") == 0:
            continue  # the listed difference
        with pytest.raises(error.error_type, match=error.error_regex):
            build(ours, sample)(*sample.forward_input.args)
