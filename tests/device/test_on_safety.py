import os
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import flopsx
from tests.device.common import batch, layer, ms, observe
from tests.helpers import run_python


@pytest.mark.parametrize("detail", ["op", "module"])
def test_captured_ops_are_not_counted_and_the_capture_survives(sim, detail):
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model, detail=detail) as profiler, flopsx.region("around"):
        model(x)
        with sim.capture():
            for _ in range(200):
                model(x)
            profiler.step()
            profiler.result()
        model(x)
    profile = profiler.result()
    assert profile[""].forward.device_seconds == ms(8)
    assert profile[""].forward.macs == (1024 if detail == "op" else None)
    assert "Ops that were only captured into a graph are not counted: 200." in profile.notes


def test_a_capture_on_another_thread_survives_while_this_one_reads_events(sim):
    model, x = layer(sim), batch(sim)
    began, done, outcome = threading.Event(), threading.Event(), []

    def capture():
        with sim.capture():  # with no op in it, so that flopsx cannot know of it
            began.set()
            done.wait()
        outcome.append("intact")

    thread = threading.Thread(target=capture)
    thread.start()
    began.wait()
    try:
        profile = observe(sim, lambda: [model(x) for _ in range(500)], model)
    finally:
        done.set()
        thread.join()
    assert (outcome, profile[""].forward.device_seconds) == (["intact"], ms(2000))


def test_a_replay_is_timed_as_a_whole(sim, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: sim.launch_unseen(30))
    x = batch(sim)
    profile = observe(sim, lambda: (x.tanh(), torch.cuda.CUDAGraph.replay(None), x.tanh()))
    assert [(op.name, op.calls, op.device_seconds) for op in profile.uncounted] == [
        ("graph::replay", 1, ms(30))
    ]
    assert profile.total.forward.device_seconds == ms(32)
    assert any("inside them cannot be seen" in note for note in profile.notes)


def test_a_fault_warns_once_and_leaves_the_users_error(sim):
    model, x = layer(sim), batch(sim)
    with pytest.warns(RuntimeWarning, match="Device timing was turned off") as caught:  # noqa: PT031
        with flopsx.profile(model) as profiler:
            model(x)
            profiler.result()
            model(x)
            sim.fault()
            for _ in range(3):
                with pytest.raises(RuntimeError, match="an illegal memory access, or error 700"):
                    model(x)
                profiler.step()
        profile = profiler.result()
    assert (len(caught), sim.count("after fault")) == (1, 1)
    assert (profile[""].forward.macs, profile[""].forward.device_seconds) == (1024, ms(4))
    assert profile.dropped_timings == 1


def test_a_fault_that_only_reading_finds_does_not_raise(sim):
    with flopsx.profile() as profiler:
        layer(sim)(batch(sim))
    sim.fault()
    with pytest.warns(RuntimeWarning, match="Device timing was turned off"):
        assert profiler.result().total.forward.macs == 512


def test_no_context_is_made_on_a_device_that_the_program_does_not_use(sim):
    if sim.kind != "cuda":
        pytest.skip("only the real guard sets devices lazily")
    model, x = layer(sim, 1), batch(sim, 1)
    sim.reset()
    observe(sim, lambda: [model(x) for _ in range(100)], model)
    assert (sim.count("records") > 100, sim.count("contexts on 0")) == (True, 0)


def test_forked_loader_workers_never_touch_the_device(sim):
    model, x = layer(sim), batch(sim)
    sim.complete_late()
    loader = DataLoader(
        torch.ones(8, 2), batch_size=2, num_workers=2, multiprocessing_context="fork"
    )
    profile = observe(sim, lambda: [model(x) for _ in range(2) for _ in loader], model)
    assert profile[""].forward.device_seconds == ms(8 * 4)


def test_a_child_and_the_exit_leave_pending_events_alone(sim):
    run = run_python(f"""
        import os, sys, flopsx
        from tests.device.common import batch
        from tests.device.simulator import Simulator
        sim = Simulator({os.environ["FLOPSX_SIMULATOR"]!r})
        sim.complete_late()
        profiler = flopsx.profile().start()
        batch(sim).tanh()
        if child := os.fork():
            print(os.waitpid(child, 0)[1], sim.count("records") >= 2, sim.count("subtractions"))
        else:
            profiler.stop()
            profiler.result()
    """)
    assert run.stdout == "0 True 0\n"
