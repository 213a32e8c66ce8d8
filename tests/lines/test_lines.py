"""Time outside ops, reads of values, slow steps and ops get the lines that a reader would name."""

import inspect
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flopsx
from tests.cli.test_steps import found
from tests.helpers import Calls, batch, linear


def line_with(words, function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if words in line)


def profiled(step, model=None, steps=3, **options):
    with flopsx.profile(model, lines=True, **options) as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return profiler.result()


def seconds_at(profile, line):
    return sum(x.seconds for x in profile.lines if (x.file, x.line) == (__file__, line))


def syncs_of(profile):
    return {each.line: each.syncs for each in profile.lines if each.syncs}


def test_a_module_s_code_and_the_loop_s_have_their_own_lines_and_ops_have_none():
    def forward(self, x):
        time.sleep(0.1)
        return x @ x

    model, x = nn.Sequential(Calls(forward)), torch.ones(1200, 1200)

    def step():
        model(x)
        time.sleep(0.2)

    profile = profiled(step, model)
    first, second = profile.lines[:2]
    assert (first.line, first.function, first.module) == (line_with("sleep", step), "step", None)
    assert (second.file, second.function, second.module) == (__file__, "forward", "0")
    assert [first.seconds, second.seconds] == pytest.approx([0.6, 0.3], rel=0.25)
    assert seconds_at(profile, line_with("@", forward)) < profile.ops[0].host_seconds / 2


def test_short_python_code_is_not_given_to_the_op_that_follows_it():
    x = batch()

    def step():
        for _ in range(100):
            sum(range(40_000))
            x.tanh()

    profile = profiled(step)
    assert seconds_at(profile, line_with("sum", step)) > 0.8 * profile.wall_seconds


def test_a_library_s_line_comes_with_the_user_s_own_and_no_source_is_saved(tmp_path):
    path = tmp_path / "site-packages" / "vendor" / "größe.py"
    library = {}
    source = "import threading\ndef fetch():\n    threading.Event().wait(SECRET)\nSECRET = 0.1"
    exec(compile(source, path, "exec"), library)

    def step():
        library["fetch"]()

    profile = profiled(step)
    assert profile.lines[0][:3] == (str(path), 3, "fetch")
    assert profile.lines[0][6:8] == (__file__, line_with("fetch", step))
    assert "vendor/größe.py:3 (from test_lines.py:" in " ".join(profile.report(by="line").split())
    profile.save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json") == profile
    assert "SECRET" not in (tmp_path / "p.json").read_text()


def test_each_way_of_reading_a_value_counts_once_on_its_line():
    x = torch.ones(4)

    def step():
        x[0].item()
        x.tolist()
        x.clone().cpu().numpy()
        x.nonzero()
        _ = x[x > 0]
        assert x[0]
        [float(each) for each in x]
        format(x[0], ".1f")
        x.to("cpu").tanh()

    first = line_with("item", step)
    assert syncs_of(profiled(step)) == {first + at: 12 if at == 6 else 3 for at in range(8)}


def test_an_optimizer_s_and_a_loader_s_reads_stall_nothing():
    model = linear()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(range(4), shuffle=True, collate_fn=lambda _: batch() * batch().sum().item())

    def step():
        model(next(iter(loader))).sum().backward()
        optimizer.step()

    assert syncs_of(profiled(step)) == {}


def test_a_slow_step_names_its_line_though_it_is_not_observed():
    steps = iter(range(20))

    def step():
        time.sleep(0.02)
        time.sleep(0.5 * (next(steps) == 13))

    profile = profiled(step, steps=20, every=2)
    slowest, stall = profile.slowest_steps[0], profile.analysis.findings[0]
    assert (slowest.index, slowest.observed, slowest.line) == (13, False, line_with("13", step))
    assert (stall.kind, stall.file, stall.line) == ("stall", __file__, slowest.line)
    assert f"at test_lines.py:{slowest.line}" in stall.text
    assert seconds_at(profile, slowest.line) < 0.1


def test_an_op_in_a_finding_names_the_line_of_its_large_call():
    def forward(self, x):
        x[:2].sort()
        return x.sort()

    model, x = Calls(forward), torch.randn(300_000)
    finding = profiled(lambda: model(x), model).analysis.findings[0]
    assert (finding.op, finding.line) == ("aten::sort", line_with("return", forward))
    assert f"at test_lines.py:{finding.line}" in finding.text


def test_a_slow_collator_is_named_in_the_finding_about_data():
    def collate(_):
        time.sleep(0.05)
        return batch()

    model, batches = linear(), iter(DataLoader(range(9), collate_fn=collate))
    (finding,) = profiled(lambda: model(next(batches)), model).analysis.findings
    assert (finding.kind, finding.line) == ("loading", line_with("sleep", collate))


def test_set_up_and_a_server_s_waits_are_in_no_line():
    def program():
        model = linear()
        time.sleep(0.2)
        for _ in range(3):
            model(batch())
            time.sleep(0.2)

    assert sum(each.seconds for each in found(program, lines=True).lines) < 0.1


def test_windows_and_ranks_add_up(monkeypatch):
    x, profiles = torch.ones(1), []
    for rank in "01":
        monkeypatch.setattr(os, "environ", os.environ | {"RANK": rank, "WORLD_SIZE": "2"})
        with flopsx.profile(lines=True) as profiler:
            for reads in (2, 5):
                [x.item() for _ in range(reads)]
                profiler.step()
                assert list(syncs_of(profiler.window()).values()) == [reads]
        profiles.append(profiler.result())
    assert list(syncs_of(flopsx.merge(profiles)).values()) == [14]


def test_the_program_keeps_its_signals_threads_and_methods():
    def facts():
        handlers = [signal.getsignal(each) for each in signal.Signals]
        timers = signal.getitimer(signal.ITIMER_PROF), signal.getitimer(signal.ITIMER_REAL)
        hooks = sys.gettrace(), sys.getprofile(), sys.getswitchinterval()
        return handlers, timers, hooks, threading.enumerate(), torch.Tensor.item

    before, inside = facts(), []
    profiled(lambda: inside.append(facts()))
    assert inside == [before] * 3


def test_code_that_is_freed_while_it_is_sampled_has_its_own_line_or_its_caller_s():
    def step():
        for number in range(3000):
            line, length = 1 + number % 7, 2000 if number % 100 else 500_000
            source = "\n" * (line - 1) + f"sum(range({length}))"
            exec(compile(source, f"/made/{line}.py", "exec"))

    profile = profiled(step)
    # A library's audit hook may run too, but it has a real file.
    made = {(each.file, each.line) for each in profile.lines if not os.path.exists(each.file)}
    assert made
    assert made <= {(f"/made/{line}.py", line) for line in range(1, 8)}
    assert seconds_at(profile, line_with("exec(", step)) > 0


@pytest.mark.parametrize("files", [1, 3])
def test_code_that_takes_the_address_of_freed_code_has_its_own_lines(files):
    """A notebook compiles, runs and frees the statements of a cell one by one."""
    x = torch.ones(1)

    def step():
        for number in range(210):
            source = "\n" * (number % 7) + "x.item()"
            exec(compile(source, f"/made/{number % files}.py", "exec"), {"x": x})

    profile = profiled(step)
    syncs = {(each.file, each.line): each.syncs for each in profile.lines if each.syncs}
    each_line = profile.steps * 30 // files
    assert syncs == {(f"/made/{a}.py", b): each_line for a in range(files) for b in range(1, 8)}


def test_lines_are_off_by_default_and_the_report_says_how_to_get_them():
    profile = flopsx.measure(linear(), batch())
    assert (profile.lines, profile.op_lines) == (None, ())
    assert "lines=True" in profile.report(by="line")


@pytest.fixture
def polling_thread():
    """A thread that makes more Python calls than a small model does."""
    done = threading.Event()

    def poll():
        while not done.wait(0.001):
            pass

    thread = threading.Thread(target=poll)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.usefixtures("polling_thread")
def test_a_trace_with_stacks_gives_the_functions_of_the_thread_that_ran_the_ops(tmp_path):
    def forward(self, x):
        time.sleep(0.1)
        return x.sum().item()

    model = nn.Sequential(Calls(forward))
    with torch.profiler.profile(with_stack=True) as profiler:
        model(batch())
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    first = flopsx.load(tmp_path / "trace.json").lines[0]
    assert (Path(first.file).name, first.function, first.syncs) == ("test_lines.py", "forward", 1)
    assert first.line == line_with("def forward", forward)
    assert first.module is not None
    assert 0.1 <= first.seconds < 0.3
