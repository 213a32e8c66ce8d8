import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import flopsx
from flopsx.result.ranks import Rank
from tests.helpers import Calls


def sleeping(seconds):
    return Calls(lambda self, x: (time.sleep(next(seconds)), x)[1])


def profile_of(first=0.6, steps=8, rows=lambda step: 4, others=(), **options):
    """`table` takes `first` seconds in the first step, and `lookup` 20 ms in every step."""
    model = nn.Sequential()
    model.table = sleeping(iter([first, *others, *[0] * steps]))
    model.lookup, model.head = sleeping(iter([0.02] * steps)), nn.Linear(8, 8)
    with flopsx.profile(model, **options) as profiler:
        for step in range(steps):
            model(torch.ones(rows(step), 8))
            profiler.step(samples=4)
    return profiler.result()


@pytest.fixture(scope="module")
def profile():
    return profile_of()


def test_totals_and_steps_keep_the_warm_up(profile):
    assert (profile.steps, profile.samples, profile["head"].forward.macs) == (8, 32, 8 * 256)
    assert profile.wall_seconds > profile["table"].forward.seconds >= 0.6


def test_it_is_reported_once_with_its_cause(profile):
    step = profile.warm_up.step
    assert (step.index, step.module, step.seconds >= 0.62) == (0, "table", True)
    assert 0 not in [each.index for each in profile.slowest_steps]
    assert str(profile).count("step 0 took") == 1


def test_step_times_rates_and_findings_leave_it_out(profile):
    times = profile.step_times
    assert (times.count, times.series[0].first, times.max < 0.3) == (7, 1, True)
    assert times.samples_per_second == pytest.approx(4 / times.mean)
    flops = profile.total.all_phases.flops / 8
    assert profile.analysis.flops_per_second == pytest.approx(flops / times.mean, rel=0.05)
    shares = {each.module: each.share for each in profile.analysis.findings}
    assert "table" not in shares
    assert shares["lookup"] > 0.5


def test_diff_leaves_it_out(profile):
    assert abs(flopsx.diff(profile_of(first=0), profile).total.growth("time")) < 1.5


def test_it_is_saved_and_merged(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json") == profile
    merged = flopsx.merge([replace(profile, rank=Rank(each, 2, "job")) for each in (0, 1)])
    assert merged.analysis.flops_per_second == pytest.approx(2 * profile.analysis.flops_per_second)
    assert "table" not in [each.module for each in merged.analysis.findings]


@pytest.mark.parametrize(
    "options",
    [
        {"first": 0.2, "steps": 2},  # there is too little to compare it with
        {"first": 0.2, "steps": 5, "rows": lambda step: 4 if step else 400},  # it does more work
        {"first": 0.2, "steps": 5, "others": (0, 0, 0.3)},  # a later step is as slow
        {"first": 0.2, "steps": 5, "skip": 1},
    ],
)
def test_other_slow_first_steps_are_no_warm_up(options):
    profile = profile_of(**options)
    assert profile.warm_up is None
    assert profile.step_times.count == profile.steps


def test_the_time_after_the_last_step_is_in_no_step():
    with flopsx.profile() as profiler:
        nn.Linear(2, 2)(torch.ones(2))
        profiler.step()
        time.sleep(0.3)
    assert profiler.result().wall_seconds < 0.3 <= profiler.result().run.other
