"""The compile backends. The uncompiled model is the measure."""

import copy
import pickle
import subprocess
import sys

import networks
import pytest
import torch
import torch.nn.functional as F
from blocks import Block, statements
from equivalence import CHANNELS, assert_same, batch, conv, norm, randomized
from other_libraries import FAMILIES
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lrn_bn as tlb

BACKEND, INDUCTOR = "torch_lrn_bn", "torch_lrn_bn_inductor"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    tlb.backend_report(clear=True)


def compiled_pair(model, backend=BACKEND, **options):
    original = randomized(model)
    return original, torch.compile(copy.deepcopy(original), backend=backend, **options)


def fused(model, x):
    """What one graph fuses, on a copy of the model."""
    torch.compile(copy.deepcopy(model), backend=BACKEND)(x.clone())
    patterns = [row.fused for row in tlb.backend_report(clear=True).layers if row.fused]
    torch.compiler.reset()
    return patterns


def op_names(call, *args):
    call(*args)  # compiles
    with torch.profiler.profile() as profile:
        call(*args)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    make, patterns, more = FAMILIES[family]
    original, compiled = compiled_pair(nn.Sequential(conv(), make()))
    assert fused(original, batch()) == patterns + more
    assert_same(original, compiled)
    assert not {"aten::batch_norm", "aten::relu_", "aten::silu_"} & op_names(compiled, batch())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("make", [networks.resnet, networks.Inception, networks.Dense])
def test_networks_in_train_and_eval(make, layout):
    original, compiled = compiled_pair(make(), fullgraph=True)
    x = batch().contiguous(memory_format=layout)
    assert_same(original, compiled, x)
    assert not {"aten::batch_norm", "aten::relu_", "aten::avg_pool3d"} & op_names(compiled, x)


def test_the_kernel_counts_the_batch():
    original, compiled = compiled_pair(nn.Sequential(norm(), nn.ReLU()))
    assert_same(original, compiled)
    assert "aten::add_" not in op_names(compiled, batch())


PATTERNS = {
    "return m.bn(x) + x": ["add"],
    "return F.relu6(m.bn(x) + x).mul_(2)": ["add + relu6"],
    "s = x * 2; y = F.silu(s + m.bn(x)); return y, s.neg_()": ["add + silu"],
    "y = m.bn(x); z = y.relu_(); return y, z": ["relu"],
    "y = m.bn(x); y += m.shortcut(x); return m.relu(y)": ["add + relu"],
    "return m.relu(m.bn(x) + m.other(x))": ["add + relu"],
    "return m.relu(m.bn(x.transpose(2, 3))).contiguous().view(3, -1)": ["relu"],
    "return F.gelu(F.batch_norm(x, None, None, training=True))": ["gelu"],
    "v = x[:1, :, :1, :1].detach(); return F.silu(v + v * (h := x * 2)), h.zero_()": ["silu"],
    "y = m.bn(x); return m.relu(y), y": [],
    "y = m.bn(x); y += m.bn.running_mean[:, None, None].expand_as(x) * 1; return m.relu(y)": [],
    "y = m.bn(h := x * 2); return m.relu(y + m.bn(x))": ["add + relu"],
    "return m.relu(m.bn(x) + x.float())": [],
    "return m.relu(m.bn(x) + x[:1])": [],
    "y = m.bn(x); with torch.no_grad(): return m.relu(y)": [],
    "s = x * 2; y = m.bn(x) + s; s.zero_(); return m.relu(y)": ["add + relu"],
}


@pytest.mark.parametrize("source", PATTERNS)
def test_patterns(source):
    original, compiled = compiled_pair(Block(statements(source)))
    assert fused(original, batch()) == PATTERNS[source]
    assert_same(original, compiled)


def test_an_input_that_is_overwritten_before_the_add():
    source = "h = x * 2; y = m.bn(h); s = F.leaky_relu(h[:], 0.5, True); return m.relu(y + s)"
    original, compiled = compiled_pair(Block(statements(source)))
    x = batch()
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), original(x))


@pytest.mark.parametrize(
    "source",
    [
        "y = m.relu(m.bn(x)) * 1; return y + torch.vmap(torch.sin)(y)",
        "y = m.relu(m.bn(x)); return y + torch.func.grad(lambda v: v.sin().sum())(y)",
        "return F.silu(m.bn(x)).transpose_(1, 2)",
        "return m.bn(x).unsqueeze_(0).relu()",
        "return F.local_response_norm(x, 3).transpose_(1, 2)",
        "v = x[:1, :, :1, :1].detach().transpose(1, 3) * 1; y = x.detach()[..., :4] * v + v; "
        "return y * x[..., :4], v.transpose_(1, 3)",
        "s = x[:, :, :, :1] * 2; y = m.relu(m.bn(x[:, :, :1]) + s); return y, s.transpose_(2, 3)",
    ],
)
def test_transforms_and_tensors_that_are_reshaped_in_place(source):
    assert_same(*compiled_pair(Block(statements(source))))


def test_this_packages_own_layers():
    ours = tlb.nn.FusedBatchNorm(CHANNELS), nn.SiLU(), tlb.nn.SyncBatchNorm(CHANNELS), nn.ReLU()
    rest = tlb.nn.LRN(1), tlb.nn.FusedBatchNorm(CHANNELS, activation="gelu"), nn.ReLU()
    original, compiled = compiled_pair(
        nn.Sequential(*ours, *rest, tlb.convert(networks.Residual()))
    )
    assert fused(original, batch()) == ["silu", "relu", "gelu", "relu", "add + relu"]
    assert_same(original, compiled)


def test_the_model_is_not_changed_and_keeps_torchs_rules():
    model = randomized(networks.resnet())
    original, before = copy.deepcopy(model), pickle.dumps(model)
    model.compile(backend=BACKEND)
    assert [type(module) for module in model.modules()] == list(map(type, original.modules()))
    assert b"torch_lrn_bn" not in before + pickle.dumps(model)
    for x in torch.full_like(batch(), torch.nan), batch()[:0]:
        model(x), original(x)
    assert model[1].running_mean.isnan().all()
    torch.testing.assert_close(model.state_dict(), original.state_dict(), equal_nan=True)


def test_dynamic_shapes_and_a_cumulative_average():
    model = nn.Sequential(networks.resnet(), norm(), nn.LeakyReLU(0.2), nn.LocalResponseNorm(3))
    original, compiled = compiled_pair(model, dynamic=True)
    for shape in (3, CHANNELS, 5, 6), (5, CHANNELS, 7, 8):
        assert_same(original, compiled, batch(shape))
    rows = tlb.backend_report().layers
    assert len(rows) == 2 * 8 and all(row.converted for row in rows)
    assert sum(bool(row.fused) for row in rows) == 2 * 6
    assert_same(*compiled_pair(nn.Sequential(norm(momentum=None), nn.ReLU())))


def test_a_graph_break():
    source = "y = m.bn(x); torch._dynamo.graph_break(); return m.relu(m.other(m.relu(y)))"
    original, compiled = compiled_pair(Block(statements(source)))
    assert fused(original, batch()) == ["relu"]
    assert_same(original, compiled)


def test_autocast():
    model = nn.Sequential(
        networks.resnet(), nn.LocalResponseNorm(3), conv(), FAMILIES["frozen resnet"][0]()
    )
    original, x = randomized(model).float(), batch().float()
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = torch.compile(copy.deepcopy(original), backend=BACKEND)(x), original(x)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.03 * expected.max().item())
    assert all(row.converted for row in tlb.backend_report().layers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_its_random_numbers_and_counts_as_torchs_layers_do(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    block = nn.Sequential(conv(), norm(), nn.ReLU(), nn.Dropout(0.5), conv())
    original, compiled = compiled_pair(Checkpointed(block))
    assert fused(original, batch().requires_grad_()) == ["relu"]
    assert_same(original, compiled)


def test_what_has_no_kernel_stays_and_the_report_says_why():
    model = nn.Sequential(nn.Sequential(norm()), nn.ReLU()).to("meta")
    assert torch.compile(model, backend=BACKEND)(batch().float().to("meta")).is_meta
    assert str(tlb.backend_report()).splitlines()[0] == "0.0  left: there is no kernel for meta"


def test_inductor_gets_the_rest_and_in_eval_everything_that_folds():
    original, compiled = compiled_pair(networks.Residual(project=True), INDUCTOR)
    assert_same(original, compiled)
    training, evaluation = (tlb.backend_report().layers[part : part + 3] for part in (0, 3))
    assert [row.fused for row in training] == ["relu", "add + relu", None]
    assert all("Inductor" in row.reason for row in evaluation)


FIRST_COMPILE = """
import torch, torch._inductor.config as config
from torch import nn
config.force_disable_caches = True
blocks = [m for _ in range(2) for m in (nn.Conv2d(80, 80, 3), nn.BatchNorm2d(80), nn.ReLU())]
model, x = nn.Sequential(*blocks), torch.randn(2, 80, 7, 7)
for config.layout_optimization in True, False:
    torch.compiler.reset()
    (compiled := torch.compile(model, backend="torch_lrn_bn_inductor"))(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x)
    norms = [e for e in profile.events() if e.name == "torch_lrn_bn::fused_batch_norm"]
    print({event.structured_input_strides[0][1] == 1 for event in norms})
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its profiler may not show strides")
def test_the_ops_get_the_layout_that_inductor_is_set_to_choose_from_the_first_compile_on():
    done = subprocess.run([sys.executable, "-c", FIRST_COMPILE], capture_output=True, text=True)
    assert done.stdout.split() == ["{True}", "{False}"], done.stderr


def test_it_needs_no_import_and_no_compiler(tmp_path):
    program = (
        "import sys, torch\n"
        "class Model(torch.nn.Sequential):\n"
        "    def forward(self, x): return self[1](self[0](x))\n"
        "model = Model(torch.nn.BatchNorm1d(2), torch.nn.SiLU())\n"
        "model.compile(backend='torch_lrn_bn')\n"
        "model(torch.randn(3, 2)).sum().backward()\n"
        "print(sys.modules['torch_lrn_bn'].backend_report().fused)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env={"PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "['0']\n", done.stderr


def test_lrn_with_other_layouts_and_even_windows():
    def function(x):
        return F.local_response_norm(x.transpose(2, 3), 4, 0.5, k=2.0)

    x = batch()
    actual, expected = torch.compile(function, backend=BACKEND)(x), function(x)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert tlb.backend_report().layers[0].converted
