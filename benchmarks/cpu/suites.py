"""Each suite yields rows: a label, and the contenders to time against each other."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import nn

import torch_lrn_bn

from . import small_network, workloads
from .onednn_peer import OneDnnPeer
from .report import COMPILED, FLOOR, ONEDNN, OPS, OURS, STOCK
from .tensorflow_peer import TensorFlowPeer
from .timing import Step, Timer, timer
from .workloads import BATCH_NORM_SHAPES, LRN_SHAPES, Case, cases, forward_backward

Rows = Iterator[tuple[str, dict[str, Timer]]]
MakeLayer = Callable[[], nn.Module]


@dataclass(frozen=True)
class Peers:
    compile: bool
    tensorflow: TensorFlowPeer | None
    onednn: OneDnnPeer | None


def _timers(steps: dict[str, Step]) -> dict[str, Timer]:
    return {name: timer(step) for name, step in steps.items()}


def _training_timers(case: Case, layers: dict[str, nn.Module], inputs: int = 1) -> dict[str, Timer]:
    tensors, gradient = [case.randn().requires_grad_() for _ in range(inputs)], case.randn()
    steps = {name: forward_backward(layer, tensors, gradient) for name, layer in layers.items()}
    return _timers({FLOOR: workloads.floor(tensors[0], gradient)} | steps)


def _against_peers(
    work: str, case: Case, ours: nn.Module, stock: MakeLayer, peers: Peers
) -> tuple[str, dict[str, Timer]]:
    layers = {OURS: ours, STOCK: stock()}
    if peers.compile:
        layers[COMPILED] = workloads.compiled(stock())
    operands = workloads.Operands(case)
    steps = {OPS: workloads.ops_alone(work, operands)}
    step = peers.onednn.step(work, operands) if peers.onednn else None
    if step and workloads.agrees(step, steps[OPS]):
        steps[ONEDNN] = step
    timers = _training_timers(case, layers) | _timers(steps)
    return str(case), timers | (peers.tensorflow.timers(work, case) if peers.tensorflow else {})


def _our_lrn(size: int = 5, beta: float = 0.75) -> nn.Module:
    return torch_lrn_bn.nn.LocalResponseNorm(size, beta=beta)


def lrn(peers: Peers) -> Rows:
    """LRN, size 5, beta 0.75"""
    for case in cases(LRN_SHAPES, torch.float32):
        yield _against_peers("lrn", case, _our_lrn(), partial(nn.LocalResponseNorm, 5), peers)


def _hard_lrn_steps(case: Case) -> dict[str, Step]:
    rectified, poisoned, gradient = case.randn().relu_(), case.randn(), case.randn()
    poisoned[torch.rand_like(poisoned) < 0.01] = torch.nan
    no_bias = torch_lrn_bn.nn.LocalResponseNorm(5, k=0.0)
    return {
        "bias 0 after ReLU": forward_backward(no_bias, [rectified.requires_grad_()], gradient),
        "1% NaN": forward_backward(_our_lrn(), [poisoned.requires_grad_()], gradient),
    }


def lrn_variants(_: Peers) -> Rows:
    """Other LRN settings, against size 5, beta 0.75 and float32"""
    for case in cases(LRN_SHAPES, torch.float32):
        layers = {OURS: _our_lrn()}
        layers |= {f"beta {beta}": _our_lrn(beta=beta) for beta in (0.5, 1.0, 0.6)}
        layers |= {f"radius {radius}": _our_lrn(2 * radius + 1) for radius in (5, 64)}
        narrow = _training_timers(replace(case, dtype=torch.bfloat16), {OURS: _our_lrn()})
        timers = _training_timers(case, layers) | {"bfloat16": narrow[OURS]}
        yield str(case), timers | _timers(_hard_lrn_steps(case))


def _batch_norm_rows(work: str, all_cases: list[Case], peers: Peers) -> Rows:
    activation = work.partition("-")[2] or None
    for case in all_cases:
        stock = partial(workloads.StockBatchNorm, case, activation)
        yield _against_peers(work, case, workloads.our_batch_norm(case, activation), stock, peers)


def _resnet_cases() -> list[Case]:
    return list(cases(BATCH_NORM_SHAPES, torch.float32, torch.bfloat16))


def _relu_layers(case: Case) -> dict[str, nn.Module]:
    return {
        OURS: workloads.our_batch_norm(case, "relu"),
        STOCK: workloads.StockBatchNorm(case, "relu"),
    }


def bn_relu(peers: Peers) -> Rows:
    """Batch norm + ReLU, training"""
    shapes = [*BATCH_NORM_SHAPES, *workloads.MOBILE_SHAPES]
    return _batch_norm_rows("bn-relu", list(cases(shapes, torch.float32, torch.bfloat16)), peers)


def _smooth_rows(activation: str, peers: Peers) -> Rows:
    for case in cases(workloads.MOBILE_SHAPES + BATCH_NORM_SHAPES[1::2], torch.float32):
        stock = partial(workloads.StockBatchNorm, case, activation)
        layers = {OURS: workloads.our_batch_norm(case, activation), STOCK: stock()}
        if peers.compile:
            layers[COMPILED] = workloads.compiled(stock())
        yield str(case), _training_timers(case, layers)


def bn_silu(peers: Peers) -> Rows:
    """Batch norm + SiLU, training"""
    return _smooth_rows("silu", peers)


def bn_hardswish(peers: Peers) -> Rows:
    """Batch norm + Hardswish, training"""
    return _smooth_rows("hardswish", peers)


def bn(peers: Peers) -> Rows:
    """Batch norm alone, training"""
    shapes = [*BATCH_NORM_SHAPES, *workloads.ODD_CHANNEL_SHAPES, *workloads.MATRIX_SHAPES]
    narrow = cases(BATCH_NORM_SHAPES[1::2], torch.float16)
    return _batch_norm_rows("bn", [*cases(shapes, torch.float32), *narrow], peers)


def bn_add_relu(_: Peers) -> Rows:
    """Batch norm + add + ReLU, training"""
    for case in _resnet_cases():
        yield str(case), _training_timers(case, _relu_layers(case), inputs=2)


def bn_frozen(_: Peers) -> Rows:
    """Frozen batch norm + ReLU"""
    for case in _resnet_cases():
        layers = {name: m.eval().requires_grad_(False) for name, m in _relu_layers(case).items()}
        yield str(case), _training_timers(case, layers)


def bn_inference(_: Peers) -> Rows:
    """Batch norm + ReLU, inference (forward only)"""
    for case in _resnet_cases():
        x, layers = case.randn(), _relu_layers(case)
        yield str(case), _timers({n: workloads.inference(m.eval(), x) for n, m in layers.items()})


def _group_norm_rows(work: str, shapes: Sequence[workloads.Shape], peers: Peers) -> Rows:
    activation = work.partition("-")[2]
    for case in cases(shapes, torch.float32, torch.bfloat16):
        ours = workloads.our_group_norm(case, activation)
        stock = partial(workloads.StockGroupNorm, case, activation)
        yield _against_peers(work, case, ours, stock, replace(peers, tensorflow=None))


def gn_silu(peers: Peers) -> Rows:
    """Group norm + SiLU"""
    return _group_norm_rows("gn-silu", workloads.GROUP_NORM_SHAPES, peers)


def in_leaky_relu(peers: Peers) -> Rows:
    """Instance norm + leaky ReLU"""
    return _group_norm_rows("in-leaky_relu", workloads.INSTANCE_NORM_SHAPES, peers)


def in_prelu(peers: Peers) -> Rows:
    """Instance norm + PReLU"""
    for case in cases(workloads.INSTANCE_NORM_SHAPES, torch.float32, torch.bfloat16):
        stock = partial(workloads.StockGroupNorm, case, "prelu")
        layers = {OURS: workloads.our_group_norm(case, "prelu"), STOCK: stock()}
        if peers.compile:
            layers[COMPILED] = workloads.compiled(stock())
        yield str(case), _training_timers(case, layers)


def _channel_norm_rows(
    work: str, ours: Callable[[int], nn.Module], shapes: Sequence[workloads.Shape], peers: Peers
) -> Rows:
    for case in cases(shapes, torch.float32):
        stock = partial(workloads.StockChannelNorm, case.channels, case.dtype, work)
        layers = {OURS: ours(case.channels), STOCK: stock()}
        if peers.compile:
            layers[COMPILED] = workloads.compiled(stock())
        yield str(case), _training_timers(case, layers)


def ln_gelu(peers: Peers) -> Rows:
    """Layer norm over channels + GELU"""
    ours = partial(torch_lrn_bn.nn.FusedLayerNorm, activation="gelu")
    return _channel_norm_rows("ln", ours, workloads.PIXEL_NORM_SHAPES, peers)


def rms_silu(peers: Peers) -> Rows:
    """RMS norm over channels + SiLU"""
    ours = partial(torch_lrn_bn.nn.FusedRMSNorm, activation="silu")
    return _channel_norm_rows("rms", ours, workloads.PIXEL_NORM_SHAPES, peers)


def grn(peers: Peers) -> Rows:
    """GRN"""
    ours = torch_lrn_bn.nn.GlobalResponseNorm
    return _channel_norm_rows("grn", ours, workloads.RESPONSE_NORM_SHAPES, peers)


def ln_sequences(_: Peers) -> Rows:
    """A transformer's own layer norm"""
    for shape, dtype in product(workloads.SEQUENCE_SHAPES, (torch.float32, torch.bfloat16)):
        case = Case(shape, dtype, channels_last=False)
        ours = torch_lrn_bn.nn.FusedLayerNorm(shape[-1], dtype=dtype, data_format="NHWC")
        yield (
            str(case),
            _training_timers(case, {OURS: ours, STOCK: nn.LayerNorm(shape[-1], dtype=dtype)}),
        )


def relu_grad(_: Peers) -> Rows:
    """relu_grad, with x * g as the floor"""
    for shape in BATCH_NORM_SHAPES:
        for dtype in (torch.float32, torch.bfloat16):
            case = Case(shape, dtype, channels_last=False)
            tensors = case.randn(), case.randn()
            ours = partial(torch_lrn_bn.relu_grad, *tensors)
            yield str(case), _timers({FLOOR: partial(torch.mul, *tensors), OURS: ours})


def tiny(_: Peers) -> Rows:
    """A tiny batch norm + ReLU, where host overhead decides"""
    case = Case((2, 16, 4, 4), torch.float32, channels_last=False)
    timers = _training_timers(case, _relu_layers(case))
    yield str(case), {name: timers[name] for name in (OURS, STOCK)}


def host(peers: Peers) -> Rows:
    """25 residual blocks on a (2, 8, 2, 2) input, and an MLP at batch 128; one thread"""
    threads = torch.get_num_threads()
    one_thread, restore = (partial(torch.set_num_threads, count) for count in (1, threads))
    for network, training in product(small_network.NETWORKS, (True, False)):
        steps = small_network.steps(network, training, peers.compile)
        timers = {name: timer(step, seconds=0) for name, step in steps.items()}
        label = f"{network}, {'training' if training else 'inference_mode'}"
        yield label, {name: _under(one_thread, restore, burst) for name, burst in timers.items()}


def waiting(_: Peers) -> Rows:
    """What `convert` gains by waiting for the activation, in four convolutions with their norms"""
    for training, activation, power in product((True, False), (nn.ReLU, nn.SiLU), range(14, 23)):
        label = f"{'training' if training else 'inference_mode'}, {activation.__name__}, 2^{power}"
        yield label, _timers(small_network.waiting_steps(1 << power, activation, training))


def chains(_: Peers) -> Rows:
    """What the backend gains by channels last, in chains of convolution, batch norm and ReLU"""
    for name, length in product(small_network.CHAINS, (1, 2, 4, 8)):
        yield f"{name}, {length}", _timers(small_network.chain_steps(name, length))


def _under(setting: Callable[[], None], restore: Callable[[], None], burst: Timer) -> Timer:
    def run() -> float:
        setting()
        try:
            return burst()
        finally:
            restore()

    return run


def settings(_: Peers) -> Rows:
    """One thread, and each other instruction set"""
    threads, chosen = torch.get_num_threads(), torch_lrn_bn.get_instruction_set()

    def restore() -> None:
        torch.set_num_threads(threads)
        torch_lrn_bn.set_instruction_set(chosen)

    changes = {"one thread": partial(torch.set_num_threads, 1)}
    for name in torch_lrn_bn.instruction_sets():
        if name != chosen:
            changes[name] = partial(torch_lrn_bn.set_instruction_set, name)
    rows = [(f"LRN {case}", case, _our_lrn()) for case in cases(LRN_SHAPES[1:2], torch.float32)]
    for case in cases(BATCH_NORM_SHAPES[1::2], torch.float32, torch.bfloat16):
        rows.append((f"BN + ReLU {case}", case, workloads.our_batch_norm(case, "relu")))
    for label, case, layer in rows:
        timers = _training_timers(case, {OURS: layer})
        yield label, timers | {n: _under(c, restore, timers[OURS]) for n, c in changes.items()}


def _large_cases(*dtypes: torch.dtype) -> Iterator[Case]:
    for case in cases([*BATCH_NORM_SHAPES, *workloads.MOBILE_SHAPES], *dtypes):
        if math.prod(case.shape) * case.dtype.itemsize > 10**7:
            yield case


def bn_silu_bfloat16(_: Peers) -> Rows:
    """Batch norm + SiLU's ops on over 10 MB of bfloat16"""
    for case in _large_cases(torch.bfloat16):
        operands = workloads.Operands(case)
        floor = workloads.floor(operands.x, operands.gradient)
        yield str(case), _timers({OURS: workloads.ops_alone("bn-silu", operands), FLOOR: floor})


def scaling(_: Peers) -> Rows:
    """Ten times the batch"""
    for name, shape in (("LRN", LRN_SHAPES[1]), ("BN + ReLU", BATCH_NORM_SHAPES[1])):
        for case in cases([shape], torch.float32):
            layer = _our_lrn() if name == "LRN" else workloads.our_batch_norm(case, "relu")
            larger = _training_timers(
                replace(case, shape=(10 * shape[0], *shape[1:])), {OURS: layer}
            )
            timers = _training_timers(case, {OURS: layer})
            yield f"{name} {case}", timers | {"ten times": larger[OURS], "its floor": larger[FLOOR]}


SUITES: dict[str, Callable[[Peers], Rows]] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        lrn,
        bn_relu,
        gn_silu,
        in_leaky_relu,
        in_prelu,
        ln_gelu,
        rms_silu,
        grn,
        ln_sequences,
        lrn_variants,
        bn_silu,
        bn_hardswish,
        bn,
        bn_add_relu,
        bn_frozen,
        bn_inference,
        relu_grad,
        tiny,
        host,
        waiting,
        chains,
        settings,
        bn_silu_bfloat16,
        scaling,
    )
}
