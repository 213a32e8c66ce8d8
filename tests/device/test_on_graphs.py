"""Captured graphs, with each source of times. `model` takes 4 ms and then 1, and has 512 MACs."""

import pytest
import torch
from torch import nn

import flopsx
from flopsx.capture.steps.sources.finder import StepFinder
from flopsx.options import Options
from tests.device.common import batch, layer, ms, observe
from tests.helpers import Calls, assert_consistent, macs

pytestmark = pytest.mark.parametrize("timing", ["events", "kernels"])


@pytest.fixture
def model(sim):
    return nn.Sequential(layer(sim), nn.Tanh())


@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize("skip", [0, 1])
def test_each_replay_counts_what_was_captured(sim, capture, model, timing, skip, detail):
    x = batch(sim)
    with flopsx.profile(model, skip=skip, timing=timing, detail=detail) as profiler:
        graph = capture(lambda: model(x))
        profiler.step()
        graph.replay()
        with flopsx.region("decode"):
            graph.replay(), graph.replay()
    assert sim.count("synchronizations") == 0
    profile = profiler.result()
    assert_consistent(profile)
    assert [node.calls for node in profile.modules] == [3, 3, 3]
    assert (profile.total.forward.seconds, profile["decode"].forward.seconds) == (ms(15), ms(10))
    assert (profile.uncounted, profile.analysis.is_lower_bound) == ((), False)
    if detail == "op":
        assert (profile["0"].forward.macs, profile["decode"].forward.macs) == (1536, 1024)
    times = [profile[name].forward.kernel_seconds for name in "01"]
    assert times == ([ms(12), ms(3)] if timing == "kernels" else [None, None])
    kinds = [each.kind for each in profile.caveats]
    assert kinds == (["replays timed whole"] if timing == "events" else [])


def test_a_whole_training_step_keeps_its_phases(sim, capture, model, timing):
    optimizer, x, ones = torch.optim.SGD(model.parameters(), foreach=False), batch(sim), None
    sim.kernels_take(add=0.25)
    ones = torch.empty(4, 16, device=sim.device())

    def run():
        graph = capture(lambda: (model(x).backward(ones), optimizer.step()))
        graph.replay(), graph.replay()

    profile = observe(sim, run, model, timing=timing)
    assert (macs(profile["0"]), profile.total.optimizer.flops) == ((1024, 1024, 0), 2 * 128)
    if timing == "kernels":
        costs = (profile["0"].backward, profile["1"].backward, profile.total.optimizer)
        assert [cost.kernel_seconds for cost in costs] == [ms(8), ms(4), ms(0.5)]


def test_a_module_that_replays_its_own_graph_is_called_once(sim, capture, model, timing):
    graphs = []
    outer = Calls(lambda self, x: graphs[0].replay() if graphs else self.inner(x), inner=model)
    x = batch(sim)
    profile = observe(
        sim, lambda: (graphs.append(capture(lambda: outer(x))), outer(x)), outer, timing=timing
    )
    assert [node.calls for node in profile.modules] == [1, 1, 1, 1]
    assert profile["inner.0"].forward.macs == 512


def test_unseen_kernels_declared_costs_and_two_graphs(sim, capture, timing):
    def forward(_, x):
        sim.launch_unseen(2, "triton_scan")
        with flopsx.region("fused", macs=50):
            sim.launch_unseen(3)
        x.tanh()

    model, x = nn.Sequential(Calls(forward), nn.Identity()), batch(sim)

    def run():
        first, second = capture(lambda: model(x)), capture(x.tanh)
        second.replay(), first.replay(), second.replay()

    profile = observe(sim, run, model, timing=timing)
    assert (profile["0"].forward.macs, profile.total.forward.seconds) == (50, ms(8))
    if timing == "kernels":
        assert {(op.name, op.module): op.kernel_seconds for op in profile.ops} == {
            ("kernel::triton_scan", "0"): ms(2),
            ("region::fused", "0"): ms(3),
            ("aten::tanh", "0"): ms(1),
            ("aten::tanh", None): ms(2),
            ("graph::replay", None): None,
        }


def test_a_graph_from_before_the_profile_is_not_guessed_at(sim, capture, model, timing):
    x = batch(sim)
    with flopsx.profile(model):
        graph = capture(lambda: model(x))
    profile = observe(sim, lambda: (x.tanh(), graph.replay(), graph.replay()), timing=timing)
    assert (profile.total.forward.seconds, profile.analysis.is_lower_bound) == (ms(11), True)
    listed = {op.name: (op.calls, op.kernel_seconds) for op in profile.uncounted}
    by_name = {"kernel::aten::mm": (2, ms(8)), "kernel::aten::tanh": (2, ms(2))}
    assert listed == {"graph::replay": (2, None)} | (by_name if timing == "kernels" else {})


@pytest.mark.parametrize("options", [{"skip": 2}, {"every": 2}, {"skip": 1, "every": 2}])
def test_replays_keep_their_times_across_skipped_steps(sim, capture, model, timing, options):
    x = batch(sim)
    with flopsx.profile(model, timing=timing, **options) as profiler:
        graph = capture(lambda: model(x))
        for _ in range(4):
            graph.replay()
            profiler.step()
    assert (profiler.result().total.forward.seconds, sim.cupti("enabled")) == (ms(2 * 5), 0)


def test_a_graph_that_an_earlier_profile_has_silenced_is_named(sim, capture, model, timing):
    x = batch(sim)
    with flopsx.profile(model, timing="kernels"):
        graph = capture(lambda: model(x))
    kinds = [each.kind for each in observe(sim, graph.replay, timing=timing).caveats]
    assert ("silent graphs" in kinds) == (timing == "kernels")


def found_steps(timing, program):
    finder = StepFinder(Options(timing=timing), None, "auto", lambda: None)
    finder.start()
    try:
        program()
    finally:
        profile = finder.finish()
    return profile


@pytest.mark.parametrize("warm_ups", [0, 2])
def test_each_replay_of_a_model_is_a_step_of_an_unmodified_program(
    sim, capture, model, timing, warm_ups
):
    x = batch(sim)

    def program():
        for _ in range(warm_ups):
            model(x)
        graph, sampling = capture(lambda: model(x)), capture(x.tanh)
        for _ in range(5):
            graph.replay(), sampling.replay(), sampling.replay()

    profile = found_steps(timing, program)
    assert (profile.steps, profile.total.forward.macs) == (warm_ups + 5, (warm_ups + 5) * 512)
    assert (profile.step_times.median, profile.samples) == (pytest.approx(7e-3, rel=0.02), None)


@pytest.mark.parametrize("captures_update", [False, True])
def test_each_replayed_update_ends_a_step(sim, capture, model, timing, captures_update):
    x, ones = batch(sim), torch.empty(4, 16, device=sim.device())

    def program():
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        model(x).backward(ones), optimizer.step()
        graph = capture(lambda: (model(x).backward(ones), captures_update and optimizer.step()))
        for _ in range(4):
            graph.replay(), captures_update or optimizer.step()

    profile = found_steps(timing, program)
    assert (profile.steps, macs(profile.total)) == (5, (5 * 512, 5 * 512, 0))
    assert profile.total.optimizer.flops == 5 * 128
