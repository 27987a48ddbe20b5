"""Races, streams, graphs, devices and memory. Most of this needs a real GPU."""

import pytest
import torch
from emulation import emulator
from gpu_workload import SHAPES, make_inputs, same_bits, step

import torch_lrn_bn

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def needs_gpus(count):
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return lambda test: pytest.mark.cuda(skip(test))


@pytest.mark.emulation
@each_shape
def test_the_order_of_threads_and_blocks_changes_no_bit(shape):
    inputs, results = make_inputs(shape, "cpu"), []
    for order in emulator.ORDERS:
        with emulator.emulate(order):
            results.append(step(*inputs))
    assert all(same_bits(results[0], other) for other in results[1:])


@pytest.mark.emulation
@each_shape
@pytest.mark.parametrize("multiprocessors", [1, 46, 170])
def test_any_number_of_multiprocessors(shape, multiprocessors):
    inputs = make_inputs(shape, "cpu", torch.float32)
    with emulator.emulate(multiprocessors=multiprocessors):
        actual = step(*inputs)
    torch.testing.assert_close(actual, step(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.emulation
@each_shape
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(
    ("mode", "launches", "allocations"), [("train", 4, 8), ("eval", 3, 7), ("freeze", 2, 7)]
)
def test_launches_and_allocations_of_a_step(shape, activation, mode, launches, allocations):
    layer = getattr(torch_lrn_bn.nn.FusedBatchNorm(shape[1], activation=activation), mode)()
    x, dy = torch.randn(2, *shape)
    leaves = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    with emulator.emulate() as library, torch.profiler.profile() as profile:
        before = library.emulation_launches()
        torch.autograd.grad(layer(x), leaves, dy)
        assert library.emulation_launches() - before == launches
    assert [event.name for event in profile.events()].count("aten::empty_strided") <= allocations


@pytest.mark.emulation
@pytest.mark.parametrize(
    ("groups", "shape", "forward", "backward"),
    [
        (None, (8, 16, 14, 14), 1, 1),
        (None, (128, 64), 1, 1),
        (None, (1, 2, 300, 300), 2, 2),
        (None, (9000, 8), 2, 2),
        (4, (2, 40, 16, 16), 1, 2),  # the last adds up the parameters' gradients
        (6, (2, 6, 32, 32), 1, 2),
        (1, (1, 2, 300, 300), 3, 5),
    ],
)
def test_one_launch_where_a_block_holds_a_channel_or_group(groups, shape, forward, backward):
    ours, x = torch_lrn_bn.nn, torch.randn(shape, requires_grad=True)
    layer = ours.FusedGroupNorm(groups, shape[1]) if groups else ours.FusedBatchNorm(shape[1])
    with emulator.emulate() as library:
        before = library.emulation_launches()
        y = layer(x)
        assert library.emulation_launches() - before == forward
        y.backward(torch.ones_like(y))
        assert library.emulation_launches() - before == forward + backward


@pytest.mark.emulation
@pytest.mark.parametrize("shape", [(8, 16, 14, 14), (128, 64), (1, 2, 300, 300), (9000, 8)])
def test_statistics_alone_have_the_bits_of_a_whole_call(shape):
    x, ops = torch.randn(shape) + 3, torch.ops.torch_lrn_bn
    with emulator.emulate():
        alone = ops._batch_norm_statistics(
            x, None, None, 0.0, 1, None, None, None, 0.1, True, False, None
        )
        whole = ops.fused_batch_norm(x, None, None, channel_dim=1, float64_reserves=True)[3:]
    assert all(map(torch.equal, alone, whole))


@pytest.mark.emulation
def test_a_failed_allocation_after_a_fault_is_not_called_out_of_memory():
    petabytes = torch.ones(8).expand(2**50, 8)
    with emulator.emulate() as library:
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            torch_lrn_bn.lrn(petabytes)
        library.emulation_set_device(132, True)
        with pytest.raises(RuntimeError, match=r"^CUDA error: an illegal memory access"):
            torch_lrn_bn.lrn(petabytes)


@needs_gpus(1)
@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_repeats_give_the_same_bits(shape, dtype):
    inputs = make_inputs((64 * shape[0], *shape[1:]), "cuda", dtype)
    first = step(*inputs)
    for _ in range(200):
        assert all(map(torch.equal, first, step(*inputs)))


@needs_gpus(1)
@each_shape
def test_kernels_run_on_the_current_stream(shape):
    layer, tensors = make_inputs(shape, "cuda")
    expected = step(layer, tensors)
    late = [torch.zeros_like(tensor) for tensor in tensors]
    ballast = torch.zeros(2**28, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Allocating from the driver can wait for the device, so fill this stream's cache first.
        step(layer, late)
        # A kernel on any other stream would overtake this work, and read zeros.
        for _ in range(100):
            ballast.add_(1)
        for destination, source in zip(late, tensors, strict=True):
            destination.copy_(source)
        results = step(layer, late)
    torch.cuda.synchronize()
    assert same_bits(results, expected)


@needs_gpus(1)
@each_shape
def test_a_captured_graph_replays_on_new_inputs(shape):
    """Capture also fails on any copy to the host, any sync and any use of the default stream."""
    layer, static = make_inputs(shape, "cuda")
    step(layer, static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, static)
    for _ in range(3):
        for tensor in static:
            tensor.normal_()
        graph.replay()
        assert same_bits(results, step(layer, static))


@needs_gpus(2)
def test_kernels_run_on_the_device_of_their_tensors():
    layer, tensors = make_inputs(SHAPES[0], "cuda:0")
    expected = step(layer, tensors)
    results = step(layer.to("cuda:1"), [tensor.to("cuda:1") for tensor in tensors])
    assert {result.device.index for result in results} == {1}
    assert torch.cuda.current_device() == 0
    assert same_bits(results, expected)


@needs_gpus(1)
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="scale"):
        torch_lrn_bn.fused_batch_norm(torch.ones(2, 3, device="cuda"), *torch.ones(2, 3))


@needs_gpus(1)
def test_running_out_of_memory_raises_torchs_error_and_can_be_survived():
    inputs = make_inputs(SHAPES[0], "cuda")
    expected = step(*inputs)
    terabytes = torch.ones(8, device="cuda").expand(2**37, 8)
    layer = torch_lrn_bn.nn.FusedBatchNorm(8, device="cuda")
    for function in (torch_lrn_bn.lrn, torch_lrn_bn.relu, layer):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            function(terabytes)
    assert layer.num_batches_tracked.item() == 0
    assert same_bits(step(*inputs), expected)


@needs_gpus(1)
def test_steps_on_two_streams_at_once_do_not_meet():
    inputs = [make_inputs((64 * outer, *rest), "cuda") for outer, *rest in SHAPES[:2]]
    expected, streams = [step(*each) for each in inputs], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for _ in range(50):
        for each, stream, wanted in zip(inputs, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((step(*each), wanted))
    torch.cuda.synchronize()
    assert all(same_bits(*pair) for pair in results)
