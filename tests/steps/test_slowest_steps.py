"""A stall is planted in one step, and the profile has to say where."""

import gc
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flopsx
from tests.helpers import Calls, batch, linear

STALL = 0.25


class Stalls:
    def __init__(self, place, at):
        self.place, self.at, self.step = place, at, 0

    def __call__(self, place, value=None):
        if (place, self.step) == (self.place, self.at):
            time.sleep(STALL)
        return value


class SlowToFree:
    def __init__(self, stall):
        self.stall, self.cycle = stall, self

    def __del__(self):
        self.stall("garbage")


def stalled(place, at=5, **options):
    """`steady` is the slowest module of a usual step, and must not take the blame."""
    stall = Stalls(place, at)

    def suspect(_, x):
        y = stall("forward", x * 2)
        y.grad_fn.register_hook(lambda *_: stall("backward"))
        y = y + 1
        if stall.step == at:
            SlowToFree(stall)
            gc.collect(0)
            gc.collect(1)
        return y

    steady = Calls(lambda _, x: time.sleep(0.005) or x + 1)
    model = nn.Sequential(linear(), steady, Calls(suspect))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    optimizer.register_step_pre_hook(lambda *_: stall("optimizer"))
    loader = DataLoader(range(8), collate_fn=lambda _: stall("loading", batch()))
    with flopsx.profile(model, **options) as profiler:
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
            with flopsx.region("logging"):
                stall("region")
            stall("loop")
            profiler.step()
            stall.step += 1
    profile = profiler.result()
    slow = (*profile.slowest_steps, *([profile.warm_up.step] if profile.warm_up else ()))
    return profile, next(step for step in slow if step.index == at)


@pytest.mark.parametrize(
    ("place", "wanted"),
    [
        ("forward", ("module", "2", "forward", None)),
        ("backward", ("module", "2", "backward", None)),
        ("optimizer", ("outside", None, "optimizer", None)),
        ("region", ("outside", None, "forward", "logging")),
        ("loop", ("outside", None, None, None)),
        ("loading", ("loading", None, None, None)),
        ("garbage", ("garbage collection", None, None, None)),
    ],
)
def test_the_cause_is_named(place, wanted):
    profile, step = stalled(place)
    assert (step.cause, step.module, step.phase, step.region) == wanted
    assert 0.8 * STALL < step.lost_seconds <= step.seconds
    assert (profile.garbage_seconds >= STALL) == (place == "garbage")
    assert (profile.run.data >= STALL) == (place == "loading")


def test_a_stall_in_the_first_step_is_judged_by_the_later_ones():
    assert stalled("forward", at=0, detail="module")[1].module == "2"


@pytest.mark.parametrize(("place", "cause"), [("loading", "loading"), ("forward", None)])
def test_a_step_that_was_not_observed_has_only_causes_outside_the_model(place, cause):
    step = stalled(place, every=2)[1]
    assert (step.observed, step.cause, step.module) == (False, cause, None)


def test_a_wait_in_a_collective_is_not_the_modules_fault():
    stall = Stalls("wait", 3)
    with torch.library._scoped_library("c10d", "FRAGMENT") as library:
        library.define("allreduce_slow(Tensor[] tensors, str process_group) -> ()")
        library.impl("allreduce_slow", lambda *_: stall("wait"), "CompositeExplicitAutograd")
        model = nn.Sequential(Calls(lambda _, x: torch.ops.c10d.allreduce_slow([x], "")))
        with flopsx.profile(model) as profiler:
            for stall.step in range(6):
                model(batch())
                profiler.step()
    step = profiler.result().slowest_steps[0]
    assert (step.index, step.cause, step.module) == (3, "collective", "0")


def test_compiling_holds_a_step_up_but_is_no_wall_time(elapse):
    def slow_backend(graph, _):
        elapse(50)
        return graph.forward

    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, backend=slow_backend, dynamic=False)
    with flopsx.profile() as profiler:
        for size in (1, 1, 1, 2, 1):
            double(torch.ones(size))
            elapse(1)
            profiler.step(samples=3)
    profile = profiler.result()
    slowest = [(each.index, each.seconds, each.cause) for each in profile.slowest_steps[:2]]
    assert slowest == [(0, 51, "compiling"), (3, 51, "compiling")]
    assert (profile.wall_seconds, profile.step_times.samples_per_second) == (5, 3)
    assert profile.run == (0, 0, 0, 0, 100, 0, 5, 0)


def test_a_transform_that_compiles_is_not_counted_as_loading_too(elapse):
    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: elapse(50) or graph.forward)
    with flopsx.profile() as profiler:
        list(DataLoader(range(2), collate_fn=lambda _: elapse(1) or double(batch())))
    assert profiler.result().run == (0, 2, 0, 0, 50, 0, 0, 0)
