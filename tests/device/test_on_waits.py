"""Waits for other streams, devices that the program does not use, and other traps of events."""

import math
import signal
import threading
import types

import pytest
import torch
from torch import nn

import flopsx
from tests.device.common import batch, events_in_a_later_step, layer, ms, observe
from tests.helpers import Calls

LONG = 100


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("ops_between", [0, 3, 200])
def test_a_wait_made_in_cpp_is_nobodys_time(sim, ops_between, pauses):
    sim.kernels_take(mm=50_000, tanh=LONG)
    sim.complete_late()
    side, x = layer(sim), batch(sim)

    def forward(_, x):
        x.tanh()
        with sim.side_stream() as stream:
            side(x)
        for _ in range(ops_between):
            x.tanh()
        if pauses:
            sim.host_takes(1)
        sim.wait_for(stream)
        x.tanh()

    model = Calls(forward)
    profile = observe(sim, lambda: model(x), model)
    own = profile[""].own.forward
    assert (own.device_seconds, own.device_wait_seconds) == (ms(LONG * (2 + ops_between)), 0)
    assert [each.kind for each in profile.caveats] == ["unowned time"] * (ops_between > 0)


def test_events_are_shared_again_once_the_other_stream_is_done(sim):
    x = batch(sim)

    def run():
        with sim.side_stream(joined=True):
            x.tanh()
        for _ in range(1000):
            x.tanh()

    profile, events = events_in_a_later_step(sim, run)
    assert profile.total.forward.device_seconds == ms(1001)
    # One an op, and one more until the first poll and in a stretch of checks.
    assert events <= 1001 + 64 + 64


@pytest.fixture
def wait_from(sim, monkeypatch):
    """Gives a function that calls Stream.wait_event() from a module of the given name."""
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda _, stream: sim.wait_for(stream))
    monkeypatch.setattr("flopsx.capture.device.stream_waits._is_current", lambda _: True)
    call = lambda stream: streams.wait_event(streams, stream)  # noqa: E731, F821
    return lambda name: types.FunctionType(
        call.__code__, {"__name__": name, "streams": torch.cuda.Stream}
    )


@pytest.mark.parametrize("detail", ["op", "module"])
def test_a_wait_for_a_stream_of_unseen_kernels_is_nobodys_time(sim, wait_from, detail):
    sim.kernels_take(tanh=LONG)

    def forward(_, x):
        x.tanh()
        with sim.side_stream() as stream:
            sim.launch_unseen(5000)
        wait_from("user")(stream)
        x.tanh()

    model = Calls(forward)
    profile = observe(sim, lambda: model(batch(sim)), model, detail=detail)
    cost = profile[""].forward
    assert (cost.device_seconds, cost.device_wait_seconds) == (ms(2 * LONG), 0)
    assert profile.collectives == ()


def test_fsdps_wait_goes_to_its_modules_collective(sim, wait_from, all_reduce):
    def forward(_, x):
        with sim.side_stream() as stream:
            all_reduce(x, 0)
            sim.launch_unseen(5000)
        x.tanh()
        wait_from("torch.distributed.fsdp._fully_shard")(stream)
        x.tanh()

    model = nn.Sequential(Calls(forward))
    profile = observe(sim, lambda: model(batch(sim)), model)
    assert [(op.name, op.device_seconds) for op in profile.ops] == [("aten::tanh", ms(2))]
    assert [(row.name, row.module, row.calls, row.wait_seconds) for row in profile.collectives] == [
        ("all_reduce", "0", 1, ms(4999))
    ]


@pytest.mark.parametrize("timing", ["events", "kernels"])
def test_work_that_names_no_device_is_timed_on_the_one_in_use(sim, monkeypatch, timing):
    monkeypatch.setattr("flopsx.capture.device.accelerator.accelerator_type", lambda: sim.kind)
    batch(sim, 1).tanh()
    contexts = sim.count("contexts on 0")
    declared = flopsx.region("first", macs=1)(lambda: sim.launch_unseen(7, device=1))
    assert observe(sim, declared, timing=timing)["first"].forward.seconds == ms(7)
    assert sim.kind != "cuda" or sim.count("contexts on 0") == contexts == 0


def test_no_event_is_read_during_a_capture_on_rocm(sim, capture, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    sim.ignore_capture_modes()
    model, x = layer(sim), batch(sim)

    def meanwhile():
        thread = threading.Thread(target=lambda: [model(x) for _ in range(200)])
        thread.start()
        thread.join()

    profile = observe(sim, lambda: capture(meanwhile), model)
    assert profile[""].forward.device_seconds == ms(800)


def test_a_fault_while_another_device_is_read_does_not_end_the_process(sim):
    with flopsx.profile() as profiler:
        for index in (0, 1):
            layer(sim, index)(batch(sim, index))
    profiler_of_second = flopsx.profile()
    with profiler_of_second:
        batch(sim, 1).tanh()
    sim.fault()
    with pytest.warns(RuntimeWarning, match="Device timing was turned off"):
        assert profiler_of_second.result().total.forward.flops > 0
    del profiler


def test_the_default_stream_is_never_asked_whether_it_captures(sim):
    x = batch(sim)
    observe(sim, lambda: [x.tanh() for _ in range(10)])
    assert sim.count("capture checks") == 0


def test_an_op_on_no_elements_needs_no_event(sim):
    x, nothing = batch(sim), batch(sim)[:0]
    profile, events = events_in_a_later_step(
        sim, lambda: (x.tanh(), [nothing.tanh() for _ in range(50)], x.tanh())
    )
    assert (profile.total.forward.device_seconds, events) == (ms(2), 2)


@pytest.mark.parametrize("timing", ["events", "kernels"])
@pytest.mark.parametrize("kind", ["collective", "copy"])
def test_work_that_computation_hides_costs_no_mfu(sim, all_reduce, timing, kind):
    sim.complete_late()
    sim.kernels_take(mm=1000, copy_=700)
    model, x = layer(sim), torch.empty(4000, 8, device=sim.device())
    with flopsx.profile(model, timing=timing) as profiler:
        for _ in range(8):
            with sim.side_stream():
                all_reduce(x, 700) if kind == "collective" else x.clone()
            model(x)
            sim.idle(0)
            profiler.step()
    analysis = profiler.result().with_peaks({"float32": 2_048_000}).analysis
    assert analysis.mfu == pytest.approx(0.5, rel=1e-3)
    assert not {"communication", "host"} & {each.kind for each in analysis.findings}


def test_a_collective_on_the_computing_stream_is_a_wait(sim, all_reduce):
    model, x = layer(sim), batch(sim)
    profile = observe(sim, lambda: (model(x), all_reduce(x, 700)), model)
    assert [row.wait_seconds for row in profile.collectives] == [ms(700)]


@pytest.mark.parametrize("timing", ["events", "kernels"])
@pytest.mark.parametrize("read", ["result", "window"])
def test_a_stuck_stream_costs_only_its_unfinished_timings(sim, monkeypatch, timing, read):
    monkeypatch.setattr("flopsx.capture.device.waiting.PATIENCE_SECONDS", 0.05)
    sim.complete_late()
    sim.set_cupti(records_a_buffer=1)
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model, timing=timing) as profiler:
        model(x)
        sim.idle(0)
        profiler.step()
        sim.launch_unseen(math.inf)
        model(x)
        profiler.step()
    profile = getattr(profiler, read)()
    assert (profile[""].forward.seconds, profile[""].forward.macs) == (ms(4), 1024)
    assert profile.dropped_timings > 0
    assert "stuck device" in [each.kind for each in profile.caveats]


def test_a_signal_interrupts_the_wait_for_a_stuck_stream(sim):
    def interrupt(*_):
        raise KeyboardInterrupt

    sim.complete_late()
    with flopsx.profile() as profiler:
        batch(sim).tanh()
        sim.launch_unseen(math.inf)
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            profiler.result()
    finally:
        signal.signal(signal.SIGALRM, previous)
