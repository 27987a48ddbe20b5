"""Public architectures through both routes. It needs their libraries: run it with `make survey`."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import reference
import torch
from equivalence import FusedCalls, convert
from torch import nn
from torch.overrides import TorchFunctionMode

import torch_lrn_bn as tlb
from benchmarks.architectures import ARCHITECTURES, SHAPES, WITHOUT_BATCH_NORM, loss_of, tensors_in

ACTIVATIONS = {"relu", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish", "gelu", "prelu"}
ROUTES = {
    # In float64 it would not choose channels last by itself.
    "backend": partial(torch.compile, backend="torch_lrn_bn", options={"channels_last": True}),
    "convert": convert,
}
rows, reasons = {}, {}


class Census(TorchFunctionMode):
    """Counts the calls of norms, and those whose result goes to an activation and nowhere else."""

    def __init__(self):
        super().__init__()
        self.outputs, self.users = [], {}

    def saw_norm(self, output):
        self.outputs.append(output)  # so that no other tensor gets its id
        self.users[id(output)] = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        for tensor in tensors_in(args) if isinstance(result, torch.Tensor) else ():
            users = self.users.get(id(tensor))
            if (
                users is not None
                and "done" not in users
                and not (name.startswith("dropout") and result is tensor)
            ):
                users += [name.rstrip("_")] + ["done"] * (result is tensor)
        if name in ("batch_norm", "group_norm", "instance_norm"):
            self.saw_norm(result)
        return result


def count_norms(model, x):
    model, census = copy.deepcopy(model), Census()
    for layer in model.modules():
        if "FrozenBatchNorm" in type(layer).__name__:
            layer.register_forward_hook(lambda _, args, output: census.saw_norm(output))
    with census:
        model(x)
    users = [[name for name in names if name != "done"] for names in census.users.values()]
    return len(users), sum(len(names) == 1 and names[0] in ACTIVATIONS for names in users)


def step(model, call, x, context=contextlib.nullcontext):
    torch.manual_seed(1)
    model.zero_grad()
    with context():
        output = call(x := x.clone().requires_grad_())
    loss_of(output).backward()
    return {
        "outputs": [y.detach() for y in tensors_in(output)],
        "gradients": [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)],
        "statistics": [buffer.clone() for buffer in model.buffers()] or [torch.ones(())],
    }


def assert_close_in_norm(actual, expected):
    """Against the largest value of its kind, as some gradients are zero but for rounding."""
    for kind, tensors in expected.items():
        atol = 1e-8 * max(tensor.abs().max().item() for tensor in tensors if tensor.numel())
        torch.testing.assert_close({kind: actual[kind]}, {kind: tensors}, rtol=0, atol=atol)


def randomized(model):
    """Some initialisations zero a branch, or put every value on a kink."""
    for layer in model.double().modules():
        if getattr(layer, "running_mean", None) is not None or isinstance(layer, nn.GroupNorm):
            nn.init.uniform_(layer.weight, 0.5, 1)
            nn.init.normal_(layer.bias, std=0.2)
    return model.train()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_both_routes_match_the_original_in_float64(name):
    torch.compiler.reset()
    original = randomized(ARCHITECTURES[name]())
    is_volume = len(SHAPES.get(name, ())) == 5
    shape = (
        (2, 1, 32, 32, 32) if is_volume else (2, 3, 32, 32) if name in SHAPES else (3, 3, 64, 64)
    )
    x = torch.randn(shape, dtype=torch.float64)
    row = list(count_norms(original, x))
    for route in ROUTES.values():
        stock, model = copy.deepcopy(original), copy.deepcopy(original)
        call = route(model)
        for training in (False, True):
            torch.compiler.reset()  # Dynamo gives up on YOLO in eval, and would stay so
            results = (step(m.train(training), c, x) for m, c in ((model, call), (stock, stock)))
            assert_close_in_norm(*results)
        state = copy.deepcopy(model.state_dict())
        plain = step(model, call, x)
        model.load_state_dict(state)
        torch.testing.assert_close(step(model, call, x, tlb.save_memory), plain, rtol=0, atol=0)
        if call is model:
            with FusedCalls() as calls:
                pickle.loads(pickle.dumps(model))(x.clone().requires_grad_())
            patterns = calls.patterns
            assert repr(tlb.revert(model)) == repr(original)
        else:
            torch.compiler.reset()
            tlb.backend_report(clear=True)
            call(x)
            layers = tlb.backend_report().layers
            patterns = [layer.fused for layer in layers if layer.fused]
            reasons[name] = {layer.name: layer.reason for layer in layers if not layer.fused}
        direct = sum(pattern in (*reference.NAMES, "prelu") for pattern in patterns)
        row += [direct, len(patterns) - direct]
    rows[name] = row
    print(f"\n| {name} | {' | '.join(map(str, row))} |", end="", flush=True)


def test_nearly_every_norm_before_an_activation_is_fused():
    totals = [sum(column) for column in zip(*rows.values(), strict=True)]
    print(f"\n| all {len(rows)} | {' | '.join(map(str, totals))} |")
    print(
        "The columns: norms, those before an activation, and for each route fused and with an add"
    )
    _, before_activation, by_backend, _, by_convert, _ = totals
    assert by_backend >= 0.98 * before_activation and by_convert >= 0.95 * before_activation


def test_nearly_every_group_and_instance_norm_before_an_activation_is_fused():
    for name in rows.keys() & WITHOUT_BATCH_NORM.keys():
        _, before_activation, by_backend, _, by_convert, _ = rows[name]
        assert min(by_backend, by_convert) >= 0.95 * before_activation > 0, (name, reasons[name])


def test_timms_own_tools_and_layers():
    from timm.layers import norm_act

    model = tlb.convert_sync_batchnorm(ARCHITECTURES["timm mobilenetv2_100"]())
    assert sum(isinstance(layer, tlb.nn.SyncBatchNorm) for layer in model.modules()) == 52
    x = torch.randn(2, 3, 32, 32)
    expected = model.eval()(x)
    frozen = norm_act.freeze_batch_norm_2d(copy.deepcopy(model))
    torch.testing.assert_close(convert(frozen)(x), expected)
    assert len(tlb.conversion_report(frozen).fused) == 35
    for tool in norm_act.convert_sync_batchnorm, norm_act.freeze_batch_norm_2d:
        fused = nn.Sequential(tlb.nn.FusedBatchNorm(4, activation="relu"))
        with pytest.raises(RuntimeError, match="would lose its activation"):
            tool(tlb.convert_sync_batchnorm(fused))


def test_monais_tensors_are_fused():
    from monai.data import MetaTensor

    original = randomized(ARCHITECTURES["monai BasicUNet"]())
    x = MetaTensor(torch.randn(2, 3, 32, 32, dtype=torch.float64), meta={"name": "scan"})
    model = convert(copy.deepcopy(original))
    with FusedCalls() as calls:
        y = model(x)
    assert (len(calls.patterns), type(y), y.meta["name"]) == (18, MetaTensor, "scan")
    torch.testing.assert_close(y.as_tensor(), original(x).as_tensor())
