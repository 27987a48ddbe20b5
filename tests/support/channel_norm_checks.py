"""One call of layer norm, RMS norm or GRN, forward and backward, against float64."""

import reference
import torch
from kernel_cases import assert_matches, ops

OPS = {
    "layer": "fused_layer_norm",
    "rms": "fused_rms_norm",
    "clamped": "fused_rms_norm",
    "response": "global_response_norm",
}


def step(kind, x, dy, scale, offset, epsilon, dim, activation=None):
    options = {"widens": dy.dtype != x.dtype} | ({"clamps": True} if kind == "clamped" else {})
    if kind != "response":
        options |= {"activation": reference.ACTIVATION_CODES[activation], "negative_slope": 0.2}
    arguments = (x, scale, offset, epsilon, dim)
    y = getattr(ops, OPS[kind])(*arguments, **options)
    return y, *getattr(ops, f"{OPS[kind]}_grad")(dy, *arguments, **options)


def check(kind, x, dy, scale, offset, epsilon, dim, activation=None):
    originals = [t.clone() for t in (x, dy)]
    y, dx, dscale, doffset = step(kind, x, dy, scale, offset, epsilon, dim, activation)
    assert all(map(torch.equal, (x, dy), originals))
    assert (y.dtype, dx.dtype) == (dy.dtype, x.dtype)
    assert y.stride() == dx.stride() == torch.empty_like(x).stride()

    channels = x.size(dim)
    ones = torch.ones(channels, dtype=torch.float64)
    wide = (x, ones if scale is None else scale, 0 * ones if offset is None else offset)
    wide = [t.detach().cpu().double().requires_grad_() for t in wide]
    expected = reference.channel_norm(kind, *wide, epsilon, dim, activation, 0.2)
    grads = torch.autograd.grad(expected, wide, dy.cpu().double())
    x, scale, offset = (t.detach() for t in wide)
    gain, largest = scale.abs().max().clamp(min=1), dy.abs().max().item()
    if kind == "response":
        normalized = reference.response_norm(x, None, None, epsilon, dim) - x
        factor = 1 + normalized.div(x).nan_to_num().max()
        size = (x.abs() + normalized.abs()).amax([*range(1, x.dim())], keepdim=True)
    else:
        normalized = reference.pixel_norm(kind, x, None, None, epsilon, dim)
        centered = x - x.mean(dim, keepdim=True) if kind == "layer" else x
        factor = (centered.square().mean(dim, keepdim=True) + epsilon).rsqrt()
        size = normalized.abs().amax(dim, keepdim=True) + 1
    # assert_matches allows 32 roundings of these, and an output gets a quarter of that.
    assert_matches(y, expected.detach(), (gain * size + offset.abs().max()) / 4)
    assert_matches(dx, grads[0], largest * gain * factor * (gain if activation else 1))
    sums = largest * (x.numel() / channels) ** 0.5 * (gain if activation else 1)
    assert_matches(dscale, grads[1], sums * size.max() + grads[1].abs())
    assert_matches(doffset, grads[2], sums + grads[2].abs())
