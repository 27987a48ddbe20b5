"""torch's own checks of each op's registrations, and the fake kernels' refusals."""

import pytest
import torch
from op_cases import every_case, one_format, ops

import torch_lrn_bn as tlb


@every_case
def test_opcheck(case):
    inputs = [
        tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
        for tensor in case.inputs(requires_grad=False)
    ]
    args = case.op_args(*(tensor.requires_grad_() for tensor in inputs))
    torch.library.opcheck(case.op.default, args)


@pytest.mark.parametrize(("training", "sums"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("has_y", [False, True])
def test_opcheck_of_the_private_grad_op(training, sums, has_y):
    dy, x, y = torch.randn(3, 4, 3, dtype=torch.bfloat16)
    vectors = (torch.randn(3).bfloat16(), torch.randn(3), torch.rand(3))
    args = (dy, x, *vectors, 1e-3, 1, training, torch.randn(3), 1, 0.0, None, None, None)
    args += (y if has_y else None, True, sums)
    torch.library.opcheck(ops._fused_batch_norm_grad.default, args)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_opcheck_of_the_update(momentum):
    args = (torch.randn(3), torch.rand(3), torch.tensor(2), torch.randn(3), torch.rand(3), momentum)
    torch.library.opcheck(ops._update_running_stats.default, args)


@one_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_meta_results_are_laid_out_as_real_ones(case, dtype):
    def layouts(device):
        inputs = [t.transpose(0, -1) if t.dim() == 4 else t for t in case.inputs(device, dtype)]
        result = case.op(*case.op_args(*inputs))
        parts = result if isinstance(result, tuple) else (result,)
        return [(part.shape, part.stride(), part.dtype, part.requires_grad) for part in parts]

    if case.data_format == "NCHW":
        assert layouts("meta") == layouts("cpu")
    else:
        assert [layout[::2] for layout in layouts("meta")] == [
            layout[::2] for layout in layouts("cpu")
        ]


BAD_CALLS = {
    "input": lambda x, v: tlb.lrn(v),
    "input must have dtype": lambda x, v: tlb.lrn(x.long()),
    "depth_radius": lambda x, v: tlb.lrn(x, -1),
    "channel_dim": lambda x, v: ops.lrn(x, channel_dim=3),
    "input_grads": lambda x, v: tlb.lrn_grad(x[1:], x, x),
    "output_image": lambda x, v: tlb.lrn_grad(x, x, x.double()),
    "scale": lambda x, v: tlb.fused_batch_norm(x, v[1:], v),
    "data_format": lambda x, v: tlb.fused_batch_norm(x.transpose(1, 2), v, v),
    "offset": lambda x, v: tlb.fused_batch_norm(x, v, v.double()),
    "mean": lambda x, v: tlb.fused_batch_norm(x, v, v, is_training=False),
    "variance": lambda x, v: tlb.fused_batch_norm(x, v, v, v, exponential_avg_factor=0.5),
    "epsilon": lambda x, v: tlb.fused_batch_norm(x, v, v, epsilon=float("nan")),
    "side_input": lambda x, v: tlb.fused_batch_norm(x, v, v, side_input=x[:1]),
    "activation": lambda x, v: ops.fused_batch_norm(x, v, v, activation=8),
    "reserve_space_2": lambda x, v: tlb.fused_batch_norm_grad(x, x, v, v, v[None]),
    "features": lambda x, v: tlb.relu(x.bool()),
    "gradients": lambda x, v: tlb.relu_grad(x.half(), x),
}


BAD_NUMBERS = ("depth_radius", "epsilon", "activation")  # which only the kernels look at


@pytest.mark.parametrize(
    ("name", "where"),
    [(name, "cpu") for name in BAD_CALLS]
    + [(n, "meta") for n in BAD_CALLS if n not in BAD_NUMBERS],
)
def test_meta_tensors_are_refused_as_real_ones_are(name, where):
    with pytest.raises(RuntimeError, match=name):
        BAD_CALLS[name](torch.ones(2, 4, 3, device=where), torch.ones(3, device=where))


def test_real_input_with_meta_parameters_is_refused():
    with pytest.raises(RuntimeError, match="scale must be on the device of x"):
        tlb.nn.BatchNorm1d(3, device="meta")(torch.ones(2, 3))
