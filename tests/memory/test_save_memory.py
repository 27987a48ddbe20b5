"""save_memory: the same bits, with fewer tensors kept."""

import contextlib
import copy
import gc
import threading
import weakref

import networks
import pytest
import torch
import torch.nn.functional as F
from equivalence import CHANNELS, batch, conv, convert, norm, randomized, step
from other_libraries import FAMILIES
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb
from torch_lrn_bn import save_memory

MODELS = {name: make for name, (make, _, _) in FAMILIES.items()}
MODELS |= {"resnet": networks.resnet, "dense": networks.Dense, "inception": networks.Inception}
ROUTES = {"convert": convert, "backend": lambda m: torch.compile(m, backend="torch_lrn_bn")}


class Saving(nn.Sequential):
    def forward(self, x):
        with save_memory():
            return self[0](x)


def assert_same_bits(model, x=None):
    x = batch() if x is None else x
    for training in True, False:
        twin = copy.deepcopy(model)
        expected = step(twin.train(training), (x,), {})
        torch.testing.assert_close(
            step(Saving(model).train(training), (x,), {}), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("route", ROUTES)
def test_the_bits_are_the_same(route, name):
    torch.compiler.reset()
    assert_same_bits(
        ROUTES[route](randomized(nn.Sequential(conv(), norm(), nn.ReLU(), MODELS[name]())))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_on_every_device(device, dtype, activation):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = tlb.nn.FusedBatchNorm(CHANNELS, activation=activation)

        def forward(self, x):
            y = tlb.lrn(self.norm(x.sin(), x), 1).sin()
            return tlb.fused_batch_norm(y, None, None, activation=activation).y.square().cpu()

    model = nn.Sequential(tlb.nn.BatchNorm2d(CHANNELS), Residual()).to(device)
    assert_same_bits(model, (batch() + 1000).to(device, dtype))


def layer(activation="relu"):
    return randomized(tlb.nn.FusedBatchNorm(CHANNELS, activation=activation))


def recomputations(call):
    with torch.profiler.profile() as profile:
        call()
    names = [event.name for event in profile.events()]
    return names.count("torch_lrn_bn::_fused_batch_norm_output") + names.count("torch_lrn_bn::lrn")


@pytest.mark.parametrize(
    "produce",
    [
        lambda x: layer()(x),
        lambda x: layer()(x.sin(), x),
        lambda x: tlb.lrn(x),
        lambda x: tlb.fused_batch_norm(x, None, None).y,
    ],
)
def test_an_output_and_its_views_are_freed_and_recomputed_once(produce):
    x = batch().requires_grad_()
    with save_memory(), save_memory():
        y = produce(x * 2)
        loss = y.sin().sum() + y[1:, :, ::2].cos().sum() + y.flatten(1).T.square().sum()
    memory = weakref.ref(y.untyped_storage())
    del y
    assert memory() is None
    assert recomputations(lambda: loss.backward(retain_graph=True)) == 1
    first = x.grad.clone()
    assert recomputations(loss.backward) == 1
    assert torch.equal(x.grad, 2 * first)


def test_nothing_outlives_backward_or_waits_for_the_collector():
    gc.disable()
    try:
        with save_memory():
            x = batch().requires_grad_() * 2
            y = layer()(x)
            loss, memory = y.sin().sum(), weakref.ref(x.untyped_storage())
            del x
            loss.backward()
            assert memory() is None
    finally:
        gc.enable()


def test_a_recipe_keeps_no_side_input_alive():
    x = batch().requires_grad_()
    with save_memory():
        side = x * 3
        loss, memory = layer()(x, side).sin().sum(), weakref.ref(side.untyped_storage())
    del side
    assert memory() is None and recomputations(loss.backward) == 0


def test_a_long_chain_of_residuals():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = layer()

        def forward(self, x):
            for _ in range(400):
                x = self.norm(x.sin(), x)
            return x

    assert_same_bits(Chain(), batch((2, CHANNELS, 1, 2)))


def under_no_grad(y):
    with torch.no_grad():
        return y.mul_(2)


@pytest.mark.parametrize(
    "change", [torch.relu_, lambda y: y[0].zero_(), under_no_grad, lambda y: y.detach().neg_()]
)
def test_an_output_that_was_changed_is_kept(change):
    class Changing(nn.Sequential):
        def forward(self, x):
            change(y := self[0](x))
            return y.sin()

    assert_same_bits(Changing(layer("silu")))


@pytest.mark.parametrize("victim", ["x", "side", "other"])
def test_a_change_to_what_backward_needs_is_autograds_error(victim):
    tensors = {name: batch().requires_grad_() * 1 for name in ("x", "side", "other")}
    with save_memory():
        tensors["side"].sin()
        loss = (layer("silu")(tensors["x"], tensors["side"]) * tensors["other"]).sum()
    tensors[victim].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_statistics_that_move_before_backward():
    frozen, weight, x = layer().eval(), batch().requires_grad_(), batch()
    with save_memory():
        y = frozen(x)
        loss = (y * weight).sum()
    frozen.train()(batch())
    frozen.bias.data.add_(1)
    assert torch.equal(*torch.autograd.grad(loss, weight), y)


def test_double_backward_and_autocast():
    model, x = convert(randomized(networks.resnet())).float(), batch().float().requires_grad_()
    results = []
    for context in contextlib.nullcontext, save_memory:
        with context(), torch.autocast("cpu", torch.bfloat16):
            y = copy.deepcopy(model)(x)
            (first,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        results.append((first, *torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints_inside_and_around(inside, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    def network(wrap):
        torch.manual_seed(0)
        return convert(randomized(nn.Sequential(layer(), Checkpointed(wrap(networks.resnet())))))

    x, plain = batch(), network(nn.Sequential)
    saving = Saving(network(nn.Sequential)) if inside else network(Saving)
    torch.testing.assert_close(step(saving, (x,), {}), step(plain, (x,), {}), rtol=0, atol=0)


def test_it_holds_for_one_thread():
    losses = []
    with save_memory():
        thread = threading.Thread(target=lambda: losses.append(layer()(batch()).sin().sum()))
        thread.start()
        thread.join()
    assert recomputations(losses[0].backward) == 0


@pytest.mark.parametrize("inside", [False, True])
def test_where_it_cannot_act_results_stay_right(inside):
    torch.compiler.reset()
    model, x = nn.Sequential(layer(), conv().double()), batch()
    twin = copy.deepcopy(model)
    compiled = (
        torch.compile(Saving(twin), backend="aot_eager")
        if inside
        else Saving(torch.compile(twin, backend="aot_eager"))
    )
    torch.testing.assert_close(step(compiled, (x,), {}), step(model, (x,), {}))

    def loss(x):
        with save_memory():
            return F.silu(tlb.lrn(x)).sum()

    assert torch.func.grad(loss)(x).isfinite().all()


def kept_tensors(call, x):
    """How many storages of the size of `x` a forward pass saves."""
    storages = set()

    def note(tensor):
        if tensor.shape == x.shape:
            storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call(x)
    return len(storages)


class Summing(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.norm, self.activation, self.last = conv(), norm(), activation, conv()

    def forward(self, x):
        return self.last(self.activation(self.norm(self.first(x)) + x))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "activation", [nn.LeakyReLU(0.1, True), nn.LeakyReLU(), nn.ReLU6(), nn.SiLU(True), nn.GELU()]
)
def test_a_residual_block_keeps_no_more_than_stock_even_without_it(route, activation):
    torch.compiler.reset()
    original, x = randomized(Summing(activation)), batch().requires_grad_()
    fused = ROUTES[route](copy.deepcopy(original))
    torch.testing.assert_close(step(fused, (x.detach(),), {}), step(original, (x.detach(),), {}))
    assert kept_tensors(fused, x) <= kept_tensors(original, x)


def test_a_sum_is_recomputed_where_the_layer_keeps_the_added_tensor_itself():
    x = batch().requires_grad_()
    with save_memory():
        loss = layer("silu")(x, x * 2).square().sum()
    assert recomputations(loss.backward) == 1
