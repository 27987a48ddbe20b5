"""torch.func's transforms, nested in every order, against the same ones on the formulas."""

import pytest
import reference
import torch
from op_cases import flat, one_format, ops
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import torch_lrn_bn as tlb


def along_a_curve(function, inputs):
    """A scalar function of two numbers that moves every input and weighs every output."""
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(2, *t.shape, dtype=t.dtype, generator=generator) for t in inputs]

    def scalar(at):
        pairs = zip(inputs, directions, strict=True)
        moved = (t + at[0] * d[0] + at[1].sin() * d[1] for t, d in pairs)
        result = flat(function(*moved))
        return (result.sin() * torch.linspace(-1, 2, len(result), dtype=result.dtype)).sum()

    return scalar


# torch has no vmap rule for the backward pass of the reference's window sum.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop.*unfold_backward")

TRANSFORMS = {
    "grad": grad,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "rev-rev": lambda f: jacrev(jacrev(f)),
    "rev-fwd": lambda f: jacrev(jacfwd(f)),
    "fwd-fwd": lambda f: jacfwd(jacfwd(f)),
    "rev-rev-rev": lambda f: jacrev(jacrev(jacrev(f))),
    "fwd-fwd-rev": lambda f: jacfwd(jacfwd(jacrev(f))),
}


@one_format
def test_nested_transforms(case):
    inputs, origin = case.inputs(requires_grad=False), torch.zeros(2, dtype=torch.float64)
    ours, formula = (along_a_curve(f, inputs) for f in (case.through_ops, case.formula))
    for name, transform in TRANSFORMS.items():
        assert_close(transform(ours)(origin), transform(formula)(origin), msg=name)


@one_format
def test_fourth_derivative_by_plain_autograd(case):
    inputs = case.inputs(requires_grad=False)

    def fourth(function):
        at = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        value = along_a_curve(function, inputs)(at)
        for _ in range(4):
            value = torch.autograd.grad(value, at, create_graph=True)[0].sum()
        return value

    assert_close(fourth(case.call), fourth(case.formula))


@one_format
def test_vmap_over_each_argument_and_over_all(case):
    examples = [case.inputs(requires_grad=False) for _ in range(2)]
    count = len(case.kinds)
    for mapped in [*([i] for i in range(count)), range(count)]:
        rows = [
            [row[i] if i in mapped else examples[0][i] for i in range(count)] for row in examples
        ]
        args = [
            torch.stack(column, -1) if i in mapped else column[0]
            for i, column in enumerate(zip(*rows, strict=True))
        ]
        in_dims = tuple(-1 if i in mapped else None for i in range(count))
        result = vmap(lambda *t: flat(case.call(*t)), in_dims)(*args)
        assert_close(result, torch.stack([flat(case.formula(*row)) for row in rows]))


@pytest.mark.parametrize("before", [0, 1, 2, 3, 6, 40])
@pytest.mark.parametrize("after", [0, 2, 7])
def test_lrn_hessian_for_windows_of_many_sizes(before, after):
    x, options = torch.randn(1, 12, dtype=torch.float64), (before, 1.0, 0.3, -0.6, 1, after)
    actual, expected = (
        hessian(lambda x, lrn=lrn: lrn(x, *options).sum())(x) for lrn in (ops.lrn, reference.lrn)
    )
    assert_close(actual, expected)


def test_vmap_returns_each_examples_statistics():
    x, ones = torch.randn(2, 3, 5, 4, dtype=torch.float64), torch.ones(4, dtype=torch.float64)
    result = vmap(vmap(lambda x: tlb.fused_batch_norm(x, ones, ones, ones[:0], ones[:0])))(x)
    assert_close(result.batch_mean, x.mean(2))
    assert_close(result.batch_variance, x.var(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tlb.lrn(x[0]),
        lambda x: ops.lrn(x, channel_dim=-3),
        lambda x: tlb.fused_batch_norm(x[0], None, None),
        lambda x: tlb.fused_batch_norm(x[:, :1], x[0, 0], None),
    ],
)
def test_vmap_does_not_make_up_for_a_missing_axis(call):
    with pytest.raises(RuntimeError, match=r"at least 2 dimensions|must have shape"):
        vmap(call)(torch.ones(3, 3, 3))


def test_per_sample_gradients():
    def loss(normalize, lrn, scale, offset, image):
        return lrn(normalize(image[None], scale, offset)).square().sum()

    def ours(*args):
        return loss(lambda *t: tlb.fused_batch_norm(*t, activation="relu").y, tlb.lrn, *args)

    def formula(*args):
        return loss(lambda *t: reference.batch_norm(*t, activation="relu"), reference.lrn, *args)

    (scale, offset), images = torch.randn(2, 3).double(), torch.randn(4, 5, 5, 3).double()
    actual, expected = (
        vmap(grad(f, (0, 1)), (None, None, 0))(scale, offset, images) for f in (ours, formula)
    )
    assert_close(actual, expected)


def test_no_grad_inside_nested_transforms_holds_at_every_level():
    def second_derivative(lrn):
        def function(x):
            with torch.no_grad():
                constant = lrn(x)
            return (constant * x * x).sum()

        return jacrev(grad(function))(torch.arange(3.0, dtype=torch.float64)[None])

    assert_close(second_derivative(tlb.lrn), second_derivative(reference.lrn))


def test_third_derivative_of_training_batch_norm():
    x, (scale, offset) = torch.randn(5, 2).double(), torch.randn(2, 2).double()

    def third(function):
        return jacrev(jacrev(jacrev(lambda x: function(x, scale, offset)[0, 0])))(x)

    assert_close(third(lambda *t: tlb.fused_batch_norm(*t).y), third(reference.batch_norm))


@one_format
def test_vectorized_jacobian_can_be_differentiated(case):
    inputs = case.inputs(requires_grad=False)

    def second(function):
        at = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        jacobian = torch.autograd.functional.jacobian(
            along_a_curve(function, inputs), at, create_graph=True, vectorize=True
        )
        return torch.autograd.grad(jacobian.sum(), at)

    assert_close(second(case.call), second(case.formula))


@one_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_tangents_are_rounded_once(case, dtype):
    inputs, tangents = (case.inputs(dtype=dtype, requires_grad=False) for _ in range(2))
    actual = flat(jvp(case.call, inputs, tangents)[1])
    wide_inputs, wide_tangents = (tuple(t.double() for t in ts) for ts in (inputs, tangents))
    expected = flat(jvp(case.formula, wide_inputs, wide_tangents)[1])
    assert actual.dtype == dtype
    assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_private_ops_refuse_a_derivative():
    def moments(x):
        return ops._batch_norm_moments(x, 1).sum()

    def private_grad(x):
        v = torch.ones(3)
        return ops._fused_batch_norm_grad(x, x, v, v, v, 0.1, 1, True, v, 0, 0.0)[0].sum()

    x = torch.randn(4, 3)
    for function in moments, private_grad:
        with pytest.raises(NotImplementedError, match="has no derivative"):
            function(x.clone().requires_grad_()).backward()
        with pytest.raises(NotImplementedError, match="has no derivative"):
            jvp(function, (x,), (x,))
