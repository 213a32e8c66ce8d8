"""Models that are not plain eager ones, and models whose work is hidden."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import flopsx
from tests.helpers import Calls, batch, linear, macs, needs_torchscript, observe, with_torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
TOKENS = torch.zeros(2, 5, dtype=torch.long)

FORMS = {
    "scripted": lambda model: torch.jit.script(model),
    "traced": lambda model: torch.jit.trace(model, TOKENS),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "exported": lambda model: torch.export.export(model, (TOKENS,)).module(),
}


@pytest.mark.parametrize(
    "form", [*map(with_torchscript, ("scripted", "traced", "frozen")), "exported"]
)
def test_every_form_is_measured_on_made_up_tokens(form):
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False)).eval()
    model[1].weight = model[0].weight
    profile = flopsx.measure(FORMS[form](model), input_shape=(2, 5))
    assert profile[""].forward.macs == 10 * 16 * 100
    if form == "frozen":
        assert "frozen weights" in [each.kind for each in profile.caveats]
    else:
        assert profile.total.params == 1600


class Forking(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.spare = linear(), linear(), linear()

    def forward(self, x):
        future = torch.jit.fork(self.left, x)
        return self.right(x) + torch.jit.wait(future)


@needs_torchscript
def test_forked_work_and_its_backward_belong_to_the_scripted_module():
    model = nn.Sequential(torch.jit.script(Forking()))
    profile = flopsx.measure(model, batch(), backward=True, repeat=3)
    assert macs(profile["0"]) == (3 * 1024, 3 * 1024, 0)
    assert [each.name for each in profile.unused_parameters] == ["0.spare.weight"]


@pytest.mark.parametrize("scripted", [False, with_torchscript(True)])
def test_measure_leaves_lazy_and_scripted_buffers_unused(scripted):
    model = torch.jit.script(nn.BatchNorm1d(8)) if scripted else nn.LazyBatchNorm1d()
    flopsx.measure(model, batch() + 5)
    assert (model.running_mean.tolist(), model.num_batches_tracked) == ([0] * 8, 0)
    assert not model._forward_pre_hooks


class WithRegions(nn.Module):
    @flopsx.region("whole")
    def forward(self, x):
        with flopsx.region("part", macs=3):
            y = functional.relu(x)
        return y


@needs_torchscript
def test_a_module_with_regions_can_be_scripted():
    assert torch.jit.script(WithRegions())(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_a_region_from_compiled_code_counts_in_eager_code():
    make = torch.compile(lambda x: (flopsx.region("late", macs=7), x + 1), backend="eager")
    late, _ = make(batch())
    assert observe(late(lambda: None))["late"].forward.macs == 7


@pytest.mark.parametrize("fullgraph", [False, True])
def test_step_in_compiled_code_compiles_no_more(fullgraph, recwarn):
    torch._dynamo.reset()
    model, graphs = linear(), []
    with flopsx.profile(model) as profiler:

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph)
        def step(x):
            y = model(x)
            profiler.step()
            return y

        for _ in range(12):
            step(batch())
    assert (len(graphs), profiler.result().steps) == (1, 1 if fullgraph else 12)
    assert any("fullgraph" in str(each.message) for each in recwarn) == fullgraph


def test_a_replaced_module_keeps_its_costs_but_not_its_parameters():
    model = nn.Sequential(linear())

    def run():
        model(batch())
        model[0] = nn.Sequential(linear(8, 2))
        model(batch())

    profile = observe(run, model)
    assert (profile[""].params, profile[""].forward.macs) == (16, 512 + 64)
    assert [(each.kind, each.count) for each in profile.caveats] == [("removed modules", 1)]


def test_a_shape_that_comes_to_dominate_gets_a_row():
    model = linear()
    lengths = [*range(3, 100), *[1, 2] * 500]
    profile = observe(lambda: [model(torch.ones(n, 8)) for n in lengths], model)
    calls = {op.shapes and op.shapes[0][0]: op.calls for op in profile.ops if op.macs}
    assert (len(calls), sum(calls.values())) == (19, len(lengths))
    assert min(calls[1], calls[2]) > 470


class Bypassing(nn.Linear):
    def forward(self, x):
        return x.new_empty(len(x), self.out_features)


class FusedAttention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q_proj, self.attend = linear(8, 8), attend

    def forward(self, x):
        return self.attend(self.q_proj(x))


class ChannelAttention(nn.Sequential):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Bypassing(8, 8), "Bypassing (0)"),
        (lambda: FusedAttention(torch.empty_like), "FusedAttention (0)"),
        (lambda: FusedAttention(lambda q: q @ q.T), None),
        (lambda: ChannelAttention(linear(), nn.Sigmoid()), None),
        (lambda: Calls(lambda self, x: self.expert(x[:0]), expert=linear()), None),
        (lambda: Calls(flopsx.region("k", macs=9)(lambda s, x: s.a(x)), a=Bypassing(8, 8)), None),
    ],
)
def test_a_module_that_should_have_multiplied_is_named(make, named):
    profile = flopsx.measure(nn.Sequential(make()), batch())
    assert [each.subject for each in profile.caveats] == ([named] if named else [])
    assert profile.analysis.is_lower_bound == bool(named)


def test_a_declared_cost_is_held_against_the_peak_of_the_other_products():
    model = linear().bfloat16()
    profile = observe(flopsx.region("k", macs=488)(lambda: model(batch().bfloat16())), model)
    analysis = profile.with_peaks("bf16=2G,fp32=1G").analysis
    assert analysis.mfu == pytest.approx(1e-6 / profile.wall_seconds)
