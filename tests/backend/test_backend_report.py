"""The reports claim no more than they saw."""

import warnings

import pytest
import torch
from torch import nn

import torch_lrn_bn as tlb

BACKEND = "torch_lrn_bn"
pytestmark = pytest.mark.filterwarnings("error:the torch_lrn_bn backend")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    tlb.backend_report(clear=True)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class Breaking(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
            torch._dynamo.graph_break()
        return x


def printed():
    return str(tlb.backend_report()).splitlines()


def test_a_layer_prints_once_for_all_its_graphs():
    compiled = torch.compile(nn.Sequential(Block(2, 2), Block(2, 2)), backend=BACKEND)
    for training, batch in (True, 2), (True, 3), (False, 2):
        compiled.train(training)(torch.randn(batch, 2, 3, 3))
    assert len(tlb.backend_report().layers) == 6
    assert printed() == [
        "0.norm  fused with relu",
        "1.norm  fused with relu",
        "2 normalization layers: 2 converted, 2 of them fused",
    ]


def test_blocks_that_share_a_graph_each_have_a_row():
    torch.compile(Breaking(*(Block(2, 2) for _ in range(3))), backend=BACKEND)(
        torch.randn(2, 2, 3, 3)
    )
    assert tlb.backend_report().fused == ["0.norm", "1.norm", "2.norm"]


def test_layers_past_the_limit_on_recompiling_are_listed():
    model = Breaking(*(Block(width, width + 1) for width in range(2, 14)))
    with torch._dynamo.config.patch(recompile_limit=8):
        torch.compile(model, backend=BACKEND)(torch.randn(2, 2, 3, 3))
    assert printed()[-1] == "12 normalization layers: 8 converted, 8 of them fused"
    assert printed()[-2].startswith("11.norm  left: it is in no graph")


class ChannelNorm(nn.Module):
    def forward(self, x):
        return x / x.amax(dim=1, keepdim=True)


def test_norms_of_other_kinds_are_listed():
    model = nn.Sequential(nn.LayerNorm((3, 3)), Block(2, 2), ChannelNorm())
    torch.compile(model, backend=BACKEND)(torch.randn(2, 2, 3, 3))
    rows = {row.name: row.reason for row in tlb.backend_report().layers}
    assert "layer_norm" in rows["0"] and "ChannelNorm is no batch norm" in rows["2"]


def test_it_warns_once_where_it_has_left_every_norm():
    compiled = torch.compile(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), backend=BACKEND)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in 2, 3:
            compiled(torch.randn(batch, 3))
    assert ["a sequence" in str(w.message) for w in caught if "left every" in str(w.message)] == [
        True
    ]


def test_an_empty_report_says_what_that_means():
    assert "no graph with a norm" in printed()[-1]


@pytest.mark.parametrize("route", ["convert", "backend"])
@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([nn.Mish()], "its activation, mish, is not"),
        ([nn.Tanh()], "its activation, tanh, is not"),
        ([nn.Hardtanh()], "its activation, hardtanh, is not"),
        ([nn.Dropout(0.5), nn.ReLU()], "dropout comes before its activation"),
        ([nn.MaxPool2d(2), nn.ReLU()], "comes before its activation"),
        ([nn.Conv2d(2, 2, 1), nn.ReLU()], "no relu or other activation follows"),
    ],
)
def test_an_activation_that_follows_is_not_denied(route, layers, reason):
    model = nn.Sequential(nn.BatchNorm2d(2), *layers)
    if route == "backend":
        torch.compile(model, backend=BACKEND)(torch.randn(2, 2, 4, 4))
    report = (
        tlb.backend_report() if route == "backend" else tlb.conversion_report(tlb.convert(model))
    )
    assert reason in report.layers[0].reason.lower()


def test_conversion_report_tells_of_inputs_that_were_too_small():
    model = tlb.convert(Block(2, 2), min_elements=100)
    for size, reason in (3, "its last input was under min_elements"), (9, None):
        model(torch.randn(2, 2, size, size))
        assert tlb.conversion_report(model).layers[0].reason == reason


class HasItsOwnGetattr(nn.Module):
    """As the models of diffusers have."""

    def __init__(self, breaks):
        super().__init__()
        self.first, self.inner = nn.GroupNorm(1, 4), nn.Sequential(nn.InstanceNorm2d(4))
        self.before = torch.compiler.disable(torch.sin) if breaks else torch.sin

    def __getattr__(self, name):
        return super().__getattr__(name)

    def forward(self, x):
        return self.inner(self.first(self.before(x)).relu()).relu()


@pytest.mark.parametrize("breaks", [False, True])
def test_a_layer_has_its_name_in_the_model_however_dynamo_came_to_it(breaks):
    torch.compile(HasItsOwnGetattr(breaks), backend="torch_lrn_bn")(torch.randn(2, 4, 3, 3))
    report = tlb.backend_report(clear=True)
    assert [row.name for row in report.layers] == report.fused == ["first", "inner.0"]


def test_past_the_limit_on_recompiling():
    compiled = torch.compile(HasItsOwnGetattr(False), backend="torch_lrn_bn", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in 2, 3, 4:
            compiled(torch.randn(size, 4, 3, 3))
            assert ("limit on recompiling" in str(tlb.backend_report())) == (size == 4)
