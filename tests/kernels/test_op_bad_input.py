"""Each message names the argument, what it got and what is accepted."""

import math

import pytest
import torch
from kernel_cases import ops

X = torch.zeros(2, 3, 4, 5)
V = torch.ones(5)

CASES = [
    (lambda: ops.lrn(V), r"input must have at least 2 dimensions.*\(5,\)"),
    (lambda: ops.lrn(X.int()), "input must have dtype float32.*got int32"),
    (lambda: ops.lrn(X, -1), "depth_radius must be non-negative.*got -1"),
    (lambda: ops.lrn(X, radius_after=-2), "radius_after must be non-negative.*got -2"),
    (lambda: ops.lrn(X, channel_dim=4), r"channel_dim must be in \[-4, 3\].*got 4"),
    (lambda: ops.lrn_grad(X[0], X, X), r"input_grads must have the shape.*got \(3, 4, 5\)"),
    (lambda: ops.lrn_grad(X, X, X.half()), "output_image must have the dtype.*float32.*float16"),
    (lambda: ops.relu(X.bool()), "features must have dtype.*got bool"),
    (lambda: ops.relu(X.cfloat()), "features must have dtype.*got complex64"),
    (lambda: ops.relu_grad(V, X), r"gradients must have the shape of features.*got \(5,\)"),
    (lambda: ops.relu_grad(X.double(), X), "gradients must have the dtype.*got float64"),
    (
        lambda: ops.fused_batch_norm(X, V[:3], V),
        r'scale must have shape \(5,\).*data_format="NCHW"',
    ),
    (lambda: ops.fused_batch_norm(X, V, V, channel_dim=1), r'\(3,\).*data_format="NHWC"'),
    (lambda: ops.fused_batch_norm(X, V, V[:4]), "offset must.*Axis 2 has 4: data_format"),
    (lambda: ops.fused_batch_norm(X, V[None], V), r"scale must have shape \(5,\).*got \(1, 5\)$"),
    (lambda: ops.fused_batch_norm(X, V.double(), V), "scale must have dtype float32.*got float64"),
    (lambda: ops.fused_batch_norm(X.half(), V, V.bfloat16()), "offset must.*float16.*bfloat16"),
    (lambda: ops.fused_batch_norm(X, V, V, epsilon=-1), "epsilon must be finite.*got -1"),
    (lambda: ops.fused_batch_norm(X, V, V, epsilon=math.nan), "epsilon must be finite.*got nan"),
    (lambda: ops.fused_batch_norm(X, V, V, epsilon=math.inf), "epsilon must be finite.*got inf"),
    (lambda: ops.fused_batch_norm(X, V, V, is_training=False), "mean is None.*is_training=False"),
    (lambda: ops.fused_batch_norm(X, V, V, V, exponential_avg_factor=0.1), "variance is None"),
    (lambda: ops.fused_batch_norm(X, V, V, V[:0], V, is_training=False), r"mean must.*got \(0,\)"),
    (lambda: ops.fused_batch_norm(X, V, V, side_input=V), "side_input must have the shape of x"),
    (lambda: ops.fused_batch_norm(X, V, V, activation=8), r"activation must be 0.*relu6.*got 8"),
    (lambda: ops.fused_batch_norm(X, V, V, activation=2**32 + 1), "activation must be 0"),
    (lambda: ops.fused_batch_norm(X, V, V, negative_slope=math.inf), "negative_slope must be fin"),
    (lambda: ops.fused_batch_norm_grad(X.half(), X, V, V, V), "y_backprop must have the dtype"),
    (lambda: ops.fused_batch_norm_grad(X, X, V, V[:1], V), "reserve_space_1 must have shape"),
    (lambda: ops.fused_batch_norm_grad(X, X, V, V, V.int()), "reserve_space_2 must have dtype"),
    (lambda: ops.fused_batch_norm_grad(X, X, V, V, V, -1.0), "epsilon must be finite"),
    (
        lambda: ops._batch_norm_merge(X, -1, X),
        r"gathered_moments.*\(ranks, 11\)",
    ),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_bad_input_is_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"running_var": torch.ones(4)}, r"running_var must be a float tensor of shape \(5,\)"),
        ({"running_var": torch.ones(1).expand(5)}, "got an expanded tensor"),
        ({"num_batches_tracked": torch.zeros(2).long()}, "must hold one int64 value"),
        ({"momentum": math.nan}, "momentum must be finite"),
        ({"momentum": None, "num_batches_tracked": None}, "momentum=None needs it"),
    ],
)
def test_a_refused_update_changes_nothing(change, message):
    state = {
        "running_mean": torch.zeros(5),
        "running_var": torch.zeros(5),
        "num_batches_tracked": torch.tensor(0),
    }
    arguments = state | {"batch_mean": V, "batch_variance": V, "momentum": 0.5} | change
    with pytest.raises(RuntimeError, match=message):
        ops._update_running_stats(**arguments)
    assert not any(tensor.any() for tensor in state.values())
