"""What the batch norm layers compute, and how they stand in for torch's."""

import copy
import itertools
import pickle

import pytest
import reference
import torch
from torch.testing import assert_close

from torch_lrn_bn import fused_batch_norm, fused_group_norm, nn

SHAPES = {"BatchNorm1d": (5, 3), "BatchNorm2d": (2, 3, 4, 5), "BatchNorm3d": (2, 3, 2, 3, 2)}
OPTIONS = [
    {},
    {"momentum": None},
    {"affine": False},
    {"track_running_stats": False},
    {"eps": 0.1, "momentum": 0.7},
]


def randomize(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return layer


def step(layer, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    y = layer(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), [*inputs, *layer.parameters()])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("fused", [False, True])
def test_training_and_evaluation_follow_torch(fused, name, options, device):
    options = options | {"device": device, "dtype": torch.float64}
    stock = randomize(getattr(torch.nn, name)(3, **options))
    layer = (nn.FusedBatchNorm if fused else getattr(nn, name))(3, **options)
    layer.load_state_dict(stock.state_dict())
    assert fused or isinstance(layer, type(stock))
    for training in True, True, False, True:
        x = torch.randn(SHAPES[name], dtype=torch.float64, device=device) * 2 + 1
        assert_close(step(layer.train(training), x), step(stock.train(training), x))
        assert_close(layer.state_dict(), stock.state_dict())
    stock.load_state_dict(layer.state_dict())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
@pytest.mark.parametrize(("data_format", "dim"), [("NCHW", 1), ("NHWC", -1)])
def test_side_input_and_activation(data_format, dim, activation, training):
    layer = nn.FusedBatchNorm(3, data_format=data_format, activation=activation)
    layer = randomize(layer).double().train(training)
    x, side = 4 * torch.randn(2, 4, 3, 3, dtype=torch.float64)
    given = (None, None) if training else (layer.running_mean, layer.running_var)
    expected = reference.batch_norm(
        x, layer.weight, layer.bias, *given, 1e-5, dim, side, activation
    )
    assert_close(layer(x, side_input=side), expected)


def test_one_value_a_channel():
    x = torch.randn(1, 3, 1, 1)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        nn.BatchNorm2d(3)(x)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        nn.BatchNorm2d(3, track_running_stats=False).eval()(x)
    assert_close(nn.BatchNorm2d(3, eps=0).eval()(x), x)
    assert_close(nn.BatchNorm2d(3, eps=0).freeze()(x), x)
    fused = randomize(nn.FusedBatchNorm(3))
    assert torch.equal(fused(x).flatten(), fused.bias)


BAD_CALLS = [
    (nn.BatchNorm1d(3), [torch.ones(2, 3, 2, 2)], "2D or 3D"),
    (nn.BatchNorm2d(3), [torch.ones(2, 3, 2)], "4D"),
    (nn.BatchNorm3d(3), [torch.ones(2, 3, 2, 2)], "5D"),
    (nn.FusedBatchNorm(3), [torch.ones(3)], "2 or more dimensions"),
    (nn.BatchNorm2d(3), [torch.ones(2, 4, 4, 3)], "data_format"),
    (nn.FusedBatchNorm(3, affine=False), [torch.ones(2, 4, 4, 3)], "data_format"),
    (nn.FusedBatchNorm(3, affine=False), [torch.ones(0, 4)], "3 channels"),
    (nn.FusedBatchNorm(3), [torch.ones(2, 3, dtype=torch.int32)], "dtype"),
    (nn.FusedBatchNorm(3).double(), [torch.ones(2, 3)], "dtype"),
    (nn.FusedBatchNorm(3), [torch.ones(2, 3, device="meta")], "device"),
    (nn.FusedBatchNorm(3), [torch.ones(2, 3), torch.ones(1, 3)], "side_input"),
    (nn.FusedBatchNorm(3), [torch.ones(2, 3), torch.ones(2, 3).half()], "side_input"),
    (nn.FusedBatchNorm(3), [[[1.0, 2.0, 3.0]]], "Tensor"),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("layer", "args", "message"), BAD_CALLS)
def test_bad_input_changes_no_state(layer, args, message, training):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer.train(training)(*args)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("eps", [-1e-5, float("nan"), float("inf")])
def test_bad_eps_is_refused_at_construction(eps):
    with pytest.raises(ValueError, match="eps must be finite"):
        nn.FusedBatchNorm(3, eps)


def test_checkpoint_from_before_the_counter_loads():
    state = dict(randomize(torch.nn.BatchNorm2d(3)).state_dict())
    del state["num_batches_tracked"]
    layer = nn.FusedBatchNorm(3)
    layer.load_state_dict(state)
    assert_close(layer.running_var, state["running_var"])


def test_torchs_sync_conversion_loses_nothing():
    model = torch.nn.Sequential(nn.FusedBatchNorm(1, activation="relu", data_format="NHWC"))
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model).eval()
    x = torch.full((2, 3, 1), -1.0)
    assert model(x).eq(0).all()
    assert_close(model[0](x, x + 5), x + 4, rtol=0, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_every_setting(clone):
    model = torch.nn.Sequential(
        nn.LRN.from_onnx(2),
        nn.BatchNorm2d(3).freeze(),
        nn.FusedBatchNorm(4, data_format="NHWC", activation="relu6"),
        nn.LocalResponseNorm(2),
        nn.ReLU(),
    )
    twin, x = clone(randomize(model)).train(), torch.randn(2, 3, 4, 4)
    assert torch.equal(twin(x), model(x))
    assert_close(twin.state_dict(), model.state_dict())
    assert repr(twin) == repr(model)
    assert "frozen=True" in repr(twin) and "activation='relu6'" in repr(twin)
    assert b"._" not in pickle.dumps([type(layer) for layer in model], protocol=0)


def test_parametrized_weight_is_used():
    layer = nn.FusedBatchNorm(3).double()
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Softplus())
    x = torch.randn(5, 3, dtype=torch.float64)
    assert_close(layer(x), reference.batch_norm(x, layer.weight, layer.bias, epsilon=1e-5))


@pytest.mark.parametrize("name", SHAPES)
def test_drop_in_lays_its_result_out_as_torch_does(name):
    ours, stock = getattr(nn, name)(3), getattr(torch.nn, name)(3)
    rank = max(len(SHAPES[name]), 3)
    for order in itertools.permutations(range(rank)):
        for size in 3, 4:
            x = torch.randn([size] * rank).permute(order)[(slice(3),) * rank]
            assert ours(x).stride() == stock(x).stride()


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.SyncBatchNorm, nn.FusedBatchNorm])
@pytest.mark.parametrize("tracks", [True, False])
def test_an_eps_of_0_trains_and_exports(cls, tracks):
    layer, x = cls(1, eps=0.0, track_running_stats=tracks), torch.tensor([[9.0], [11.0]])
    for call in layer, torch.export.export(layer, (x,)).module():
        assert call(x).tolist() == [[-1.0], [1.0]]


@pytest.mark.parametrize("training", [True, False])
def test_a_drop_in_treats_a_negative_eps_as_torch_does(training):
    def outcome(layer):
        try:
            return layer.train(training)(torch.tensor([[9.0], [11.0]])).tolist()
        except (ValueError, RuntimeError) as error:
            return type(error)

    layer = nn.BatchNorm1d(1, -1.0)
    actual, expected = outcome(layer), outcome(torch.nn.BatchNorm1d(1, -1.0))
    if isinstance(expected, type):
        assert (actual, layer.num_batches_tracked) == (expected, 0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_a_forward_pass_is_one_native_call(training, mode):
    layer, x = nn.FusedBatchNorm(3, activation="silu").train(training), torch.randn(2, 3)
    with mode(), torch.profiler.profile() as profile:
        layer(x, x)
    calls = [event.name for event in profile.events() if "::" in event.name]
    allocations = 1 if mode is torch.inference_mode and not training else 3
    assert len([name for name in calls if name != "aten::empty_strided"]) == 1
    assert calls.count("aten::empty_strided") <= allocations


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_has_the_same_bits_with_and_without_grad_mode(activation, data_format, dtype):
    options = {"data_format": data_format, "activation": activation}
    options |= {"negative_slope": 0.2} if activation == "leaky_relu" else {}
    layer = nn.FusedBatchNorm(5, eps=0.1, **options).eval()
    for vector in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        torch.nn.init.uniform_(vector, 0.5, 2)
    x, side_input = torch.randn(2, 3, 5, 4, 5).to(dtype)
    for inputs in (x,), (x, side_input), (x, side_input.float()):
        with torch.autocast("cpu"):
            expected = layer(*inputs)
            with torch.no_grad():
                torch.testing.assert_close(layer(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("slope", [0.2, torch.tensor(0.2), torch.nn.Parameter(torch.ones(3))])
def test_a_slope_that_would_be_ignored_is_refused(activation, slope):
    options, x = {"activation": activation, "negative_slope": slope}, torch.randn(4, 3)
    for make in (
        lambda: nn.FusedBatchNorm(3, **options),
        lambda: nn.SyncBatchNorm(3, **options),
        lambda: nn.FusedGroupNorm(1, 3, **options),
        lambda: fused_batch_norm(x, None, None, **options),
        lambda: fused_group_norm(x, 1, None, None, **options),
    ):
        with pytest.raises(ValueError, match='negative_slope needs activation="leaky_relu"'):
            make()
