"""The ops' formulas in float64 on the CPU, from elementary differentiable torch operations."""

import math

import torch

NAMES = [None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh"]
ACTIVATION_CODES = {name: code for code, name in enumerate(NAMES)}


def _double(tensor):
    return tensor.to("cpu", torch.float64)


def _window_sum(values, before, after):
    """Sums [c - before, c + after] along the last axis, by additions alone."""
    before, after = (min(side, max(values.shape[-1] - 1, 0)) for side in (before, after))
    padded = torch.nn.functional.pad(values, (before, after))
    return padded.unfold(-1, before + after + 1, 1).sum(-1)


def lrn(x, before=5, bias=1.0, alpha=1.0, beta=0.5, dim=-1, after=None):
    after = before if after is None else after
    x = _double(x).movedim(dim, -1)
    norm = bias + alpha * _window_sum(x * x, before, after)
    return (x * norm.pow(-beta)).movedim(-1, dim)


def lrn_grad(dy, x, y, before=5, bias=1.0, alpha=1.0, beta=0.5, dim=-1, after=None):
    after = before if after is None else after
    y = lrn(x, before, bias, alpha, beta, dim, after) if y is None else y
    dy, x, y = (_double(tensor).movedim(dim, -1) for tensor in (dy, x, y))
    norm = bias + alpha * _window_sum(x * x, before, after)
    spread = _window_sum(dy * y / norm, after, before)
    return (dy * norm.pow(-beta) - 2 * alpha * beta * x * spread).movedim(-1, dim)


def _rows(tensor, dim):
    return _double(tensor).movedim(dim, -1).flatten(0, -2)


def moments(x, dim=-1):
    """Each channel's mean and biased variance."""
    rows = _rows(x, dim)
    mean = rows.mean(0)
    return mean, (rows - mean).square().mean(0)


def slope_option(activation, negative_slope):
    """The functions and layers refuse a slope that their activation would ignore."""
    return {"negative_slope": negative_slope} if activation == "leaky_relu" else {}


def activate(z, activation, negative_slope=0.01):
    inner = math.sqrt(2 / math.pi) * (z + 0.044715 * z**3) if activation == "gelu_tanh" else None
    formulas = {
        None: lambda: z,
        "relu": z.relu,
        "relu6": lambda: torch.nn.functional.hardtanh(z, 0, 6),
        "leaky_relu": lambda: torch.where(z > 0, z, z * negative_slope),
        "silu": lambda: z * z.sigmoid(),
        "hardswish": lambda: z * torch.nn.functional.hardtanh(z + 3, 0, 6) / 6,
        "gelu": lambda: z * torch.erfc(-z / math.sqrt(2)) / 2,
        "gelu_tanh": lambda: z * (2 * inner).sigmoid(),  # (1 + tanh) / 2, which would cancel
    }
    return formulas[activation]()


def activation_slope(z, activation, negative_slope=0.01):
    """The derivative of `activate`, which can itself be differentiated."""
    return torch.func.grad(lambda z: activate(z, activation, negative_slope).sum())(z)


def batch_norm(
    x,
    scale,
    offset,
    mean=None,
    variance=None,
    epsilon=1e-4,
    dim=-1,
    side=None,
    activation=None,
    negative_slope=0.01,
):
    """y, from the batch's own statistics unless `mean` and `variance` are given."""
    if mean is None:
        mean, variance = moments(x, dim)
    centered = _double(x).movedim(dim, -1) - _double(mean)
    z = centered * (_double(variance) + epsilon).rsqrt() * _double(scale) + _double(offset)
    z = z.movedim(-1, dim)
    return activate(z if side is None else z + _double(side), activation, negative_slope)


def batch_norm_grad(dy, x, scale, mean, variance, epsilon=1e-4, dim=-1, training=True):
    """The gradients of x, scale and offset."""
    shape = x.movedim(dim, -1).shape
    dy, inverse_std = _rows(dy, dim), (_double(variance) + epsilon).rsqrt()
    normalized = (_rows(x, dim) - _double(mean)) * inverse_std
    dx = dy - dy.mean(0) - normalized * (dy * normalized).mean(0) if training else dy
    dx = (_double(scale) * inverse_std * dx).reshape(shape).movedim(-1, dim)
    return dx, (dy * normalized).sum(0), dy.sum(0)


def _spread(vector, rank):
    """(1,), (C,) or (N, C), to go with channels on the last axis."""
    vector = _double(vector)
    return vector if vector.dim() == 1 else vector[(slice(None), *[None] * (rank - 2))]


def prelu(z, slopes, dim=-1):
    z = z.movedim(dim, -1)
    return torch.where(z > 0, z, z * _spread(slopes, z.dim())).movedim(-1, dim)


def _grouped(x, groups, dim):
    return _double(x).movedim(dim, 1).reshape(len(x), groups, -1)


def group_moments(x, groups, dim=-1):
    values = _grouped(x, groups, dim)
    mean = values.mean(2)
    return mean, (values - mean[..., None]).square().mean(2)


def group_norm(x, groups, scale, offset, epsilon=1e-5, dim=-1, side=None, statistics=None):
    """The value before the activation."""
    mean, variance = (_double(v)[..., None] for v in statistics or group_moments(x, groups, dim))
    z = (_grouped(x, groups, dim) - mean) * (variance + epsilon).rsqrt()
    z = z.reshape(x.movedim(dim, 1).shape).movedim(1, -1)
    z = z if scale is None else z * _spread(scale, x.dim())
    z = (z if offset is None else z + _spread(offset, x.dim())).movedim(-1, dim)
    return z if side is None else z + _double(side)


def group_norm_grad(dz, x, groups, scale, offset, statistics, epsilon=1e-5, dim=-1):
    """The gradients of x, scale and offset, given that of `group_norm`."""
    normalized = group_norm(x, groups, None, None, epsilon, dim, None, statistics)
    last = _double(dz).movedim(dim, -1)
    weighted = last if scale is None else last * _spread(scale, x.dim())
    u, h = _grouped(weighted, groups, -1), _grouped(normalized, groups, dim)
    dx = u - u.mean(2, keepdim=True) - h * (u * h).mean(2, keepdim=True)
    dx = dx * (_double(statistics[1])[..., None] + epsilon).rsqrt()
    return (
        dx.reshape(x.movedim(dim, 1).shape).movedim(1, dim),
        parameter_grad(_double(dz) * normalized, scale, dim),
        parameter_grad(dz, offset, dim),
    )


def parameter_grad(terms, parameter, dim=-1):
    terms = _double(terms).movedim(dim, 1)
    sums = terms.reshape(*terms.shape[:2], -1).sum(2)
    return sums.sum(0) if parameter is None else sums.sum_to_size(parameter.shape)


def _affine(values, scale, offset):
    values = values if scale is None else values * _double(scale)
    return values if offset is None else values + _double(offset)


def pixel_norm(kind, x, scale, offset, epsilon, dim):
    """Before its activation. `kind` is "layer", "rms" or "clamped"."""
    x = _double(x).movedim(dim, -1)
    if kind == "layer":
        x = x - x[..., :1].detach()  # which keeps a constant pixel exact
        x = x - x.mean(-1, keepdim=True)
    spread = x.square().mean(-1, keepdim=True)
    padded = spread.clamp(min=epsilon) if kind == "clamped" else spread + epsilon
    return _affine(x / padded.sqrt(), scale, offset).movedim(-1, dim)


def response_norm(x, scale, offset, epsilon, dim):
    x = _double(x).movedim(dim, -1)
    squares = x[..., None, :].square().sum([*range(1, x.dim())], keepdim=True)[..., 0, :]
    lengths = torch.where(squares == 0, 1.0, squares).sqrt() * (squares != 0)
    y = x + _affine(x * lengths / (lengths.mean(-1, keepdim=True) + epsilon), scale, offset)
    return y.movedim(-1, dim)


def channel_norm(kind, x, scale, offset, epsilon, dim, activation=None, negative_slope=0.01):
    if kind == "response":
        return response_norm(x, scale, offset, epsilon, dim)
    return activate(pixel_norm(kind, x, scale, offset, epsilon, dim), activation, negative_slope)
