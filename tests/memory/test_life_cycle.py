"""Steps, restarts, forks, errors and other profilers, with memory followed."""

import os
import threading
import weakref

import pytest
import torch
from torch import nn

import flopsx
from tests.capture.internals import context_of
from tests.capture.test_life_cycle import process_state, raising_at
from tests.helpers import Calls, batch, linear, run_python
from tests.memory.allocator import checked, follow, recorded_peak, torch_profiler


def allocating():
    return Calls(lambda _, size: torch.empty(size, dtype=torch.uint8))


def test_only_observed_steps_make_the_peak():
    model, sizes = allocating(), iter([9000, 100, 8000, 200, 7000])
    profile = follow(lambda: model(next(sizes)), model, steps=5, skip=1, every=2)
    assert profile.memory.peak_bytes == 200


def test_what_a_skipped_step_left_was_there_before():
    model, kept = allocating(), []
    profile = follow(lambda: kept.append(model(100)), model, steps=2, skip=1)
    assert (profile.memory.peak_bytes, profile.memory.by_kind["before"]) == (200, 100)


def test_no_observed_step_no_memory():
    with flopsx.profile(skip=1, memory=True) as profiler:
        torch.ones(4)
    assert profiler.result().memory is None
    assert "no memory" in [each.kind for each in profiler.result().caveats]


def test_a_restart_knows_what_is_left_of_its_blocks():
    model = allocating()
    with flopsx.profile(model, memory=True) as profiler:
        kept = [model(100), model(20)]
    del kept[0]
    model(9000)
    with profiler:
        model(150)
    assert checked(profiler.result()).memory.peak_bytes == 170
    follow(kept.clear)
    with profiler:
        model(160)
    assert checked(profiler.result()).memory.peak_bytes == 170


def test_work_that_is_set_aside_has_a_peak_of_its_own():
    model = allocating()
    with flopsx.profile(model, memory=True) as profiler:
        model(100)
        context_of(profiler).excluded.begin("evaluation")
        model(5000)
        context_of(profiler).excluded.end("evaluation")
        model(200)
    profile = checked(profiler.result())
    assert profile.memory.peak_bytes == 200
    assert [each.subject for each in profile.caveats if each.kind == "higher peak"] == [
        "5 kB, in the top module"
    ]


def test_a_result_can_be_taken_at_any_time():
    model = allocating()
    with flopsx.profile(model, memory=True) as profiler:
        for size in (100, 300):
            model(size)
            assert checked(profiler.result()).memory.peak_bytes == size


def test_results_are_the_same_and_no_tensor_is_kept():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(2, 3, 8, 8)).square().sum().backward()
        optimizer.step()
        weight = model[0].weight
        held = (weight, weight.grad, optimizer.state[weight]["exp_avg"])
        return weight.tolist(), [weakref.ref(each.untyped_storage()) for each in held]

    expected, _ = train()
    with flopsx.profile(memory=True) as profiler:
        weights, storages = train()
        profiler.step()
        assert (weights, [each() for each in storages]) == (expected, [None] * 3)


@pytest.mark.parametrize("order", ["ABba", "ABab", "BAab", "BAba"])
def test_beside_torch_profiler_in_any_order(order):
    model = allocating()
    ours, theirs = flopsx.profile(model, memory=True), torch_profiler()
    actions = {"A": ours.start, "a": ours.stop, "B": theirs.start, "b": theirs.stop}
    sizes = [100, 50, 300]
    for action, size in zip(order, [*sizes, 9000], strict=True):
        actions[action]()
        model(size)
    assert ours.result().memory.peak_bytes == max(sizes[order.index("A") : order.index("a")])
    assert recorded_peak(theirs) == max(sizes[order.index("B") : order.index("b")])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_allocate_while_profiles_come_and_go_and_the_process_forks():
    model, done = allocating(), threading.Event()

    def churn():
        while not done.is_set():
            [torch.empty(16, dtype=torch.uint8) for _ in range(50)]

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            with flopsx.profile(model, memory=True) as profiler:
                model(10**6)
                if (child := os.fork()) == 0:
                    os._exit(len(torch.empty(3)))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
            assert 0 <= checked(profiler.result()).memory.peak_bytes - 10**6 <= 3 * 50 * 16
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_not_followed_and_can_follow_itself():
    model = allocating()
    with flopsx.profile(model, memory=True) as profiler:
        kept = [model(100)]
        if (child := os.fork()) == 0:
            try:
                model(9000), kept.clear()
                own = follow(lambda: model(7), model).memory.peak_bytes
                os._exit((profiler.result().memory.peak_bytes, own) != (100, 7))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert profiler.result().memory.peak_bytes == 100


def test_its_own_memory_does_not_follow_the_steps_and_exit_is_clean():
    run = run_python("""
        import threading, torch, flopsx
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        model = torch.nn.Linear(8, 8)
        profiler = flopsx.profile(model, memory=True).start()
        sizes = []
        for _ in range(2):
            for step in range(1000):
                model(torch.ones(1 + step % 50, 8)).sum().backward()
                [torch.empty(1) for _ in range(100)]
                profiler.step()
            sizes.append(resident())
        print(sizes[1] - sizes[0] < 500_000)
        kept = [torch.ones(5) for _ in range(9)]
        thread = threading.Thread(target=lambda: kept.append(model(torch.ones(8))))
        thread.start()
    """)
    assert (run.stdout, run.stderr) == ("True\n", "")


@pytest.mark.filterwarnings("ignore:flopsx", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_error_at_each_line_leaves_nothing_behind(error):
    model, x = nn.Sequential(linear(), nn.BatchNorm1d(16)), batch()
    optimizer = torch.optim.SGD(model.parameters())

    def use():
        with flopsx.profile(model, every=2, memory=True) as profiler:
            for _ in range(2):
                model[0](x)
                optimizer.step()
                profiler.step()
            profiler.result()

    def state():
        wrapped = (
            torch.optim.Optimizer._optimizer_step_code,
            torch.autograd.profiler.profile.__exit__,
        )
        return *wrapped, *process_state(model)

    use()
    before, visits = state(), {}
    with raising_at(None, error, visits):
        use()
    ours = ("memory", "session.py", "profiler.py", "patches.py")
    lines = [
        each for each in visits if any(part in each[0].rpartition("flopsx")[2] for part in ours)
    ]
    assert len(lines) > 300
    for line in {(place, visit) for place in lines for visit in (1, visits[place])}:
        with raising_at(line, error, {}):
            use()
        assert state() == before, line
        assert follow(lambda: torch.empty(5)).memory.peak_bytes == 20, line
