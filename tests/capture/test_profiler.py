import threading

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import Calls, assert_consistent, batch, linear, macs, observe


def run_steps(count, **options):
    model = linear()
    with flopsx.profile(model, **options) as profiler:
        for step in range(count):
            model(torch.ones(2**step, 8)).sum().backward()
            profiler.step()
    return profiler.result()


@pytest.mark.parametrize(
    ("options", "observed"),
    [({}, range(7)), ({"skip": 2}, range(2, 7)), ({"skip": 1, "every": 3}, [1, 4])],
)
def test_totals_cover_exactly_the_observed_steps(options, observed):
    profile = run_steps(7, **options)
    expected = sum(128 * 2**step for step in observed)
    assert (profile.steps, profile[""].calls) == (len(observed), len(observed))
    assert macs(profile[""]) == (expected, expected, 0)


def test_a_profile_without_marks_is_one_step():
    assert observe(lambda: linear()(batch())).steps == 1


def test_a_profile_that_skipped_everything_says_so():
    profile = run_steps(2, skip=5)
    assert (profile.steps, profile.total.forward.flops) == (0, 0)
    assert "No step was observed" in str(profile)


def test_a_result_can_be_taken_while_running_and_does_not_change():
    model = linear()
    with flopsx.profile(model) as profiler:
        model(batch())
        early = profiler.result()
        model(batch())
    model(batch())
    assert (early[""].forward.macs, profiler.result()[""].forward.macs) == (512, 1024)


def test_starting_again_adds_to_the_totals():
    model = linear()
    profiler = flopsx.profile(model)
    with profiler:
        loss = model(batch()).sum()
    model(batch())
    with profiler:
        model(batch())
        loss.backward()
    assert macs(profiler.result()[""]) == (1024, 512, 0)


def test_a_profile_may_start_and_stop_inside_a_module():
    def forward(self, x):
        with profiler:
            return self.fc(x)

    model = Calls(forward, fc=linear())
    profiler = flopsx.profile(model)
    model(batch())
    assert [(node.calls, node.forward.macs) for node in profiler.result().modules] == [
        (0, 512),
        (1, 512),
    ]


def test_a_third_profile_counts_what_the_first_did():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU())

    def counts():
        model.zero_grad()
        profile = observe(lambda: model(torch.ones(4, 8)).sum().backward(), model)
        return {op._replace(host_seconds=None) for op in profile.ops}

    first = counts()
    counts()
    flopsx.uninstall()
    assert counts() == first


def test_uninstall_leaves_the_dispatcher_as_it_was():
    def is_tapped():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")

    with flopsx.profile(), pytest.raises(RuntimeError, match="while a profile is running"):
        flopsx.uninstall()
    assert is_tapped()
    flopsx.uninstall()
    flopsx.uninstall()
    assert not is_tapped()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_and_the_measurements_stay(error):
    def fail(_, x):
        raise error("the user's")

    model = nn.Sequential(linear(), Calls(fail))
    with pytest.raises(error, match="the user's"), flopsx.profile(model) as profiler:
        model(batch())
    assert (profiler.result()["0"].forward.macs, profiler.result()["1"].calls) == (512, 1)
    assert observe(lambda: model[0](batch())).total.forward.macs == 512


def test_an_op_that_fails_is_not_counted_and_later_ones_are():
    def run():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            batch() @ batch()
        batch() @ batch().T

    assert [op.calls for op in observe(run).ops if op.name == "aten::mm"] == [1]


def test_misuse_gets_a_clear_error():
    profiler = flopsx.profile()
    for call in (profiler.stop, profiler.step, profiler.result):
        with pytest.raises(RuntimeError, match=r"before start\(\)"):
            call()
    with profiler:
        with pytest.raises(RuntimeError, match="already running"):
            profiler.start()
        with pytest.raises(RuntimeError, match="another flopsx profile"):
            flopsx.profile().start()
        linear()(batch())
    assert profiler.result().total.forward.macs == 512
    with pytest.raises(RuntimeError, match=r"after stop\(\)"):
        profiler.stop()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "must be a torch.nn.Module, not str"),
        ({"model": nn.Linear}, TypeError, "not the class"),
        ({"model": [nn.ReLU()]}, TypeError, "ModuleDict"),
        ({"detail": "kernel"}, ValueError, "detail must be"),
        ({"skip": -1}, ValueError, "skip must be at least 0"),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"every": 1.5}, TypeError, "every must be an int"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        flopsx.profile(**arguments)


def test_profiles_come_and_go_while_other_threads_train():
    model, done, errors = nn.Sequential(linear(), nn.Tanh()), threading.Event(), []

    def work():
        try:
            while not done.is_set():
                torch.autograd.grad(model(batch()).sum(), model[0].weight)
        except Exception as error:
            errors.append(error)

    with flopsx.profile():
        pass
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(200):
            with flopsx.profile(model) as profiler:
                model(batch())
                assert_consistent(profiler.result())
            assert profiler.result()["0"].forward.macs % 512 == 0
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert errors == []
