"""Seeded small forwards that try to make a rewrite change what a model computes."""

import copy
import random
import types

import torch
import torch.nn.functional as F
from equivalence import CHANNELS, conv, norm, randomized
from torch import nn
from torch.utils.checkpoint import checkpoint

SWITCHES = types.SimpleNamespace(on=False)
ACTIVATIONS = [
    "m.relu({})",
    "m.relu_({})",
    "{}.relu()",
    "torch.relu_({})",
    "F.relu6({})",
    "m.silu_({})",
    "F.silu({})",
    "F.leaky_relu({}, 0.2)",
    "F.leaky_relu({}, 0.1, True)",
    "F.hardswish({})",
    "F.gelu({}, approximate='tanh')",
    "m.relu(m.drop({}))",
    "m.prelu({})",
    "F.prelu(m.drop({}), m.conv.bias[:1])",
]
NORMS = ["m.bn({b})", "m.bn(m.conv({b}))", "m.other({b} * 2)", "m.frozen({b})", "m.unit({b})"]
NORMS += ["m.group({b})", "m.instance(m.conv({b}))", "m.tracked({b} * 2)"]
CONDITIONS = [
    "m.flag",
    "not m.flag",
    "m.options.on",
    "SWITCHES.on",
    "m.training",
    "m.steps > 0",
    "torch.is_grad_enabled()",
    "{a}.shape[0] > 2",
    "extra is not None",
]
STATEMENTS = [
    "{a} = {norm}",
    "{a} = {norm} + {c}",
    "{a} = {activated}",
    "{a} = {b} + {c}",
    "{a} += {b}",
    "{a} = {b}",
    "{a} = {b}[:]",
    "{a} = {b}.transpose(2, 3)",
    "{a} = {b}.detach()",
    "{a} = {b}.contiguous(memory_format=torch.channels_last)",
    "{a} = {b} * {c}.sigmoid()",
    "{a} = {b} + {c}.mean((2, 3), keepdim=True)",
    "{a} = torch.cat([{b}, {c}], 1).sin()[:, 2:6] * 1",
    "{a} = F.avg_pool2d(F.interpolate({b}, scale_factor=2).sin(), 2)",
    "{a} = F.max_pool2d(F.pad({b}, (1, 0, 0, 1), mode='replicate'), 2, 1)",
    "{a} = {b}.masked_fill(m.vector > 0.5, 0.25)",
    "{a} = {b} * {c}.mean((2, 3), keepdim=True).sigmoid()",
    "{a}.mul_(-1)",
    "{a}.sigmoid_()",
    "{a}[:, 0] = 1",
    "{a}.data.mul_(2 - torch.is_grad_enabled())",  # else it corrupts torch's backward too
    "{a} = m.shortcut({b})",
    "{a} = m.hooked({b})",
    "{a} = F.dropout({b}, 0.3, m.training)",
    "{a} = {b} * m.bn.running_var.clone()[:, None, None]",
    "{a} = checkpoint(m.block, {b}, use_reentrant=False)",
    "{a} = checkpoint(m.block, {b} + m.conv.bias.sum(), use_reentrant=True)",
    "{a} = checkpoint(m.conv, {b}, use_reentrant=False)",
    "with torch.no_grad(): {a} = {activated}",
    "with torch.no_grad(): {a}.neg_()",
    "m.bn.train(not m.bn.training)",
    "m.steps += 1",
    "m.kept = {a}",
    "raise LookupError",
]
# Each kind has a share of the programs to itself, so that it meets the norm and its add often.
KINDS = {
    "ops that may return their input": [
        "{a} = m.drop(h); {a}.relu_()",
        "F.dropout(h, 0.1, False).mul_(2)",
        "F.alpha_dropout(h, 0.1).neg_()",
        "h.contiguous().to(h.dtype).sigmoid_()",
        "x = m.skip(h)",
    ],
    # Without gradients, as torch's own backward would read the new statistics.
    "writes with no underscore": [
        "if not torch.is_grad_enabled(): x = F.instance_norm({b}, *m.statistics())",
        "if not torch.is_grad_enabled(): x = torch.batch_norm({b}, None, None, *m.statistics(), "
        "True, 0.5, 1e-5, False)",
        "if not torch.is_grad_enabled(): F.embedding(m.row, m.bn.running_var[None], max_norm=0.5)",
        "if not torch.is_grad_enabled(): torch.neg({b}, out={b})",
    ],
    "layers that become shared": ["x = m.twin({b} * 2 + 1)", "x = m.twin(m.conv({b})).relu()"],
    "per-channel arithmetic": [
        "o = m.vector * 2; {a} = {b} * m.vector + o; o += 1",
        "o = m.vector * 2; {a} = F.silu(o + m.vector * {b}); o.neg_()",
        "{a} = {b} * m.vector + m.level; m.level.lerp_(m.vector, 0.5)",
        "o = {b}.detach() * 2; {a} = F.silu(o * m.vector + m.level + {c}); o.zero_()",
    ],
    "nested checkpoints": [
        "{a} = checkpoint(m.checkpointed, {b}, use_reentrant=False)",
        "{a} = checkpoint(lambda v: m.checkpointed(v).sin(), {b} * 2, use_reentrant=False)",
    ],
    # Before anything has saved the tensor, or it would corrupt torch's backward too.
    "uncounted writes": [
        "{a} = {norm}; {a}.data.clamp_(-0.5, 0.5); {a} = m.conv({a})",
        "{a} = F.silu({norm}); double_through_numpy({a}); {a} = m.conv({a})",
        "{a} = {norm}; rebind({a}); {a} = {a}.sin()",
        "{a} = {norm}; {a}.data[1, 2, 1, 0] = 3; {a} = m.conv({a})",
        "{a} = F.gelu({norm}); raise_one_through_numpy({a}); {a} = {a}.sin()",
    ],
    # Stock's ReLU then reads the new values, and so must a fused one.
    "uncounted writes to a saved output": [
        "{a} = m.relu({norm}); {a}.data.sub_(0.3); {a} = m.conv({a})",
        "{a} = m.relu_({norm} + {c}); {a}.data[0, 1] = 1; {a} = m.conv({a})",
        "{a} = F.leaky_relu({norm}, 0.1, True); raise_one_through_numpy({a}); {a} = {a}.sin()",
    ],
}
# For the backend's choice of a layout: what can show one, amid convolutions that start regions.
SHOWING_LAYOUTS = [
    *["{a} = m.conv({b})", "{a} = m.unit({b})", "{a} = {activated}", "{a} = m.conv({b}) + {c}"] * 3,
    "{a} = {b}.view(len({b}), -1).cumsum(1).view_as({b}) / 9",
    "{a} = {b}.reshape(-1).mul_(0.5).view_as({b})",
    "{a} = {b}.flatten(2).neg_().unflatten(2, {b}.shape[2:])",
    "{a} = {b}.contiguous()",
    "{a} = {b}.contiguous().mul_(0.5)",
    "{a} = {b}.clone()",
    "{a} = {b}.to({b}.dtype)",
    "{a} = {b}.double().float().to({b}.dtype).detach() * 0 + {b}",
    "{a} = m.drop({b})",
    "{a} = {b}.as_strided({b}.shape, {b}.stride()).flip(3)",
    "{a} = {b} * ({b}.stride(1) % 5 + {b}.is_contiguous())",
    "{a} = {b} + torch.rand_like({b})",
    "{a} = {b} + torch.empty_like({b}).normal_()",
    "{a} = F.dropout({b}, 0.3)",
    "{a} = F.dropout2d({b}, 0.3)",
    "{a} = {b} * {b}.new_empty(len({b}), 1, 1, 1).bernoulli_(0.7)",
    "{a} = torch.cat({b}.chunk(2, 1)[::-1], 1)",
    "o = m.conv({b}); o[:, :2].relu_(); {a} = m.conv(o)",
    "o = m.conv({b}); p, q = o.split(2, 1); {a} = torch.cat([q.sigmoid(), p], 1); m.kept = p",
    "{a} = F.pad({b}[:, :, 1:], (0, 0, 0, 1))",
    "{a} = {b} * F.conv2d(F.adaptive_avg_pool2d({c}, 1), m.conv.weight[:, :, :1, :1]).sigmoid()",
    "{a} = {b} + F.conv2d({c}.mean(1, keepdim=True), m.conv.weight[:, :1], padding=1)",
    "{a} = F.conv_transpose2d({b}, m.conv.weight, padding=1)",
    "{a} = {b} * m.conv.weight[0]",
    "{a} = {b} + {c}.mean(0)",
    "{a} = {b} + {c}.sum(1, keepdim=True)",
    "{a} += {b}",
    "{a} = {b}",
    "{a}.relu_()",
    "{a}[:, 0] = 1",
    "torch._dynamo.graph_break()",
    "m.seen.append({a})",
    "m.seen.append(look_at({a}))",
    "{a} = m.watched({b})",
    "{a} = checkpoint(m.block, m.conv({b}), use_reentrant=False)",
    "{a} = checkpoint(m.conv, {b}, use_reentrant=False)",
    "with torch.no_grad(): {a} = m.conv({b})",
    "{a} = torch.no_grad()(lambda v: v.add_(0.1))(m.conv({b}))",
    "with torch.no_grad(): {a} = {b}.contiguous()",
]
SHARINGS = [
    lambda m: setattr(m, "twin", m.bn),
    lambda m: setattr(m.twin, "running_mean", m.bn.running_mean),
    lambda m: setattr(m.twin, "running_var", m.bn.running_var[:]),
]


@torch.compiler.disable
def double_through_numpy(tensor):
    if tensor.dtype != torch.bfloat16:  # which NumPy lacks
        tensor.detach().numpy()[...] *= 2


@torch.compiler.disable
def raise_one_through_numpy(tensor):
    if tensor.dtype != torch.bfloat16:
        tensor.detach().numpy()[1, 3, 0, 1] += 5


@torch.compiler.disable
def rebind(tensor):
    tensor.data = tensor.data.clamp(-1, 1)
    tensor.data = tensor.data * 2


@torch.compiler.disable
def look_at(tensor):
    return torch.tensor(tensor.stride())


class Counting(nn.BatchNorm2d):
    """`convert` leaves it, so it counts a checkpointed batch as torch's layers do."""

    def train(self, mode=True):
        return super().train(True)


class Frozen(nn.Module):
    """Frozen batch norm, as detectors write it."""

    def __init__(self):
        super().__init__()
        self.eps = 1e-5
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(CHANNELS) + 0.5)

    def forward(self, x):
        scale = (self.weight * (self.running_var + self.eps).rsqrt()).reshape(1, -1, 1, 1)
        return x * scale + (self.bias - self.running_mean * scale.flatten()).reshape(1, -1, 1, 1)


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.other, self.frozen = conv(), norm(), norm(momentum=0.3), Frozen()
        self.relu, self.relu_, self.silu_ = nn.ReLU(), nn.ReLU(True), nn.SiLU(True)
        self.drop, self.hooked = nn.Dropout(0.0), nn.Identity()
        self.unit = nn.Sequential(conv(), norm())
        self.shortcut = nn.Sequential(conv(), norm(), nn.LeakyReLU(inplace=True))
        # Untracked, as torch's layers count a checkpointed batch twice and the drop-ins once.
        self.block = nn.Sequential(norm(track_running_stats=False), nn.ReLU(), nn.Dropout(0.2))
        self.group, self.prelu = nn.GroupNorm(2, CHANNELS), nn.PReLU(CHANNELS)
        self.instance = nn.InstanceNorm2d(CHANNELS)
        self.tracked = nn.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True)
        self.twin, self.counting = norm(), Counting(CHANNELS)
        self.skip = nn.Sequential(nn.Dropout(0.0), nn.ReLU(True), conv())
        self.register_buffer("row", torch.zeros(1, dtype=torch.long))
        for name in "vector", "level":
            self.register_buffer(name, torch.rand(1, CHANNELS, 1, 1))
        self.flag, self.steps, self.kept = False, 0, None
        self.seen, self.watched = [], nn.Sequential(conv(), nn.Identity())
        self.watched[0].register_forward_hook(lambda _, x, y: y.view(-1).view_as(y) + y.stride(3))
        self.options = types.SimpleNamespace(on=False)

    def statistics(self):
        return self.bn.running_mean, self.bn.running_var

    def checkpointed(self, x):
        return checkpoint(lambda x: self.counting(self.counting(x).relu()), x, use_reentrant=False)


def kind_of(seed):
    """Every other program has none."""
    return None if seed % 2 else list(KINDS)[seed // 2 % len(KINDS)]


def generate(seed, of_layouts=False, is_unbroken=False):
    """A model around one norm [+ add] + activation, with other statements in and around it.

    An unbroken one has them only around it, so that it is likely to be fused.
    """
    rng = random.Random(seed)

    def fill(template):
        names = {name: rng.choice("xyh") for name in "abc"}
        activated = rng.choice(ACTIVATIONS).format(rng.choice([names["b"], rng.choice(NORMS)]))
        return (
            template.replace("{activated}", activated)
            .replace("{norm}", rng.choice(NORMS))
            .format(**names)
        )

    def noise(most):
        statements, most = (SHOWING_LAYOUTS, 3 * most) if of_layouts else (STATEMENTS, most)
        for statement in rng.choices(statements, k=rng.randint(0, most)):
            if rng.random() < 0.35 or statement.startswith("raise"):
                yield f"if {fill(rng.choice(CONDITIONS))}:"
                yield f"    {fill(statement)}"
            else:
                yield fill(statement)

    add = rng.choice([[], [], ["y += x"], ["y = y + x"], ["y = m.shortcut(x) + y"]])
    special, first = [], rng.choice(NORMS)
    if kind := not (of_layouts or is_unbroken) and kind_of(seed):
        special, add = [fill(rng.choice(KINDS[kind]))], add or ["y = y + x"]
        first = rng.choice([first, NORMS[0], NORMS[0]])
    lines = [
        "h = y = m.conv(x)",
        *noise(1),
        "y = " + first.format(b="h"),
        *noise(0 if is_unbroken else rng.choice([0, 0, 1] if special else [0, 1, 2])),
        *special,
        *add,
        *noise(0 if is_unbroken else rng.choice([0, 0, 1])),
        rng.choice(["y = ", "y = ", "y = ", "h = "]) + rng.choice(ACTIVATIONS).format("y"),
        *noise(2),
        "return " + rng.choice(["y", "y * 2", "y, h", "y, x"]),
    ]
    if kind == "layers that become shared":
        # torch's gradient is wrong where an eval layer's statistics move before backward.
        lines = [line.replace("m.bn.train(not m.bn.training)", "pass") for line in lines]
    source = "def forward(m, x, extra=None):\n    " + "\n    ".join(lines)
    namespace = dict(globals())
    exec(compile(source, f"<program {seed}>", "exec"), namespace)
    torch.manual_seed(seed)
    model = type("Generated", (Program,), {"forward": namespace["forward"], "source": source})()
    randomized(model)
    # At 0, a constant channel would sit on ReLU's kink, where torch's rounding picks the side.
    nn.init.constant_(model.block[0].bias, 0.1)
    model.instance.bias = nn.Parameter(torch.full((CHANNELS,), 0.1, dtype=torch.float64))
    return model


# Each lays the same values out in another way.
LAYOUTS = [
    torch.clone,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.mT.contiguous().mT,
    lambda x: F.pad(x, (1, 1)).contiguous(memory_format=torch.channels_last)[..., 1:-1],
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
]


def refuse_what_crashes_torch(loss):
    """Before 2.14, its group norm does in channels last, where the input needs no gradient."""
    if torch.__version__ >= "2.14":
        return
    to_do, seen = [loss.grad_fn], {None}
    for node in to_do:
        if node not in seen:
            seen.add(node)
            to_do += [earlier for earlier, _ in node.next_functions]
            if node.name() == "NativeGroupNormBackward0" and node.next_functions[0][0] is None:
                raise RuntimeError("torch's group norm has an input that needs no gradient")


def step(model, call, x, mode, extra, layout=torch.clone):
    """What a step gives and leaves behind, with the stage at which it raised, if it did."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    result = {}
    try:
        with mode():
            outputs = call(argument := layout(leaf), extra)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        result = {
            "outputs": [y.detach().clone() for y in outputs],
            "aliases": [outputs[0].data_ptr() == y.data_ptr() for y in (*outputs, argument)],
            "argument": argument.detach().clone(),
            "kept": None if model.kept is None else model.kept.detach().clone(),
        }
        if losses := [y.sin().sum() for y in outputs if y.requires_grad]:
            refuse_what_crashes_torch(loss := sum(losses))
            loss.backward()
        result["gradients"] = [leaf.grad, *(p.grad for p in model.parameters())]
    except LookupError:
        result["raised as told"] = True
    except RuntimeError as error:
        return None, error
    model.kept = None
    return result | {"state": copy.deepcopy(model.state_dict())}, None


def seen_of_layouts(model, call, x):
    """Values and strides of all that a step gives, and of the gradients as autograd makes them."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_()
    outputs = call(argument := leaf.clone(), None)
    outputs = [*(outputs if isinstance(outputs, tuple) else [outputs]), argument, *model.seen]
    outputs += [] if model.kept is None else [model.kept]
    storages = [y.untyped_storage() for y in outputs]
    with_gradients = [y for y in outputs if y.requires_grad]
    loss = sum(y.sin().sum() for y in with_gradients)
    inputs = [leaf, *model.parameters()]
    gradients = torch.autograd.grad(loss, inputs + with_gradients, allow_unused=True)
    laid_out = [*outputs, *gradients[: len(inputs)]]
    return {
        "values": [*outputs, *gradients, *model.buffers(), torch.rand(1)],
        "strides": [None if y is None else y.stride() for y in laid_out],
        "aliases": [[first is second for first in storages] for second in storages],
    }


def compare_layouts(seed, rewrite):
    """Returns whether torch itself ran the program."""
    original, x = (
        generate(seed, of_layouts=True),
        torch.randn(seed % 3 + 1, CHANNELS, 3, 3).double(),
    )
    model, SWITCHES.on = copy.deepcopy(original), False
    try:
        expected = seen_of_layouts(original, original, x)
    except (RuntimeError, ValueError):
        return False
    note = f"seed {seed}:\n{original.source}\n"
    actual = seen_of_layouts(model, rewrite(model), x)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=lambda text: note + text)
    return True


def compare(seed, rewrite, steps=4, is_unbroken=False):
    """Holds `rewrite(model)`, which returns what to call, against the model over a few steps.

    A program that torch itself refuses ends there. Returns the number of steps that were compared.
    """
    original, kind = generate(seed, is_unbroken=is_unbroken), not is_unbroken and kind_of(seed)
    model = copy.deepcopy(original)
    SWITCHES.on = False
    call, rng = rewrite(model), random.Random(seed)
    # torch's backward refuses most writes to a norm's input, and so would end those programs.
    writes = kind in ("ops that may return their input", "writes with no underscore")
    for done in range(steps):
        training, flag, option, SWITCHES.on, hook = (rng.random() < p for p in (0.75, *[0.3] * 4))
        mode = rng.choice([torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode])
        if writes and done < steps - 1:
            training, mode = rng.random() < 0.5, torch.no_grad
        if kind == "layers that become shared":
            training, mode = True, torch.enable_grad
            for each in (original, model) if done == 2 else ():
                SHARINGS[seed // 14 % len(SHARINGS)](each)
        x = 2 * torch.randn(rng.choice([2, 3]), CHANNELS, 3, 3, dtype=torch.float64)
        extra, hooked = rng.choice([None, None, x]), rng.choice(["bn", "relu", "hooked", "unit"])
        layout, results = LAYOUTS[seed // 3 % len(LAYOUTS)], []
        for each, each_call in (original, original), (model, call):
            each.train(training)
            each.flag, each.options.on = flag, option
            if hook and call is model:  # Dynamo does not look for hooks that come later
                handle = each.get_submodule(hooked).register_forward_hook(lambda m, x, y: y - 1)
            results.append(step(each, each_call, x, mode, extra, layout))
            if hook and call is model:
                handle.remove()
        (expected, _), (actual, error) = results
        if expected is None:
            return done
        note = f"seed {seed}, step {done}:\n{original.source}\n"
        assert error is None, f"{note}{error!r}"
        torch.testing.assert_close(
            actual, expected, rtol=1e-8, atol=1e-8, msg=lambda text, note=note: note + text
        )
    return steps


def compare_under_autocast(seed, rewrite):
    """Rounding to 16 bits moves kinks, so only the outputs' values are held, and loosely.

    Where rounding takes stock itself that far from float32, ours may add only as much to its error.
    Returns whether torch itself ran the program.
    """
    original = generate(seed).float()
    unrounded = copy.deepcopy(original)
    model, x = copy.deepcopy(original), 2 * torch.randn(3, CHANNELS, 8, 8)
    SWITCHES.on, layout = False, LAYOUTS[seed % len(LAYOUTS)]
    call = rewrite(model)
    expected, _ = step(original, original, x, autocast, None, layout)
    if expected is None or "raised as told" in expected:
        return False
    actual, error = step(model, call, x, autocast, None, layout)
    assert error is None, f"seed {seed}:\n{original.source}\n{error!r}"
    for key in "outputs", "gradients":
        types = [[getattr(y, "dtype", None) for y in each[key]] for each in (actual, expected)]
        assert types[0] == types[1], f"seed {seed}:\n{original.source}"
    exact = (step(unrounded, unrounded, x, torch.enable_grad, None, layout)[0] or expected)[
        "outputs"
    ]
    for y, stocks, truth in zip(actual["outputs"], expected["outputs"], exact, strict=True):
        error, bound = (y - stocks).norm(), 0.05 * stocks.norm()
        if (stocks_error := (stocks - truth).norm()) > bound:
            error = (y - truth).norm() - stocks_error
        assert error <= bound, f"seed {seed}:\n{original.source}"
    return True


def autocast():
    return torch.autocast("cpu", torch.bfloat16)
