"""save_memory, where an output is not what its version counter says, or not ordinary."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from equivalence import CHANNELS, batch, norm, randomized
from torch import nn
from torch.autograd import forward_ad

import torch_lrn_bn as tlb
from torch_lrn_bn import save_memory
from torch_lrn_bn._memory import checksums, hooks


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
    "one value": lambda y: y.data[1, 2, 3, 4].add_(1e-9),
    "two values swapped": lambda y: y.data[0, 0, 0, :2].copy_(y.data[0, 0, 0, :2].flip(0)),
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


@pytest.mark.parametrize("write", sorted(WRITES.keys() - {"rebound"}))
def test_such_a_write_between_two_saves(write):
    def function(x, weight):
        first = (y := layer()(x)) * weight
        WRITES[write](y)
        return (first + y.sin()).sum()

    assert_same_with_it(function, *leaves())


@pytest.mark.parametrize("write", [*WRITES.values(), lambda h: h.add_(1)])
@pytest.mark.parametrize("stem", [lambda x: x * 2, lambda x: layer()(x)])
def test_a_write_to_the_added_tensor_that_only_a_dead_branch_has_saved(stem, write):
    def function(x, weight):
        unused = (h := stem(x)) * weight
        y = tlb.fused_batch_norm(
            x * 3, None, None, data_format="NCHW", side_input=h, activation="relu"
        )
        y = y.y * weight
        write(h)
        return (y + h).sum() + 0 * len(unused)

    assert_same_with_it(function, *leaves())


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


def test_a_device_that_is_not_waited_for_raises_at_the_end_of_backward(monkeypatch):
    monkeypatch.setattr(checksums, "are_at_hand", lambda tensor: False)
    x, weight = leaves()

    def loss_of(write):
        write(y := layer()(x))
        return (y * weight + y.sin()).sum()

    with torch.profiler.profile() as profile:
        assert_same_with_it(lambda *_: loss_of(id), x, weight)
    assert [event.name for event in profile.events()].count("torch_lrn_bn::_checksum") == 2
    with save_memory():
        loss = loss_of(WRITES["one value"])
    with pytest.raises(RuntimeError, match="written to where autograd does not see it"):
        loss.backward()
    assert x.grad is not None


def test_the_backend_takes_no_checksum_of_what_its_graph_proves_safe():
    def forward(x):
        return F.pad(F.group_norm(x * 2, 2).relu(), (1, 1)).sin().sum()

    torch.compiler.reset()
    compiled, x = torch.compile(forward, backend="torch_lrn_bn"), leaves()[0]
    compiled(x)
    with torch.profiler.profile() as profile, save_memory() as saved:
        compiled(x).backward()
    assert saved.bytes > 0 and not [e for e in profile.events() if "checksum" in e.name]


def test_an_output_that_had_to_be_kept_is_not_counted():
    x, weight = leaves()
    with pytest.warns(UserWarning, match="saves nothing"), save_memory() as saved:
        (y := layer()(x)).data[0, 0, 0, 0] = 5
        loss = y * weight
    assert saved.bytes == 0 and loss.requires_grad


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
    hooks.state.recipes[y.untyped_storage()]().stream, y = first, y.detach().clone()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: running[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: log.append((s, "holds it")))
    assert torch.equal(*torch.autograd.grad(loss, weight), y)
    assert log == [(first, "has computed"), (second, "waits for", first), (second, "holds it")]
