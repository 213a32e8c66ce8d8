"""Waits for other streams, devices that the program does not use, and other traps of events."""

import threading
import time
import types

import pytest
import torch
from torch import nn

import flopsx
from tests.device.common import batch, layer, ms, observe, pause
from tests.helpers import Calls

# An op whose kernel is about as long as its real time on the host counts as waiting for the host.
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
            time.sleep(0.55)
        sim.wait_for(stream)
        x.tanh()

    model = Calls(forward)
    own = observe(sim, lambda: model(x), model)[""].own.forward
    assert (own.device_seconds, own.device_wait_seconds) == (ms(LONG * (2 + ops_between)), 0)


def test_events_are_shared_again_once_the_other_stream_is_done(sim):
    x = batch(sim)

    def run():
        with sim.side_stream(joined=True):
            x.tanh()
        for _ in range(1000):
            x.tanh()

    assert observe(sim, run).total.forward.device_seconds == ms(1001)
    # One an op, one more until the first poll, and one after each poll.
    assert sim.count("records") <= 1001 + 64 + 1001 // 64 + 1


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


def test_an_unseen_kernel_in_a_pause_is_not_waiting_for_the_host(sim):
    sim.kernels_take(tanh=LONG)
    x = batch(sim)
    profile = observe(sim, lambda: (x.tanh(), sim.launch_unseen(9000), pause(sim, 0), x.tanh()))
    assert profile.total.forward.device_wait_seconds == 0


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
    profile = observe(sim, lambda: (x.tanh(), [nothing.tanh() for _ in range(50)], x.tanh()))
    assert (profile.total.forward.device_seconds, sim.count("records")) == (ms(2), 3)
