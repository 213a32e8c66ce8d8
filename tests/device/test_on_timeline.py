"""The tracks of streams, from both sources of device times."""

import pytest
from torch import nn

import flopsx
from tests.device.common import batch, layer, observe
from tests.device.test_on_timing import training_step
from tests.helpers import Calls
from tests.timeline.reading import slices_of

both = pytest.mark.parametrize("timing", ["events", "kernels"])


def on_streams(profile, kind):
    return [each for each in slices_of(profile) if " stream " in each.track and each.kind == kind]


def about(milliseconds):
    return pytest.approx(milliseconds * 1e3, abs=0.3)


@both
def test_ops_follow_each_other_on_their_stream_within_their_modules(sim, timing):
    sim.complete_late()
    model = nn.Sequential(layer(sim), nn.Tanh())
    profile = observe(sim, lambda: model(batch(sim)), model, timing=timing, timeline=1)
    product, tanh = on_streams(profile, "op")
    assert (product.path, product.duration) == (
        ("forward", "Sequential", "0", "aten::mm"),
        about(4),
    )
    assert (tanh.path, tanh.duration) == (("forward", "Sequential", "1", "aten::tanh"), about(1))
    assert tanh.start >= product.start + product.duration
    assert product.track == tanh.track == f"{sim.kind}:0 stream 0"
    assert len(on_streams(profile, "kernel")) == 2 * (timing == "kernels")


@both
def test_each_stream_and_device_has_a_track(sim, timing):
    def forward(self, x, other):
        x.tanh()
        with sim.side_stream():
            self.side(x)
        other.tanh()

    model = Calls(forward, side=layer(sim))
    inputs = batch(sim), batch(sim, index=1)
    profile = observe(sim, lambda: model(*inputs), model, timing=timing, timeline=1)
    found = [(each.track.split()[0][-1], each.duration) for each in on_streams(profile, "op")]
    assert found == [("0", about(1)), ("0", about(4)), ("1", about(1))]
    assert len({each.track for each in on_streams(profile, "op")}) == 3


@both
@pytest.mark.parametrize("detail", ["op", "module"])
def test_the_stream_has_every_phase_and_autograds_worker_a_track(sim, timing, detail):
    model, step = training_step(sim)
    sim.launches_take(1e-6)  # a thread that takes no time has no track
    profile = observe(sim, step, model, timing=timing, detail=detail, timeline=1)
    phases = {each.path[0] for each in on_streams(profile, "phase")}
    assert phases == {"forward", "backward", "recompute", "optimizer"}
    if detail == "op":
        assert sum(each.duration for each in on_streams(profile, "op")) == pytest.approx(
            23e3, abs=2
        )
    threads = [track.name for track in profile.timelines[0].tracks if track.kind == "thread"]
    assert [name.split("_")[0] for name in sorted(threads)] == ["MainThread", "pt"]


@both
def test_a_step_that_is_slow_only_on_the_device_is_kept_with_its_late_work(sim, timing):
    sim.set_cupti(records_a_buffer=64)
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(40))), batch(sim)
    with flopsx.profile(model, timing=timing, timeline=2) as profiler:
        for index in range(40):
            milliseconds = 50 if index == 9 else 0.001
            sim.kernels_take(tanh=milliseconds)
            model(x)
            # After a pause this long the next op gets its own start event, so its time does not
            # include the allowance for drift between the clocks.
            sim.idle(0.2)
            profiler.step()
    profile = profiler.result()
    steps = profile.timelines[0].steps
    assert [each.is_slowest for each in steps if each.number == 9] == [True]
    durations = [each.duration for each in on_streams(profile, "op")]
    assert (len(durations), durations.count(about(50))) == (40 * len(steps), 40)
    assert sim.count("synchronizations") <= 1  # that of result()


def test_a_collectives_kernel_lies_within_it(sim, all_reduce):
    x = batch(sim)
    profile = observe(sim, lambda: all_reduce(x, 7), timing="kernels", timeline=1)
    (kernel,) = on_streams(profile, "kernel")
    assert (kernel.path, kernel.duration) == (("all_reduce", "ncclDevKernel_AllReduce"), about(7))


@both
def test_it_adds_no_event_and_changes_no_time(sim, timing):
    def figures(timeline):
        model, step = training_step(sim)
        before = sim.count("records")
        with flopsx.profile(model, timing=timing, timeline=timeline) as profiler:
            step()
        profile = profiler.result()
        return sim.count("records") - before, [round(op.seconds, 9) for op in profile.ops]

    figures(0)  # a profile that finds the device in use also marks its start there
    assert figures(0) == figures(1)
