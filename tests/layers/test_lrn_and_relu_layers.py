"""The three conventions for LRN's window, and the ReLU layer."""

import pytest
import reference
import torch
from torch.testing import assert_close

from torch_lrn_bn import nn


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LRN(1, 1.0, 1.0, 1.0), [1 / 6, 2 / 15, 1 / 10, 2 / 13]),
        (nn.LocalResponseNorm(2, 2.0, 1.0, 1.0), [1 / 2, 1 / 3, 3 / 14, 2 / 13]),
        (nn.LRN.from_onnx(2, 2.0, 1.0, 1.0), [1 / 6, 1 / 7, 3 / 26, 4 / 17]),
        (nn.LRN.from_onnx(3, 3.0, 1.0, 1.0), [1 / 6, 2 / 15, 1 / 10, 2 / 13]),
    ],
    ids=["tensorflow", "torch", "onnx-even", "onnx-odd"],
)
def test_windows(layer, expected, device):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device).view(1, 4, 1)
    assert layer(x).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(2, 7, 3), (2, 7, 3, 2), (1, 7, 2, 2, 2)])
@pytest.mark.parametrize("size", [1, 2, 5, 6, 20])
def test_drop_in_follows_torch(size, shape):
    ours, stock = (space.LocalResponseNorm(size, 0.3, k=2.0) for space in (nn, torch.nn))
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_close(ours(x), stock(x))
    assert_close(*(torch.autograd.grad(layer(x).sin().sum(), x) for layer in (ours, stock)))


@pytest.mark.parametrize("shape", [(1, 8, 4), (1, 8, 2, 2)])
def test_float16_squares_do_not_overflow(shape, device):
    y = nn.LocalResponseNorm(5)(torch.full(shape, 300.0, dtype=torch.float16, device=device))
    assert y[0, 2:6].eq(torch.tensor(53.35).half()).all()


def test_default_format_is_channels_first():
    x = torch.randn(2, 14, 3, 13, dtype=torch.float64)
    assert_close(nn.LRN()(x), reference.lrn(x, dim=1))
    assert_close(nn.LRN(data_format="NHWC")(x), reference.lrn(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LRN(-1), "depth_radius must be an integer of at least 0, but got -1"),
        (lambda: nn.LRN(1.5), "depth_radius must be an integer"),
        (lambda: nn.LRN(radius_after=-1), "radius_after"),
        (lambda: nn.LRN.from_onnx(0), "size must be an integer of at least 1"),
        (lambda: nn.LocalResponseNorm(0), "size must be an integer of at least 1"),
        (lambda: nn.LocalResponseNorm(3)(torch.ones(2, 3)), "3 or more dimensions"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_relu(device):
    x = torch.tensor([-1.0, 0.0, 2.0], device=device, requires_grad=True)
    y = nn.ReLU()(x)
    y.backward(torch.full_like(x, 3.0))
    assert (y.tolist(), x.grad.tolist()) == ([0, 0, 2], [0, 0, 3])


def test_relu_is_a_drop_in():
    x = torch.tensor([-1.0, 2.0])
    assert isinstance(nn.ReLU(), torch.nn.ReLU) and repr(nn.ReLU(True)) == "ReLU(inplace=True)"
    assert nn.ReLU()(x) is not x and x[0] == -1
    assert nn.ReLU(inplace=True)(x) is x and x[0] == 0


def test_from_caffe():
    x = torch.randn(2, 7, 3, dtype=torch.float64)
    assert_close(nn.LRN.from_caffe()(x), reference.lrn(x, 2, 1.0, 1 / 5, 0.75, 1))
    assert_close(nn.LRN.from_caffe(3, 0.3, 0.5, k=2)(x), reference.lrn(x, 1, 2.0, 0.1, 0.5, 1))
    with pytest.raises(ValueError, match="local_size must be odd"):
        nn.LRN.from_caffe(4)


def test_the_drop_in_is_one_node_under_fx():
    graphs = [
        torch.fx.symbolic_trace(torch.nn.Sequential(space.LocalResponseNorm(3), space.ReLU())).graph
        for space in (nn, torch.nn)
    ]
    assert str(graphs[0]) == str(graphs[1])
