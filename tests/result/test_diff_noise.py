"""Diffs for each sample or token, and against the spread of the steps."""

import random
import statistics
import time
from dataclasses import replace

import pytest
from torch import nn

import flopsx
from flopsx.cli.main import main
from flopsx.result.steps import StepTimes, Stretch
from tests.helpers import Calls, batch, linear
from tests.result.samples import retimed, small


@pytest.fixture(scope="module")
def timed():
    """Makes a profile whose steps took these seconds."""
    profile = small(steps=1)

    def make(seconds, **work):
        series = tuple(Stretch(index, 1, each, each, each) for index, each in enumerate(seconds))
        mean, most, count = statistics.fmean(seconds), max(seconds), len(seconds)
        times = StepTimes(count, mean, most, most, most, min(seconds), mean, 0.0, series=series)
        totals = {unit: count * each for unit, each in work.items()}
        return replace(profile, steps=count, wall_seconds=sum(seconds), step_times=times, **totals)

    return make


@pytest.fixture
def status(tmp_path):
    def of(before, after, *options):
        before.save(tmp_path / "a.json")
        after.save(tmp_path / "b.json")
        return main(["diff", f"{tmp_path}/a.json", f"{tmp_path}/b.json", *options])

    return of


def noisy(draws, seconds, steps=60):
    """A slow first step, stretches in which a neighbour takes half of the machine, and stalls."""
    found, is_busy = [], draws.random() < 0.5
    for index in range(steps):
        is_busy ^= draws.random() < 0.15
        stall = 20 * (index == 0) + 5 * (draws.random() < 0.05)
        found.append(seconds * (draws.lognormvariate(0, 0.1) * (1 + is_busy) + stall))
    return found


def test_a_larger_batch_is_compared_by_the_sample(timed, status, capsys):
    before, after = timed([0.010] * 20, samples=4), timed([0.0312] * 20, samples=32)
    found = flopsx.diff(before, after)
    assert (found.per, found.total.values("time")) == ("sample", pytest.approx((0.0025, 0.000975)))
    assert found.interval.low < found.interval.growth == pytest.approx(-0.61)
    assert str(found).startswith("flopsx: 2.6 times faster: time per sample -61.0% (")
    assert "+212" not in str(found)  # the growth of a step
    assert found.total.growth("params") == 0
    assert status(before, after, "--fail-above", "time=5") == 0
    assert status(after, before, "--fail-above", "time=5") == 1
    assert "time per sample is over the limit of 5%: +156.4%" in capsys.readouterr().err
    assert status(before, after, "--fail-above", "time=5", "--per", "step") == 1


def test_tokens_count_before_samples_and_like_steps_stay_steps(timed):
    short, long = timed([1.0] * 9, samples=4, tokens=64), timed([2.0] * 9, samples=4, tokens=128)
    found = flopsx.diff(short, long)
    assert (found.per, found.total.growth("time"), found.interval.is_noise) == ("token", 0, True)
    again = flopsx.diff(short, timed([1.0] * 18, samples=4, tokens=64))
    assert (again.per, again.total.before.time) == ("step", 1.0)
    assert flopsx.diff(short, short, per="token").total.before.time == 1 / 64


def test_a_unit_that_one_profile_lacks_is_not_made_up(timed):
    known, unknown = timed([1.0] * 9, samples=4), timed([1.0] * 9)
    assert "Only one profile knows its samples" in flopsx.diff(known, unknown).notes[0]
    with pytest.raises(ValueError, match="second profile has no samples"):
        flopsx.diff(known, unknown, per="sample")
    with pytest.raises(ValueError, match="per must be one of"):
        flopsx.diff(known, known, per="batch")


def test_identical_runs_on_a_noisy_machine_are_noise_and_a_slowdown_is_not(timed):
    draws = random.Random(0)
    pairs = [(noisy(draws, 0.01), noisy(draws, 0.01)) for _ in range(100)]
    assert max(sum(after) / sum(before) for before, after in pairs) > 1.3

    def slower(factor):
        found = (flopsx.diff(timed(a), timed([factor * x for x in b])).interval for a, b in pairs)
        return sum(each.low > 0 for each in found)

    assert slower(1) <= 1
    assert slower(3) >= 95


@pytest.mark.parametrize(
    ("after", "limit", "expected"),
    [
        ([0.102, 0.104] * 15, 0, 0),
        ([0.110, 0.112] * 15, 5, 1),
        ([0.110, 0.112] * 15, 15, 0),
        ([0.100, 0.102] * 14 + [9.0, 0.1], 5, 0),  # one stall
        ([0.100, 0.102, 0.5] * 10, 5, 1),  # a stall in every third step
        ([0.2, 0.202, 0.201], 5, 1),
    ],
)
def test_the_gate_fails_on_what_is_beyond_both_noise_and_limit(
    after, limit, expected, timed, status
):
    before = timed([30.0] + [0.100, 0.102] * 15)  # a slow start must not hide anything
    assert status(before, timed(after), f"--fail-above=time={limit}") == expected


def test_noise_is_called_so_in_the_first_line(timed):
    text = str(flopsx.diff(timed([1.0, 2.0, 1.2]), timed([1.1, 3.0, 1.6])))
    assert text.startswith("flopsx: time per step is within the noise: +33.3% (-")


def test_without_a_spread_the_gate_goes_by_the_totals_and_says_so(timed, status, capsys):
    old = replace(timed([1.0] * 9), step_times=None)
    assert status(old, timed([1.5] * 9), "--fail-above", "time=10") == 1
    printed = capsys.readouterr().out
    assert printed.startswith("flopsx: time per step +50.0%, which may be noise")
    assert "The noise is unknown" in printed


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [(0.001, 0.02, 0), (0.02, 0.2, 1), (1.0, 1.5, 0), (1.0, 2.1, 1), (60, 70, 0), (60, 80, 1)],
)
def test_one_step_fails_only_on_a_change_that_is_no_noise(before, after, expected, timed, status):
    for limit in ("10", "time=10"):
        assert status(timed([before]), timed([after]), "--fail-above", limit) == expected
    assert status(timed([before] * 9), timed([after]), "--fail-above", "time=10") == expected


def test_real_runs(status):
    def run(nap):
        model = Calls(lambda self, x: time.sleep(nap))
        with flopsx.profile(model) as profiler:
            for _ in range(18):
                model(None)
                profiler.step()
        return profiler.result()

    first = run(0.02)
    assert status(first, run(0.02), "--fail-above", "time=10") == 0
    assert status(first, run(0.06), "--fail-above", "time=10") == 1


def test_a_profile_of_nothing_does_not_pass_the_gate(status, capsys):
    with flopsx.profile() as profiler:
        pass
    assert status(small(), profiler.result(), "--fail-above", "flops=0") == 2
    assert "b.json: no module or op ran in it" in capsys.readouterr().err
    assert status(small(), profiler.result()) == 0


@pytest.fixture(scope="module")
def deep():
    name = "a_stack_of_blocks_whose_name_is_far_longer_than_any_column_could_be"
    blocks = nn.Sequential(*(nn.Sequential(linear(8, 8), nn.Tanh()) for _ in range(200)))
    model = Calls(
        lambda self, x: self.head(getattr(self, name)(x)), head=linear(), **{name: blocks}
    )
    return replace(flopsx.measure(model, batch()), step_times=None)


def test_blocks_are_folded_before_small_changes_are_cut(deep):
    def seconds(op):
        return 21.0 if op.module == "head" else 2.0 if op.name == "aten::mm" else 1.0

    text = str(flopsx.diff(retimed(deep, lambda op: 1.0), retimed(deep, seconds)))
    table = text.split("\n\n")[2].splitlines()[2:]
    assert table[0].endswith("could_be.*.0 ×200")
    assert [line.split() for line in table[1:]] == [
        ["200s", "400s", "+200s", "+100.0%"],
        ["head", "1.00s", "21.0s", "+20.0s", "×21"],
    ]
    assert max(map(len, text.splitlines())) <= 80


def test_one_block_that_stands_out_is_named(deep):
    after = retimed(deep, lambda op: 90.0 if op.module.endswith(".17.0") else 1.5)
    names = [
        word
        for word in str(flopsx.diff(retimed(deep, lambda op: 1.0), after)).split()
        if "_be." in word
    ]
    assert [name.partition(".")[2] for name in names] == ["*.1", "*.0", "17.0"]


def test_figures_begin_with_time_flops_macs_bytes_and_params():
    _, flops, macs, _, params, *_ = flopsx.diff(small(), small()).total.before
    assert (macs, params, flops > 2 * macs) == (2 * 512 + 3 * 128, 128 + 32 + 3, True)


def test_compiled_code_has_its_shared_time_marked_and_its_kernels_folded(deep):
    before = retimed(deep, lambda op: 1.0)
    fused = [
        op._replace(name=f"inductor::fused_tanh_{index}", host_seconds=0.25, shared_seconds=0.25)
        if op.name == "aten::tanh"
        else op
        for index, op in enumerate(before.ops)
    ]
    text = str(flopsx.diff(before, retimed(replace(before, ops=fused), lambda op: op.host_seconds)))
    rows = [line.split() for line in text.splitlines()]
    assert ["200s", "50.0s~", "-150s", "-75.0%"] in rows
    assert ["inductor::fused_tanh_*", "×200", "0", "50.0s~", "+50.0s", "new"] in [
        r[:6] for r in rows
    ]
    assert "~ marks a time" in text
