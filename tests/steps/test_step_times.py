"""Every step's time, the findings about them, and their way through files and a merge."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import flopsx
from flopsx.reports.summary.steps import one_step, other_times
from flopsx.result.ranks import Collective, Rank
from flopsx.result.steps import SlowStep
from tests.helpers import batch, linear


def step_lines(profile):
    return [*one_step(profile), *other_times(profile)]


def stepped(elapse, times, samples=None, **options):
    with flopsx.profile(**options) as profiler:
        for seconds in times:
            elapse(float(seconds))
            profiler.step(samples=samples)
    return profiler.result()


def found(profile, kind):
    return [each for each in profile.analysis.findings if each.kind == kind]


@pytest.mark.parametrize("count", [1, 2, 3, 10, 257, 20_000])
def test_quantiles_are_within_one_percent_of_numpys(elapse, count):
    given = np.random.default_rng(count).lognormal(-5, 2, count)
    given[0] = min(given[0], 0.01)  # or else it may be a warm-up step
    profile = stepped(elapse, given, every=7)
    times = profile.step_times
    wanted = np.quantile(given, [0.5, 0.9, 0.99])
    assert [times.median, times.p90, times.p99] == pytest.approx(wanted, rel=0.01)
    exact = (count, given.min(), given.max(), given.mean(), given.std(ddof=count > 1))
    assert (times.count, times.min, times.max, times.mean, times.deviation) == pytest.approx(exact)
    assert [step.index for step in profile.slowest_steps] == list(np.argsort(-given)[:5])
    assert min(count, 128) <= len(times.series) <= 256
    assert sum(each.steps for each in times.series) == count
    for first, steps, *figures in times.series:
        part = given[first : first + steps]
        assert figures == pytest.approx([part.mean(), part.min(), part.max()])


def test_the_warm_up_is_left_out_but_keeps_its_indices(elapse):
    profile = stepped(elapse, [9, 9, 1, 3, 1, 1], samples=6, skip=2, every=2)
    assert (profile.steps, profile.step_times.count, profile.step_times.max) == (2, 4, 3)
    assert profile.slowest_steps[0] == SlowStep(3, 3.0, observed=False)
    assert (profile.samples, profile.tokens, profile.step_times.samples_per_second) == (12, None, 4)
    assert profile.run == (0, 0, 0, 0, 0, 0, 24, 0)


def test_a_last_step_without_a_boundary_counts_once(elapse):
    model = linear()
    with flopsx.profile(model) as profiler:
        for seconds in (1, 2):
            model(batch())
            elapse(seconds)
            assert profiler.result().step_times.count == seconds
            profiler.step()
        model(batch())
        elapse(4)
    profile = profiler.result()
    assert (profile.steps, profile.step_times.count, profile.step_times.max) == (3, 3, 4)
    assert profile.samples is None


def test_the_meta_device_has_no_times():
    profile = flopsx.measure(linear().to("meta"), batch().to("meta"))
    assert (profile.step_times, profile.slowest_steps, profile.run) == (None, (), None)


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        (-1, ValueError, "from 0"),
        (2**63, ValueError, "from 0"),
        (1.5, TypeError, "not float"),
        (True, TypeError, "not bool"),
        ("3", TypeError, "not str"),
        (torch.ones(2), TypeError, "not Tensor"),
        (torch.ones((), device="meta"), TypeError, "would wait"),
    ],
)
def test_bad_work_is_refused_and_nothing_is_lost(value, error, cause):
    with flopsx.profile() as profiler:
        with pytest.raises(error, match=f"tokens .*{cause}"):
            profiler.step(tokens=value)
        profiler.step(samples=np.int64(2), tokens=torch.tensor(7))
    profile = profiler.result()
    assert (profile.steps, profile.samples, profile.tokens) == (1, 2, 7)


def test_rare_stalls_are_counted_beyond_those_that_are_kept(elapse):
    profile = stepped(elapse, [0.26 if step % 200 == 199 else 0.01 for step in range(2000)])
    (stall,) = found(profile, "stall")
    assert "10 of 2,000 steps stalled" in stall.text
    assert stall.share == pytest.approx(2.5 / 22.5, rel=0.02)
    assert not found(profile, "drift")


def test_a_slow_drift_is_found_and_noise_or_a_first_step_is_not(elapse):
    noise = np.random.default_rng(0).uniform(0.08, 0.12, 1000)
    (drift,) = found(stepped(elapse, noise * np.linspace(1, 2, 1000)), "drift")
    assert drift.share == pytest.approx(1 - 1.125 / 1.5, abs=0.02)
    steady = stepped(elapse, [30, *noise])
    assert found(steady, "drift") + found(steady, "stall") == []


def test_reports_lead_with_one_step(elapse):
    lines = step_lines(stepped(elapse, [0.5, 0.5, 0.5], samples=16))
    assert lines == ["One step: median 500ms, p99 500ms; 32 samples/s."]


def ranks(elapse):
    slow = [SlowStep(2, 5.0, "a", "backward", "collective", 4.0)]
    slow += [SlowStep(2, 4.9, None, None, "loading", 3.9)]
    return [
        replace(
            stepped(elapse, [1, 1, step.seconds, 1], samples=8),
            rank=Rank(number, 2, "job"),
            slowest_steps=(step,),
        )
        for number, step in enumerate(slow)
    ]


def test_a_merge_adds_the_work_up_and_names_the_rank_that_was_waited_for(elapse, tmp_path):
    profiles, paths = ranks(elapse), [tmp_path / "a.json", tmp_path / "b.json"]
    for profile, path in zip(profiles, paths, strict=True):
        profile.save(path)
        assert flopsx.load(path) == profile
    job = flopsx.merge(paths)
    assert job == flopsx.merge(profiles)
    assert (job.samples, job.step_times.count, job.step_times.max) == (64, 4, 5)
    assert job.step_times.samples_per_second == pytest.approx(32 / 8 + 32 / 7.9)
    assert job.step_times.median == pytest.approx(1, rel=0.01)
    assert job.slowest_steps == (SlowStep(2, 5.0, None, None, "loading", 3.9, rank=1),)
    assert job.run.inference == pytest.approx(7.95)


def test_ranks_that_share_a_model_do_not_count_their_samples_twice(elapse):
    first, second = ranks(elapse)
    reduces = (Collective("all_reduce", "a", "forward", 2, 1, 4, 0.0, None),)
    for change in ({"rank": Rank(1, 2, "job", (1,))}, {"collectives": reduces}):
        job = flopsx.merge([first, replace(second, **change)])
        assert (job.samples, job.step_times.samples_per_second) == (None, None)
        assert "shared samples" in [each.kind for each in job.caveats]
