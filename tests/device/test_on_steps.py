"""The time of a step follows the device, and nothing waits for it."""

import pytest
from torch import nn

import flopsx
from flopsx.capture.steps.sources.generation import Generating
from tests.capture.internals import context_of
from tests.device.common import batch, layer, ms, observe


def stepped(sim, durations, **options):
    """A step is a product of that many milliseconds, and a tanh of 1,000."""
    model, x = nn.Sequential(layer(sim), nn.Tanh()), batch(sim)
    x.tanh()  # a device that has never been used is left alone
    with flopsx.profile(model, **options) as profiler:
        for milliseconds in durations:
            sim.kernels_take(mm=milliseconds, tanh=1000)
            model(x)
            profiler.step(samples=4)
    assert sim.count("synchronizations") == 0
    return profiler.result()


@pytest.mark.parametrize("timing", ["events", "kernels"])
@pytest.mark.parametrize("options", [{}, {"every": 3}, {"skip": 2}, {"detail": "module"}])
def test_a_device_that_is_far_behind_still_times_each_step(sim, timing, options):
    sim.complete_late()
    durations = [4000, 5000, 2000, 9000, 3000, 1000]
    times = stepped(sim, durations, timing=timing, **options).step_times
    wanted = [each + 1000 for each in durations[options.get("skip", 0) :]]
    assert [each.mean for each in times.series] == list(map(ms, wanted))
    assert times.follows_device
    assert times.samples_per_second == pytest.approx(4000 * len(wanted) / sum(wanted))


def test_a_slow_kernel_names_its_module(sim):
    step = stepped(sim, [100, 100, 100, 100, 900, 100]).slowest_steps[0]
    assert (step.index, step.seconds, step.module, step.phase) == (4, ms(1900), "0", "forward")


def test_a_profile_without_steps_has_the_devices_time_for_its_one(sim):
    sim.kernels_take(mm=60_000)
    model, x = layer(sim), batch(sim)
    assert observe(sim, lambda: model(x)).step_times.median == ms(60_000)


def test_what_is_set_aside_is_no_part_of_a_step_on_the_device_either(sim):
    sim.complete_late()
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model, skip=1) as profiler:
        for _ in range(3):
            model(x)
            context_of(profiler).excluded.begin("evaluation")
            sim.launch_unseen(500)
            context_of(profiler).excluded.end("evaluation")
            model(x)
            profiler.step()
    assert profiler.result().step_times.max == ms(8)


def test_the_log_never_waits(sim):
    logs = []
    stepped(sim, [1000] * 4, log=lambda scalars, _: logs.append(scalars), log_every=2)
    assert logs[1]["flopsx/step_seconds"] == ms(2000)
    assert logs[1]["flopsx/tflops"] * 1e12 < 1024  # over the device's 2 s, and not the host's time
    sim.reset()
    sim.complete_late()
    stepped(sim, [1000] * 4, log=lambda scalars, _: logs.append(scalars), log_every=2)
    assert "flopsx/step_seconds" not in logs[3]


def test_a_step_inside_a_capture_does_not_break_it(sim):
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model) as profiler:
        model(x)
        profiler.step()
        with sim.capture():
            model(x)
            profiler.step()
    assert profiler.result().step_times.count == 2


def test_steps_reuse_their_events_and_survive_a_fault(sim):
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model) as profiler:
        for _ in range(500):
            model(x)
            profiler.step()
        assert sim.count("new events") < 10
        sim.fault()
        with pytest.warns(RuntimeWarning, match="device error"):
            profiler.step()
    assert profiler.result().step_times.count == 501


def test_tokens_are_timed_on_the_device(sim):
    class Generator(nn.Sequential):
        def generate(self, x):
            for milliseconds in (50, 7, 7):
                sim.kernels_take(mm=milliseconds)
                self(x)

    sim.complete_late()
    model = Generator(layer(sim))
    with flopsx.profile(model) as profiler:
        model(batch(sim))
        context_of(profiler).probe(Generating).call(model.generate, batch(sim))
    generation = profiler.result().generation
    assert (generation.first_token.max, generation.between_tokens.max) == (ms(50), ms(7))
