"""every="auto", on a clock that the tests move, so that observing has a known cost."""

import random
from types import SimpleNamespace

import pytest

import flopsx
from flopsx.capture.steps import clock
from flopsx.capture.steps.schedule import FULL_STEPS
from tests.helpers import batch, linear


@pytest.fixture
def run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def run(steps, cost, seconds=lambda step: 1.0, every="auto", **options):
        """Returns the profile, the observed steps, and the share of time that observing added."""
        model, x, observed, plain, added = linear(), batch(), [], 0.0, 0.0
        with flopsx.profile(model, every=every, **options) as profiler:
            for step in range(steps):
                usual, extra = seconds(step), 0.0
                if profiler._source.context.is_observing:
                    observed.append(step)
                    extra = usual * (cost(step) if callable(cost) else cost)
                    model(x)
                plain, added, now[0] = plain + usual, added + extra, now[0] + usual + extra
                profiler.step()
        return profiler.result(), observed, added / plain

    return run


def noisy(deviation, seed=0):
    draws = random.Random(seed)
    return lambda step: draws.lognormvariate(0, deviation)


def test_a_short_run_is_observed_in_full(run):
    profile, _, _ = run(FULL_STEPS, cost=0.5)
    assert (profile.steps, profile.overhead_seconds) == (50, None)


@pytest.mark.parametrize("cost", [0.02, 0.05, 0.2])
@pytest.mark.parametrize("deviation", [0, 0.03, 0.3])
def test_a_long_run_costs_under_one_percent(run, cost, deviation):
    profile, observed, added = run(6000, cost, noisy(deviation))
    assert (0.0005 if deviation else 0.0055) < added < 0.01
    assert (profile.steps, profile.step_times.count) == (len(observed), 6000)
    assert profile.total.forward.macs == len(observed) * 512


def test_a_job_that_hardly_notices_is_observed_almost_in_full(run):
    assert run(2000, cost=0.002, seconds=noisy(0.005))[0].steps > 0.94 * 2000


def test_no_step_can_hide_the_peak_of_memory(run):
    assert run(200, cost=0.5, memory=True)[0].steps == 200


def test_the_share_follows_a_cost_that_changes(run):
    _, observed, _ = run(30_000, cost=lambda step: 0.001 if step < 2000 else 0.05)
    assert sum(step >= 29_000 for step in observed) == pytest.approx(120, abs=10)


@pytest.mark.parametrize("period", [2, 4, 10])
def test_every_place_in_a_programs_own_period_is_observed_as_often(run, period):
    _, observed, added = run(8000, 0.05, lambda step: 2.0 if step % period == 0 else 1.0)
    later = [step % period for step in observed if step >= FULL_STEPS]
    assert all(
        later.count(at) == pytest.approx(len(later) / period, rel=0.3) for at in range(period)
    )
    assert added < 0.01


def test_a_stall_in_a_step_that_is_not_observed_is_still_the_slowest(run):
    _, observed, _ = run(1000, 0.1)
    stalled = next(step for step in range(900, 1000) if step not in observed)
    slowest = run(1000, 0.1, lambda step: 30.0 if step == stalled else 1.0)[0].slowest_steps[0]
    assert (slowest.index, slowest.seconds, slowest.observed) == (stalled, pytest.approx(30), False)


def test_ranks_with_unlike_costs_slow_the_same_steps(run):
    few, many = (set(run(2000, cost)[1]) for cost in (0.1, 0.03))
    assert few < many


def test_ranks_that_observed_unlike_shares_merge_into_true_figures_per_step(run, monkeypatch):
    profiles = []
    for rank, cost in enumerate((0.1, 0.03)):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
        profiles.append(run(500, cost)[0])
    merged = flopsx.merge(profiles)
    assert merged.steps == profiles[0].steps < profiles[1].steps
    assert merged.total.forward.macs == sum(op.macs for op in merged.ops) == merged.steps * 2 * 512
    assert "scaled steps" in [each.kind for each in merged.caveats]


@pytest.mark.parametrize("every", ["auto", 3])
def test_the_overhead_is_the_measured_difference(run, every):
    profile, observed, _ = run(1000, 0.08, noisy(0.01), every)
    assert profile.overhead_seconds == pytest.approx(0.08 * len(observed), rel=0.05)
    assert "flopsx itself took about" in str(profile)


def test_an_overhead_that_was_not_measured_is_none(run):
    assert run(200, 0.08, every=1)[0].overhead_seconds is None
    assert run(200, 0.001, noisy(0.2), every=2)[0].overhead_seconds is None


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="every must be a number of steps or \"auto\", not 'all'"):
        flopsx.profile(every="all")
