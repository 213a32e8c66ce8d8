"""Kernel records, from the stand-in for CUPTI."""

import os
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import flopsx
from flopsx.result.ranks import Rank
from tests.device.common import batch, layer, ms
from tests.device.common import observe as observe_with
from tests.device.test_on_timeline import on_streams
from tests.device.test_on_timing import training_step
from tests.helpers import Calls, run_python


def observe(sim, function, model=None, **options):
    return observe_with(sim, function, model, timing="kernels", **options)


def caveat_counts(profile):
    return [(each.kind, each.count) for each in profile.caveats]


DELIVERIES = [
    {},
    {"records_a_buffer": 3},
    {"records_a_buffer": 2, "late": 1, "reorder": 1},
]


@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize("delivery", DELIVERIES, ids=str)
def test_every_phase_and_thread_has_its_exact_time(sim, delivery, detail):
    model, step = training_step(sim)
    training_step(sim)[1]()
    by_autograd = sim.count("records")
    sim.reset()
    sim.kernels_take(mm=4, addmm=5, tanh=1, tanh_backward=2, sum=0.5, add=0.25)
    sim.set_cupti(**delivery)
    profile = observe(sim, flopsx.region("step")(step), model, detail=detail)
    linear = profile["block.0"]
    assert (linear.forward.kernel_seconds, linear.recompute.kernel_seconds) == (ms(5), ms(5))
    assert linear.backward.kernel_seconds == ms(2 * 4 + 0.5)
    assert profile["block.1"].backward.kernel_seconds == ms(2)
    assert profile.total.optimizer.kernel_seconds == ms(0.5)
    whole = profile["step"].all_phases
    assert (whole.seconds, whole.busy_seconds, whole.device_seconds) == (ms(23), ms(23), None)
    assert (profile.dropped_timings, profile.caveats, sim.cupti("enabled")) == (0, (), 0)
    # One ends the step, and result() waits for another.
    assert sim.count("records") == by_autograd + 2
    if detail == "op":
        assert {op.name: op.seconds for op in profile.ops if op.phase == "forward"} == {
            "aten::addmm": ms(5),
            "aten::tanh": ms(1),
        }


def test_launch_gaps_and_waits_for_streams_are_no_part_of_a_kernel(sim):
    def forward(self, x):
        x.tanh()
        with sim.side_stream(joined=True):
            self.side(x)
        x.tanh()
        sim.idle(40)
        x.tanh().to(sim.device(1))

    sim.kernels_take(mm=50, copy_=3)
    model = Calls(forward, side=layer(sim))
    profile = observe(sim, lambda: model(batch(sim)), model)
    times = {op.name: op.kernel_seconds for op in profile.ops}
    assert times == {"aten::tanh": ms(3), "aten::mm": ms(50), "aten::copy_": ms(3)}


def test_kernels_that_bypass_the_dispatcher_are_listed_by_name_under_their_module(sim):
    def forward(_, x):
        sim.launch_unseen(2, "_ZN5flash16flash_fwd_kernelILi64EEEvf")
        sim.launch_unseen(3, "_ZN5flash16flash_fwd_kernelILi128EEEvf")
        sim.launch_unseen(0.5, "fill")
        x.tanh()

    def run():
        model(batch(sim))
        thread = threading.Thread(target=sim.launch_unseen, args=(7, "loader\x1b"))
        thread.start()
        thread.join()

    model = nn.Sequential(Calls(forward))
    profile = observe(sim, run, model)
    assert {op.name: (op.module, op.calls, op.kernel_seconds) for op in profile.ops} == {
        "kernel::flash::flash_fwd_kernel": ("0", 2, ms(5)),
        "kernel::memset": ("0", 1, ms(0.5)),
        "aten::tanh": ("0", 1, ms(1)),
        "kernel::loader\x1b": (None, 1, ms(7)),
    }
    assert [op.name[8:13] for op in profile.uncounted] == ["loade", "flash"]
    assert "\x1b" not in str(profile)


def test_an_op_that_raises_or_waits_for_its_kernels_leaves_the_tags_in_order(sim):
    x = batch(sim)
    sim.set_cupti(records_a_buffer=1)  # each record comes while its op still runs

    def run():
        with pytest.raises(RuntimeError):
            x @ x
        x.tanh(), x.tanh()

    assert [(op.name, op.kernel_seconds) for op in observe(sim, run).ops] == [("aten::tanh", ms(2))]


def test_idle_time_goes_to_the_module_whose_code_kept_the_host(sim):
    def dawdle(_, x):
        sim.idle(3000)
        return x

    sim.kernels_take(mm=4000, tanh=1000)
    model = nn.Sequential(layer(sim), Calls(dawdle), nn.Tanh())
    with flopsx.profile(model, every=2, timing="kernels") as profiler:
        for _ in range(3):
            model(batch(sim))
            assert bool(sim.cupti("enabled")) != (_ == 1)
            profiler.step()
    profile = profiler.result()
    assert [profile[name].forward.device_wait_seconds for name in "012"] == [0, ms(6000), 0]
    assert profile.total.forward.device_wait_seconds == ms(6000)
    profile = replace(profile, wall_seconds=16.0)
    said = "busy for 5.00s a step (62%) and idle for 3.00s. It waited 3.00s for the host, most of"
    assert f"{said} all for code in layer 1: 3.00s." in " ".join(str(profile).split())


def test_a_collective_has_its_true_duration_and_the_share_that_is_hidden(sim, all_reduce, tmp_path):
    def forward(self, x):
        with sim.side_stream(joined=True):
            all_reduce(x, 10)
            sim.launch_unseen(0, "nothing")
        self.first(x)  # after it

    def overlapped(self, x):
        with sim.side_stream():
            all_reduce(x, 10)
        self.first(x)

    for function, exposed in ((forward, 10), (overlapped, 6)):
        sim.reset()
        sim.kernels_take(mm=4)
        model = Calls(function, first=layer(sim))
        profile = observe(sim, lambda model=model: model(batch(sim)), model)
        (transfer,) = profile.transfers
        assert transfer[:4] == ("all_reduce", "", "forward", None)
        assert (transfer.kernel_seconds, transfer.busy_seconds) == (ms(10), ms(exposed))
        assert transfer.hidden_share == pytest.approx(1 - exposed / 10)
        cost = profile[""].forward
        assert (cost.kernel_seconds, cost.busy_seconds) == (ms(14), ms(4 + exposed))
    assert (profile.uncounted, profile.ops[-1].calls) == ((), 1)
    assert "kernel::ncclDevKernel_AllReduce" in {op.name for op in profile.ops}
    assert "all_reduce forward 10.0ms 6.00ms 40%" in " ".join(str(profile).split())

    for number in range(2):
        replace(profile, rank=Rank(number, 2, "j")).save(tmp_path / f"{number}.json")
    merged = flopsx.merge(sorted(tmp_path.iterdir()))
    assert [(t.kernel_seconds, t.busy_seconds) for t in merged.transfers] == [(ms(20), ms(12))]
    assert merged["first"].forward.kernel_seconds == ms(8)
    assert flopsx.diff(profile, merged).total.growth("kernel_seconds") == pytest.approx(1)


def test_dropped_and_invalid_records_are_counted(sim):
    x = batch(sim)
    sim.set_cupti(drop=2, no_times=3)
    profile = observe(sim, lambda: [x.tanh() for _ in range(10)])
    assert [(op.calls, op.kernel_seconds) for op in profile.ops] == [(10, ms(5))]
    assert (profile.dropped_timings, caveat_counts(profile)) == (
        *(5, [("lost records", 2), ("invalid records", 3)]),
    )


def test_memory_is_bounded_when_no_buffer_comes_back(sim):
    x = batch(sim)
    sim.set_cupti(late=1, records_a_buffer=4)
    profile = observe(sim, lambda: [x.tanh() for _ in range(100)])
    # Each launch has four records, and 64 buffers are lent.
    assert profile.total.forward.kernel_seconds == ms(64)
    assert (profile.ops[0].calls, caveat_counts(profile)) == (100, [("lost records", 4 * 36)])


def test_a_release_that_cannot_be_refused_a_buffer_always_gets_one(sim):
    x = batch(sim)
    sim.set_cupti(late=1, records_a_buffer=4, version=26)
    profile = observe(sim, lambda: [x.tanh() for _ in range(100)])
    assert (profile.total.forward.kernel_seconds, caveat_counts(profile)) == (ms(100), [])


@pytest.mark.parametrize("version", [18, 28, 130300, 130502])
def test_known_releases_give_records(sim, version):
    sim.set_cupti(version=version)
    assert observe(sim, lambda: batch(sim).tanh()).total.forward.kernel_seconds == ms(1)


def test_a_long_run_is_exact_across_every_ring(sim):
    x = batch(sim)
    sim.kernels_take(tanh=0.001)
    profile = observe(sim, lambda: [x.tanh() is None for _ in range(140_000)])
    cost = profile.total.forward
    assert (cost.kernel_seconds, cost.busy_seconds, profile.caveats) == (ms(140), ms(140), ())


def test_unfinished_work_waits_while_the_profile_runs_and_is_counted_after(sim):
    sim.complete_late()
    x = batch(sim)
    with flopsx.profile(timing="kernels") as profiler:
        with sim.side_stream():
            sim.launch_unseen(50)  # on a stream that flopsx cannot know of
        x.tanh()
        assert profiler.result().dropped_timings > 0
        sim.idle(0)
        live = profiler.result()
        with sim.side_stream():
            sim.launch_unseen(50)
    assert (live.total.forward.kernel_seconds, live.dropped_timings) == (ms(51), 0)
    assert caveat_counts(profiler.result()) == [("invalid records", 1)]


def test_two_profiles_do_not_get_each_others_kernels(sim):
    x = batch(sim)
    with flopsx.profile(timing="kernels") as first:
        x.tanh()
    second = observe(sim, lambda: (x.tanh(), x.tanh()))
    assert [each.total.forward.kernel_seconds for each in (first.result(), second)] == [
        ms(1),
        ms(2),
    ]


@pytest.mark.parametrize(
    ("settings", "variable", "reason"),
    [
        ({"version": 130600}, "UNUSED", "CUPTI 130600 are not known"),
        ({"refuse": 1}, "UNUSED", "refused with error 39"),
        ({}, "NSYS_PROFILING_SESSION_ID", "Nsight"),
    ],
)
def test_events_take_over_where_cupti_cannot_be_had(sim, monkeypatch, settings, variable, reason):
    sim.set_cupti(**settings)
    monkeypatch.setenv(variable, "1")
    profile = observe(sim, lambda: batch(sim).tanh())
    cost = profile.total.forward
    assert (cost.device_seconds, cost.kernel_seconds, sim.cupti("enabled")) == (ms(1), None, 0)
    assert [reason in note for note in profile.notes] == [True]


def test_auto_means_events(sim):
    assert observe_with(sim, lambda: batch(sim).tanh()).total.forward.kernel_seconds is None
    assert sim.count("cupti calls") == sim.count("pushes") == 0


@pytest.fixture
def theirs(sim, monkeypatch):
    """A torch.profiler whose Kineto is the stand-in's second client."""
    module = torch.autograd.profiler
    monkeypatch.setattr(module, "_prepare_profiler", lambda *_, **__: sim.other_client(True))
    monkeypatch.setattr(module, "_enable_profiler", lambda *_: None)
    monkeypatch.setattr(module, "_disable_profiler", lambda: sim.other_client(False) or "results")
    return module.profile(use_kineto=True)


def test_torch_profiler_gets_its_data_during_a_profile(sim, theirs):
    model, x = layer(sim), batch(sim)

    def run():
        model(x)
        with flopsx.region("both"), theirs:
            model(x), model(x)
        model(x)

    profile = observe(sim, run, model)
    assert sim.cupti("seen by the other client") == 2
    assert (profile[""].forward.seconds, profile[""].forward.device_seconds) == (ms(16), ms(12))
    assert caveat_counts(profile) == [("kernel records ended", None)]


def test_torch_profiler_keeps_cupti_from_its_warm_up_on(sim, theirs):
    theirs._prepare_trace()
    profile = observe(sim, lambda: batch(sim).tanh())
    theirs.__exit__(None, None, None)
    assert (sim.cupti("seen by the other client"), profile.total.forward.seconds) == (1, ms(1))
    assert caveat_counts(profile) == [("no kernel records", None)]
    assert observe_with(sim, lambda: batch(sim).tanh(), timing="kernels").ops[0].kernel_seconds


def test_torch_profiler_gets_its_data_between_a_stop_and_the_result(sim, theirs):
    x, prepare = batch(sim), type(theirs)._prepare_trace
    with flopsx.profile(timing="kernels") as profiler:
        x.tanh()
    with theirs:
        x.tanh(), x.tanh()
        profile = profiler.result()
    assert (sim.cupti("seen by the other client"), profile.ops[0].kernel_seconds) == (2, ms(1))
    assert type(theirs)._prepare_trace is prepare


def test_times_stay_right_after_torch_profiler_has_changed_the_records_clock(sim, theirs):
    x = batch(sim)
    with theirs:
        x.tanh()
    profile = observe(sim, lambda: (x.tanh(), sim.idle(3), x.tanh()), timeline=1)
    cost = profile.total.forward
    assert (cost.kernel_seconds, cost.device_wait_seconds) == pytest.approx((2e-3, 3e-3), rel=1e-3)
    first, second = on_streams(profile, "kernel")
    assert second.start - first.start == pytest.approx(4000, rel=1e-3)


def test_a_fault_leaves_the_users_error_and_the_times_so_far(sim):
    x = batch(sim)
    profiler = flopsx.profile(timing="kernels").start()
    x.tanh()
    sim.fault()
    with pytest.raises(RuntimeError, match="error 700"):
        x.tanh()
    with pytest.warns(RuntimeWarning, match="Device timing was turned off"):
        profiler.stop()
    assert profiler.result().total.forward.kernel_seconds == ms(1)


def test_a_child_and_the_exit_leave_cupti_alone(sim):
    run = run_python(
        f"""
        import os, flopsx
        from tests.device.common import batch
        from tests.device.simulator import Simulator
        sim = Simulator({os.environ["FLOPSX_SIMULATOR"]!r})
        profiler = flopsx.profile(timing="kernels").start()
        with flopsx.region("open"):
            batch(sim).tanh()
            child = os.fork()
        if child:
            print(os.waitpid(child, 0)[1])
        else:
            profiler.stop()
            profiler.result()
    """,
        env={"TORCH_CPP_LOG_LEVEL": "ERROR"},
    )  # torch warns that the stand-in replaces its kernels
    assert (run.stdout, run.stderr) == ("0\n", "")
