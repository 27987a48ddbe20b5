"""A model that does something, after convert(), that tracing did not see."""

import random
import threading
import types
import weakref

import networks
import pytest
import torch
from equivalence import assert_same, batch, conv, convert, fused_calls, norm, pair
from torch import nn
from torch.utils._pytree import tree_map_only

from torch_lrn_bn import conversion_report, revert


class Steered(nn.Module):
    """A method that is replaced after convert() gets past every guard."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), norm()

    def forward(self, x):
        y = self.bn(h := self.conv(x))
        return self.finish(x, h, y)

    def finish(self, x, h, y):
        return (y + x).relu()


def steer(detour, *models):
    for model in models:
        model.finish = types.MethodType(detour, model)


def store(m, x, h, y):
    m.kept = y
    return y.relu()


def add_in_place_and_return(m, x, h, y):
    y += x
    return {"sum": [y]}


def use_without_grad_first(m, x, h, y):
    with torch.no_grad():
        scale = y.relu().max()
    return y * scale


@pytest.mark.parametrize(
    "detour",
    [
        store,
        add_in_place_and_return,
        use_without_grad_first,
        lambda m, x, h, y: y,
        lambda m, x, h, y: nn.functional.relu6(y + x).mul_(2),
        lambda m, x, h, y: x,
        lambda m, x, h, y: (y.relu(), y),
        lambda m, x, h, y: (y + x).relu() * y,
        lambda m, x, h, y: (y.relu(), (y + x).relu(), y + x),
        lambda m, x, h, y: torch.cat([y, y.relu_()]),
        lambda m, x, h, y: m.bn(y).relu(),
        lambda m, x, h, y: m.bn(x).relu() + y,
        lambda m, x, h, y: y.add_(y).relu(),
        lambda m, x, h, y: (x * 2).add_(y).relu(),
    ],
)
def test_an_unseen_path_computes_the_same(detour):
    original, converted = pair(Steered())
    assert fused_calls(converted, batch()) == ["add + relu"]
    steer(detour, original, converted)
    for model in original, converted:  # a placeholder that got out settles at its first use
        model.register_forward_hook(lambda m, x, y: tree_map_only(torch.Tensor, torch.clone, y))
    assert_same(original, converted)
    if detour is store:
        torch.testing.assert_close(converted.kept * 1, original.kept)
        assert type(converted.kept) is torch.Tensor


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize(
    "detour",
    [
        lambda m, x, h, y: Doubled.apply(y),
        lambda m, x, h, y: torch.tensor(y),
        lambda m, x, h, y: (h.zero_(), y.relu()),
        lambda m, x, h, y: (y + (side := x * 2), side.zero_())[0].relu(),
    ],
)
def test_an_unseen_path_that_cannot_be_served_raises_until_converted_again(detour):
    original, converted = pair(Steered().eval())
    steer(detour, original, converted)
    x = batch()
    with pytest.raises(RuntimeError, match=r"Call convert\(\) again"):
        converted(x)
    torch.testing.assert_close(convert(converted)(x), original(x))


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.doubled = norm(), False

    def forward(self, x):
        y = self.bn(x)
        return (Doubled.apply(y) if self.doubled else y).relu()


def test_a_changed_attribute_suspends_fusion():
    original, converted = pair(Switched())
    original.doubled = converted.doubled = True
    assert conversion_report(converted).fused == []
    assert_same(original, converted)
    converted.doubled = False
    with converted.bn.register_forward_hook(print):
        assert conversion_report(converted).layers[0].reason == "bn has a hook"
    assert fused_calls(converted, batch()) == ["relu"]


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = norm(), norm()

    def forward(self, x, skip=None, *, raw=False):
        y = self.first(x)
        y = self.second((y if skip is None else y + skip).relu())
        return Doubled.apply(y) if raw else y.relu()


def test_optional_arguments():
    original, converted = pair(Optional())
    assert fused_calls(converted, batch()) == ["relu"]
    assert fused_calls(converted, batch(), batch()) == ["add + relu"]
    assert_same(original, converted)
    assert_same(original, converted, batch(), batch(), raw=True)


class DoubledReLU(nn.Module):
    def forward(self, x):
        return Doubled.apply(x).relu()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m[3], "relu", DoubledReLU()),
        lambda m: setattr(m[3].relu, "forward", Doubled.apply),
        lambda m: setattr(m[3], "bn2", nn.Identity()),
        lambda m: setattr(m[3], "bn2", norm().double()),
        lambda m: setattr(m[4], "projection", DoubledReLU()),
        lambda m: m.insert(2, DoubledReLU()),
        lambda m: m.__delitem__(2),
        lambda m: m[3].projection.append(DoubledReLU()),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_modules_replaced_after_converting(change):
    original, converted = pair(networks.resnet())
    change(original)
    change(converted)
    assert_same(original, converted)


def test_a_new_head_leaves_the_rest_fused():
    _, converted = pair(networks.resnet())
    converted.append(nn.Flatten())
    assert len(fused_calls(converted, batch())) == 5


class OutOfPlaceResidual(networks.NestedResidual):
    """Backward hooks forbid working in place."""

    def forward(self, x):
        return self.activation(self.body(x) + self.shortcut(x))


@pytest.mark.parametrize("name", ["", "body", "body.1", "body.1.norm", "activation", "shortcut"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward"])
@pytest.mark.parametrize("convert_last", [True, False])
def test_hooks_see_and_change_the_same_values(name, kind, convert_last):
    original, converted = pair(OutOfPlaceResidual())
    seen = {original: [], converted: []}
    for model, values in seen.items():

        def hook(module, *tensors, values=values):
            value = tensors[-1] if kind == "forward" else tensors[0][0]
            assert type(value) is torch.Tensor
            values.append(value.clone())
            return value - 1 if kind == "forward" else (value - 1,)

        handle = getattr(model.get_submodule(name), f"register_{kind}_hook")(hook)
    if convert_last:
        convert(revert(converted))
    assert seen[converted] == []
    assert_same(original, converted)
    torch.testing.assert_close(seen[converted], seen[original])
    handle.remove()
    assert len(fused_calls(converted, batch())) == 2


def test_global_hooks_see_every_output():
    x, seen = batch(), []
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(y.clone())):
        for model in pair(networks.resnet()):
            model(x)
    torch.testing.assert_close(seen[len(seen) // 2 :], seen[: len(seen) // 2])


def test_a_layer_called_on_its_own_is_a_plain_batch_norm():
    original, converted = pair(networks.resnet())
    assert_same(original[1], converted[1])
    assert_same(original[:2], converted[:2])


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.calls, self.log = norm(), 0, {"outputs": []}
        self.meter = types.SimpleNamespace(total=0)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        for parameter in self.parameters():
            parameter.data.mul_(0.9)
        y = self.bn(x + random.random() * 0 + torch.rand(())).relu()
        self.log["outputs"].append(y.detach())
        self.meter.total += y.sum().detach()
        return y * self.calls


def test_side_effects_happen_in_each_call_and_not_in_convert():
    original, converted = pair(Busy())
    generators = random.getstate(), torch.get_rng_state()
    convert(converted)
    assert random.getstate() == generators[0]
    assert torch.equal(torch.get_rng_state(), generators[1])
    assert (converted.calls, converted.log, converted.meter.total) == (0, {"outputs": []}, 0)
    assert_same(original, converted)
    torch.testing.assert_close(converted.log, original.log)
    torch.testing.assert_close(converted.meter.total, original.meter.total)
    assert fused_calls(converted, batch()) == ["relu"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_that_raised_leaves_the_model_usable(error):
    def fail(*args):
        raise error

    original, converted = pair(Steered())
    x = batch()
    for model in original, converted:
        steer(fail, model)
        with pytest.raises(error):
            model(x)
        del model.finish
    assert_same(original, converted)
    assert type(converted.bn(batch())) is torch.Tensor


def test_another_thread_is_not_drawn_into_a_running_forward():
    _, converted = pair(Steered().eval())
    results = []

    def call_from_thread(m, x, h, y):
        thread = threading.Thread(target=lambda: results.append(type(m.bn(h))))
        thread.start()
        thread.join()
        return y.relu()

    steer(call_from_thread, converted)
    assert fused_calls(converted, batch()) == ["relu"]
    assert results == [torch.Tensor]


def test_a_fused_layers_input_is_freed_as_soon_as_it_has_run():
    model = convert(nn.Sequential(conv(), norm(), nn.ReLU(inplace=True), conv()).double())
    references, alive = [], []
    model[0].register_forward_hook(lambda m, x, y: references.append(weakref.ref(y)))
    model[3].register_forward_pre_hook(lambda m, x: alive.append(references[0]() is not None))
    with torch.no_grad():
        assert fused_calls(model, batch()) == ["relu"]
    assert alive == [False]


def test_second_derivatives():
    results = []
    x = batch().requires_grad_()
    for model in pair(networks.resnet()):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), x))
    torch.testing.assert_close(*results)
