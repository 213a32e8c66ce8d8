import gc
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.device.common import batch, events_in_a_later_step, layer, ms, observe
from tests.helpers import Calls


def test_each_op_and_module_has_its_exact_time_from_one_record_an_op(sim):
    sim.complete_late()
    model = nn.Sequential(layer(sim), nn.Sequential(nn.Tanh(), nn.Flatten(0), nn.Tanh()))
    profile, events = events_in_a_later_step(sim, lambda: model(batch(sim)), model)
    assert [(op.name, op.module, op.device_seconds) for op in profile.ops] == [
        ("aten::mm", "0", ms(4)),
        ("aten::tanh", "1.0", ms(1)),
        ("aten::tanh", "1.2", ms(1)),
    ]
    times = [node.forward.device_seconds for node in profile.modules]
    assert times == [ms(6), ms(4), ms(2), ms(1), None, ms(1)]
    assert profile["0"].forward.flops_per_second == pytest.approx(1024 / 4e-3)
    assert events == 4


def test_views_and_cpu_ops_record_nothing(sim):
    x = batch(sim)
    profile = observe(sim, lambda: (x.T[1:].unsqueeze(0), nn.Linear(8, 2)(torch.ones(8))))
    assert (sim.count("records"), profile.total.forward.device_seconds) == (0, None)


def test_a_long_run_averages_about_one_record_an_op_from_a_small_pool(sim):
    model, x = nn.Sequential(layer(sim), nn.Tanh()), batch(sim)
    profile, events = events_in_a_later_step(sim, lambda: [model(x) for _ in range(2000)], model)
    assert profile.total.forward.device_seconds == ms(2000 * 5)
    assert events < 1.03 * 4000
    assert sim.count("new events") < 70
    made = sim.count("new events")
    del profile
    gc.collect()  # the first profiler's events go back to the pool
    observe(sim, lambda: [model(x) for _ in range(100)], model)
    assert sim.count("new events") == made


def test_a_host_pause_is_charged_to_neither_op_and_is_marked(sim):
    slow = Calls(lambda _, x: sim.idle(300) or x.tanh())
    model = nn.Sequential(layer(sim), slow)
    sim.kernels_take(mm=4000)
    profile = observe(sim, lambda: model(batch(sim)), model)
    assert [op.device_seconds for op in profile.ops] == [ms(4000), ms(1)]
    assert [profile[name].forward.device_wait_seconds for name in "01"] == [0, ms(300)]
    text = profile.report(min_share=0)
    assert ("stream" in text, "*1.00ms" in text, "*4.00s" in text) == (True, True, False)


def test_precision_does_not_fade_in_a_long_run(sim):
    x = batch(sim)
    sim.kernels_take(tanh=0.002)
    profile = observe(sim, lambda: (x.tanh(), sim.idle(1e8), x.tanh()))
    assert profile.total.forward.device_seconds == pytest.approx(4e-6, rel=1e-4)


def training_step(sim):
    block = nn.Sequential(layer(sim, bias=True), nn.Tanh())
    model = Calls(
        lambda self, x: checkpoint(self.block, x, use_reentrant=True, preserve_rng_state=False),
        block=block,
    )
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    threads = set()
    block[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    sim.kernels_take(add=0.25)

    def step():
        output = model(batch(sim, grad=True))
        output.backward(torch.empty_like(output))
        optimizer.step()
        assert threads and threading.get_ident() not in threads  # noqa: PT018

    return model, step


@pytest.mark.parametrize("detail", ["op", "module"])
def test_every_phase_is_timed_across_autograds_worker_threads(sim, detail):
    model, step = training_step(sim)
    sim.complete_late()
    profile = observe(sim, flopsx.region("step")(step), model, detail=detail)
    linear = profile["block.0"]
    assert (linear.forward.device_seconds, linear.recompute.device_seconds) == (ms(5), ms(5))
    assert linear.backward.device_seconds == ms(2 * 4 + 0.5)
    assert profile["block.1"].backward.device_seconds == ms(2)
    assert profile.total.optimizer.device_seconds == ms(0.5)
    assert profile["step"].all_phases.device_seconds == ms(6 + 6 + 10.5 + 0.5)
    assert profile.dropped_timings == 0


@pytest.mark.parametrize("detail", ["op", "module"])
def test_a_pass_that_begins_on_the_cpu_is_followed_to_a_device_not_seen_before(sim, detail):
    model = layer(sim)
    loss = model(batch(sim)).cpu().sum()
    total = observe(sim, loss.backward, detail=detail).total
    assert (total.forward.device_seconds, total.backward.device_seconds) == (None, ms(4))


def test_detail_module_records_at_module_boundaries_only(sim):
    def chain(_, x):
        for _ in range(20):
            x = x.tanh()
        sim.launch_unseen(7)
        return x

    model = nn.Sequential(Calls(chain), Calls(chain))
    x = batch(sim, grad=True)
    profile = observe(sim, lambda: model(x).backward(batch(sim)), model, detail="module")
    for name in "01":
        assert profile[name].forward.device_seconds == ms(27)
        assert profile[name].backward.device_seconds == ms(40)
    # Forward has six boundaries, less one before any device work. Backward has three, result() one.
    assert sim.count("records") == 5 + 3 + 1


def test_work_on_two_streams_is_timed_on_each(sim):
    def forward(self, x):
        first = x.tanh()
        with sim.side_stream(joined=True):
            self.side(x)
        return first.tanh()

    model = Calls(forward, side=layer(sim))
    sim.kernels_take(mm=50)
    profile = observe(sim, lambda: model(batch(sim)), model)
    assert profile["side"].forward.device_seconds == ms(50)
    assert profile[""].own.forward.device_seconds == ms(2)  # without its wait for the side stream


def test_work_on_two_devices_is_timed_on_each(sim):
    sim.kernels_take(copy_=3)
    model = Calls(
        lambda self, x, y: self.first(x).to(sim.device(1)) + self.second(y),
        first=layer(sim, 0),
        second=layer(sim, 1),
    )

    def step():
        output = model(batch(sim, 0), batch(sim, 1))
        output.backward(torch.empty_like(output))

    profile = observe(sim, step, model)
    for name in ("first", "second"):
        assert (
            profile[name].forward.device_seconds == profile[name].backward.device_seconds == ms(4)
        )


def test_two_threads_on_one_stream_do_not_take_each_others_time(sim):
    model, x = layer(sim), batch(sim)

    def run():
        x.tanh()
        thread = threading.Thread(target=model, args=(x,))
        thread.start()
        thread.join()
        x.tanh()

    profile = observe(sim, run, model)
    assert profile.total.own.forward.device_seconds == ms(2)
    assert profile[""].forward.device_seconds == ms(4)


def test_a_host_far_ahead_drops_timings_but_no_counts(sim, monkeypatch):
    monkeypatch.setattr("flopsx.capture.probe.context.PENDING_PER_STREAM", 101)
    sim.complete_late()
    model, x = layer(sim), batch(sim)

    with flopsx.profile(model) as profiler:
        model(x)
        profiler.step()
        profiler.window()
        for _ in range(1000):
            model(x)
        sim.idle(0)
        model(x)
    profile = profiler.window()
    assert profile[""].forward.macs == 1001 * 512
    # Of 101 places, one holds a start and one stays free. The last op finds room again.
    assert (profile[""].forward.device_seconds, profile.dropped_timings) == (ms(100 * 4), 901)
    assert sim.count("new events") <= 101 + 4  # steps and waits have their own
    assert "901 device timings dropped" in " ".join(str(profile).split())


def test_skipped_steps_record_only_their_end_and_leave_no_gap(sim):
    model, x = layer(sim), batch(sim)
    sim.kernels_take(mm=4000)
    events = []
    with flopsx.profile(model, every=3) as profiler:
        for _ in range(6):
            before = sim.count("records")
            model(x)
            profiler.step()
            events.append(sim.count("records") - before)
    cost = profiler.result()[""].forward
    assert (cost.device_seconds, cost.device_wait_seconds) == (ms(8000), 0)
    assert events[1:] == [1, 1, 2 + 1, 1, 1]


def test_a_declared_region_is_timed_as_a_whole(sim):
    def run():
        batch(sim).tanh()
        with flopsx.region("triton", macs=100):
            sim.launch_unseen(7)
            batch(sim).tanh()
            sim.launch_unseen(8)

    profile = observe(sim, run)
    assert {op.name: op.device_seconds for op in profile.ops}["region::triton"] == ms(15)
    assert profile["triton"].forward.device_seconds == ms(16)


def test_an_op_without_a_formula_has_the_time_that_its_inner_ops_leave(sim):
    @torch.library.custom_op("device_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        sim.launch_unseen(7)
        return x.tanh()

    profile = observe(sim, lambda: mystery(batch(sim)))
    assert [(op.name, op.device_seconds) for op in profile.uncounted] == [
        ("device_test::mystery", ms(7))
    ]
    assert profile.total.forward.device_seconds == ms(8)
