"""Events where the host's pace matters. Each launch takes it 20 µs, and has a latency of 5 µs."""

import csv
import io
import re

import pytest
import torch
from torch import nn

import flopsx
from tests.device.common import batch, layer, observe
from tests.helpers import Calls

PEAKS = {"float32": 1e9, "bandwidth": 1e9}


def us(microseconds, error=0.1):
    return pytest.approx(microseconds / 1e6, abs=error / 1e6)


@pytest.fixture(autouse=True)
def slow_host(sim):
    sim.complete_late()
    sim.launches_take(0.02, latency=0.005)


def stepped(sim, function, model=None, steps=10, **options):
    with flopsx.profile(model, **options) as profiler:
        for _ in range(steps):
            function()
            sim.idle(0)
            profiler.step()
    return profiler.result()


@pytest.mark.parametrize("detail", ["op", "module"])
def test_the_time_of_a_launch_is_no_part_of_an_op(sim, detail):
    sim.kernels_take(mm=0.3)
    model, x = nn.Sequential(layer(sim)), batch(sim)
    cost = stepped(sim, lambda: model(x), model, detail=detail)["0"].forward
    assert (cost.seconds, cost.launch_seconds) == (us(3000, 60), us(200, 50))
    assert cost.device_wait_seconds == cost.launch_seconds


@pytest.fixture
def mixed(sim, monkeypatch):
    """Fifty kernels of 2 µs take the stream 1,000 µs, and then a product runs for 400 µs."""
    monkeypatch.setattr("time.perf_counter", lambda: sim.host_takes(0) / 1e3)  # the steps' clock
    sim.kernels_take(mm=0.4, tanh=0.002)
    many = Calls(lambda _, x: [x.tanh() for _ in range(50)] and x)
    model, x = nn.Sequential(many, layer(sim), nn.Identity()), batch(sim)
    return stepped(sim, lambda: model(x), model).with_peaks(PEAKS)


def test_kernels_that_are_too_short_for_events_have_bounds_and_no_rate(mixed):
    short, long = (mixed[name].forward for name in "01")
    assert short.seconds <= 500 * 2.01e-6 <= short.seconds + short.launch_seconds
    assert (short.flops_per_second, short.device_wait_seconds) == (None, us(500 * 18, 1000))
    assert long.flops_per_second == pytest.approx(1024 / 400e-6, rel=0.01)
    bounds = {op.name: mixed.analysis.bound(op) for op in mixed.ops}
    assert bounds["aten::tanh"] == "host" != bounds["aten::mm"]
    assert mixed.analysis.findings[0].kind == "host"


def test_no_report_ranks_or_shows_a_launch_as_a_kernel(mixed, tmp_path):
    lines = mixed.report(by="op", min_share=0, per="total").splitlines()
    product, tanh = [line.strip() for line in lines if line.strip().startswith("aten::")][:2]
    assert re.fullmatch(r"aten::mm .* 4\.0.ms .*", product)
    assert re.fullmatch(r"aten::tanh .* >\S+ +host.*", tanh)
    assert "> marks a lower bound" in " ".join(lines)
    mixed.save(tmp_path / "p.md"), mixed.save(tmp_path / "p.csv"), mixed.save(tmp_path / "p.json")
    assert "marks a lower bound" in (tmp_path / "p.md").read_text()
    rows = {
        row["name"]: row for row in csv.DictReader(io.StringIO((tmp_path / "p.csv").read_text()))
    }
    assert float(rows["0"]["launch_seconds"]) == mixed["0"].forward.launch_seconds
    assert flopsx.load(tmp_path / "p.json")["0"].forward == mixed["0"].forward
    assert "too short for events" in flopsx.diff(mixed, mixed).notes[0]


def test_a_module_without_kernels_shows_no_host_time_among_stream_times(sim, tmp_path):
    model = nn.Sequential(layer(sim), Calls(lambda _, x: sim.host_takes(500) and x))
    profile = stepped(sim, lambda: model(batch(sim)), model, steps=1)
    assert profile["1"].forward.host_seconds == pytest.approx(0.5)
    profile.save(path := tmp_path / "p.md", by="module", min_share=0)
    lines = (line for line in path.read_text().splitlines() if line.startswith("|"))
    table = [[cell.strip() for cell in line.split("|")] for line in lines]
    titles = next(row for row in table if "stream" in row and "calls" in row)
    rows = [dict(zip(titles, row, strict=True)) for row in table if row[1] in ("0", "1")]
    assert [row[titles[1]] for row in rows] == ["0", "1"]
    assert (rows[1]["stream"], rows[1]["host"]) == ("", "500ms")


def test_brief_ops_lose_their_events_while_the_host_is_the_slower(sim):
    sim.kernels_take(mm=0.015, tanh=0.002)
    model, x, events = layer(sim), batch(sim), []

    def step():
        before = sim.count("records")
        for _ in range(20):
            model(x), [x.tanh() for _ in range(9)]
        events.append(sim.count("records") - before)

    profile = stepped(sim, step, model, steps=12)
    assert sorted(events)[6] <= 20 + 180 // 16
    # No event finds the stream without a kernel, so the shortest kernel passes for latency.
    assert 12 * 20 * 13e-6 <= profile[""].forward.seconds <= 12 * 20 * 15e-6
    assert profile.total.forward.device_wait_seconds == pytest.approx(12 * 200 * 19e-6, rel=0.1)


def test_a_larger_call_of_a_brief_op_is_timed(sim):
    small, large = batch(sim), torch.empty(4096, 8, device=sim.device())
    model = nn.Sequential(nn.Tanh())

    def step():
        for x, milliseconds in [(small, 0)] * 100 + [(large, 3)]:
            sim.kernels_take(tanh=milliseconds)
            model(x)
        small + small

    profile = stepped(sim, step, model)
    assert profile["0"].forward.seconds == us(30_000, 10)


@pytest.mark.parametrize("backlog", [60_000, 20, 2])
@pytest.mark.parametrize("kernel", [0.003, 0.015])
def test_no_op_waits_for_the_host_behind_the_work_of_a_skipped_step(sim, backlog, kernel):
    sim.kernels_take(mm=backlog, tanh=kernel)
    x = batch(sim)
    with flopsx.profile(skip=1) as profiler:
        x @ x.T
        profiler.step()
        for _ in range(100):
            x.tanh()
    cost = profiler.result().total.forward
    assert cost.device_wait_seconds <= 25e-6
    assert cost.device_seconds == us(1e5 * kernel, 25)


def test_a_lead_does_not_fade_in_a_long_run(sim):
    """The host stays 30 ms ahead for 100 s, as a full queue of launches makes it."""
    x = batch(sim)
    sim.launches_take(10, latency=0.005)
    sim.kernels_take(mm=30, tanh=10)
    cost = observe(sim, lambda: (x @ x.T, [x.tanh() for _ in range(10_000)])).total.forward
    assert cost.device_wait_seconds < 0.1
    assert cost.device_seconds == pytest.approx(100.03, rel=1e-3)


def test_a_region_around_backward_does_not_have_the_callers_wait(sim):
    sim.launches_take(100)
    model, x = layer(sim), batch(sim)

    def run():
        output = model(x)
        with flopsx.region("backward"):
            sim.host_takes(7)
            output.backward(torch.empty_like(output))

    region = observe(sim, run, model)["backward"]
    assert (region.forward.host_seconds, region.backward.host_seconds) == pytest.approx(
        (0.007, 0.1)
    )
