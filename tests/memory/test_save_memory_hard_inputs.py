"""save_memory, where an output is not what its version counter says, or not ordinary."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from equivalence import CHANNELS, batch, norm, randomized
from torch import nn
from torch.autograd import forward_ad

import torch_lrn_bn as tlb
from torch_lrn_bn import _samples, save_memory
from torch_lrn_bn._memory import hooks


def layer():
    torch.manual_seed(1)
    return randomized(tlb.nn.BatchNorm2d(CHANNELS))


def assert_same_with_it(function, *leaves):
    results = []
    for context in contextlib.nullcontext, save_memory:
        with context():
            loss = function(*leaves)
        results.append((loss, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def leaves(shape=(3, CHANNELS, 16, 16), layout=torch.contiguous_format):
    return [batch(shape).contiguous(memory_format=layout).requires_grad_() for _ in range(2)]


def rebind_twice(y):
    y.data = y.data.clamp(-1, 1)
    y.data = y.data.sign()


WRITES = {
    "data": lambda y: y.data.sign_(),
    "rebound": rebind_twice,
    "numpy": lambda y: y.detach().numpy().__imul__(2),
    "dlpack": lambda y: torch.from_dlpack(y.detach()).add_(1),
    "one channel": lambda y: y.data[:, 1].zero_(),
    "one sample": lambda y: y.data[-1].zero_(),
    "nan": lambda y: y.data.fill_(torch.nan),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("user", [torch.mul, lambda y, w: layer()(y) * w])
def test_a_write_that_the_counter_misses(write, layout, user):
    def function(x, weight):
        WRITES[write](y := layer()(x))
        return user(y, weight).sum()

    for _ in range(5):  # the allocator may hand out an address again
        assert_same_with_it(function, *leaves(layout=layout))


def test_an_all_reduce_of_an_output(tmp_path):
    def function(x, weight):
        y = layer()(x)
        dist.all_reduce(y.detach())
        y.data.mul_(2)  # as a second rank's equal share would have
        return (y * weight).sum()

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_same_with_it(function, *leaves())
    finally:
        dist.destroy_process_group()


def test_such_a_write_to_the_norms_input_is_an_error():
    x, weight = leaves()
    with save_memory():
        loss = (layer()(x) * weight).sum()
    x.data.neg_()
    with pytest.raises(RuntimeError, match="written to where autograd does not see it"):
        torch.autograd.grad(loss, weight)


def test_such_a_write_after_the_output_was_saved_leaves_the_true_gradient():
    x, weight = leaves()
    with save_memory():
        loss = ((y := layer()(x)) * weight).sum()
    expected = y.detach().clone()
    y.data.sign_()
    assert torch.equal(*torch.autograd.grad(loss, weight), expected)


def test_a_device_that_is_not_waited_for_checks_in_backward(monkeypatch):
    monkeypatch.setattr(_samples, "are_at_hand", lambda tensor: False)
    monkeypatch.setattr(_samples, "are_same", None)
    x, weight = leaves()
    assert_same_with_it(lambda x, weight: (layer()(x) * weight).sum(), x, weight)
    with save_memory():
        (y := layer()(x)).data.sign_()
        loss = (y * weight).sum()
    assert torch.equal(*torch.autograd.grad(loss, weight, retain_graph=True), y)  # it is alive
    del y
    with pytest.raises(RuntimeError, match="written to where autograd does not see it"):
        loss.backward()


@pytest.mark.parametrize("shape", [(0, CHANNELS, 2, 2), (2, CHANNELS, 1, 1), (3, CHANNELS, 9, 9)])
def test_nans_and_few_values_are_no_change(shape):
    x, weight = leaves(shape)
    x.data[:, 0] = torch.nan
    assert_same_with_it(lambda x, weight: (layer()(x) * weight).sum(), x, weight)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: torch.view_as_complex(y).conj().imag,
        lambda y: torch.view_as_complex(y).conj(),
        lambda y: y.to_sparse().relu().to_dense(),
        lambda y: torch.vmap(torch.sin)(y),
        lambda y: torch.nested.as_nested_tensor(y).relu().to_padded_tensor(0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_that_are_more_than_their_memory(view):
    def function(x, weight):
        return (view(layer()(x)) * weight.sum()).sum().real

    assert_same_with_it(function, *leaves((3, CHANNELS, 5, 2)))


def test_torchs_zero_tensor():
    def twice(x, weight):
        loss = (layer()(x) * weight).abs().sum()
        for _ in range(2):
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss

    def forwards(x, weight):
        with forward_ad.dual_level():
            y = (layer()(forward_ad.make_dual(x, x.detach().cos())) * weight).abs()
            return sum(forward_ad.unpack_dual(y)).sum()

    for function in twice, forwards:
        assert_same_with_it(function, *leaves())


@pytest.mark.parametrize("recurrent", [nn.LSTM, nn.GRU])
def test_dynamo_does_not_compile_the_hooks(recurrent):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).relu().flatten(2))[0]

    def frames(context):
        torch.compiler.reset()
        twin = copy.deepcopy(model)
        with context():
            y = torch.compile(twin, backend="torch_lrn_bn")(x)
        traced = torch._dynamo.convert_frame.FRAME_COUNTER
        return traced, torch.autograd.grad(y.sum(), list(twin.parameters()))

    model, x = randomized(Model(norm(), recurrent(25, 3))), batch()
    torch.testing.assert_close(frames(save_memory), frames(contextlib.nullcontext), rtol=0, atol=0)


def test_without_the_getter_of_hooks_it_warns(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    with pytest.warns(UserWarning, match="saves nothing") as caught:
        assert_same_with_it(lambda x, weight: (layer()(x) * weight).sum(), *leaves())
    assert caught[0].filename == __file__


def test_another_stream_waits_for_the_output(monkeypatch):
    """With stand-ins for streams. tests/cuda has real ones."""

    class Stream:
        device = None

        def wait_stream(self, other):
            log.append((self, "waits for", other))

    @contextlib.contextmanager
    def on(stream):
        running.append(stream)
        yield
        log.append((running.pop(), "has computed"))

    first, second = Stream(), Stream()
    log, running, (x, weight) = [], [second], leaves()
    with save_memory():
        loss = ((y := layer()(x)) * weight).sum()
    hooks.state.recipes[y.untyped_storage()]().stream = first
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: running[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: log.append((s, "holds it")))
    assert torch.equal(*torch.autograd.grad(loss, weight), y)
    assert log == [(first, "has computed"), (second, "waits for", first), (second, "holds it")]


@pytest.mark.parametrize("shape", [(256, 8, 16, 16), (64, 16, 32, 32), (30, 7, 15, 9)])
def test_the_samples_come_from_every_channel_in_both_layouts(shape):
    places, channels = _samples.places_in(torch.empty(shape)), set(range(shape[1]))
    assert set((places % shape[1]).tolist()) == channels
    assert set((places // (shape[2] * shape[3]) % shape[1]).tolist()) == channels
