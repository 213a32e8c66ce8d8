"""The drop-in leaves the job as it found it, whatever the model, the names or the errors."""

import itertools
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import flopsx.deepspeed
from flopsx.deepspeed import FlopsProfiler, attach, from_config, get_model_profile
from tests.deepspeed.reading import summary_of
from tests.deepspeed.test_loop import assert_idle, config, train
from tests.helpers import batch, linear, with_torchscript


class DeepSpeedEngine:
    """As much of one as the drop-in uses. It updates at every `period` calls of step()."""

    world_size = dp_world_size = mp_world_size = 1
    has_moe_layers = False
    global_steps = calls = 0

    def __init__(self, period):
        self.module, self.period = linear(), period
        self._config = type("Config", (), {"_param_dict": config(profile_step=0)})
        self.autotuning_enabled = lambda: False
        self.train_micro_batch_size_per_gpu = self.gradient_accumulation_steps = lambda: 4
        self.train_batch_size = lambda: 16

    def is_gradient_accumulation_boundary(self):
        return (self.calls + 1) % self.period == 0

    def forward(self, x):
        return self.module(x)

    def backward(self, loss):
        loss.backward(retain_graph=True)

    def step(self):
        self.global_steps += self.is_gradient_accumulation_boundary()
        self.calls += 1


def run_engine(period=1, losses=1):
    engine = DeepSpeedEngine(period)
    attach(engine)
    for index in range(4):
        loss = engine.forward(batch()).sum()
        for _ in range(losses):
            engine.backward(loss)
        if period == 4 or index == 3:
            engine.step()


def run_profiler(model=None):
    model = linear() if model is None else model
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    model(batch())
    profiler.stop_profile()
    profiler.print_model_profile()
    macs = profiler.get_total_macs()
    profiler.end_profile()
    return macs


@pytest.mark.parametrize(("period", "losses"), [(4, 1), (1, 1), (1, 2)])
def test_micro_batches_are_counted_even_if_only_the_last_has_a_step(capsys, period, losses):
    run_engine(period, losses)
    summary = summary_of(capsys.readouterr().out)
    assert summary["micro-batches (all figures are their sum)"] == "4"
    assert summary["fwd MACs per micro-batch"] == "512 MACs"


def interrupted(run, count):
    """Presses Ctrl-C at the count-th new line of the drop-in. False if it has fewer."""
    folder, seen = str(Path(flopsx.integrations.deepspeed.__file__).parent), set()

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(folder):
            return None
        if event == "line" and Path(code.co_filename).stem not in ("summary", "units", "config"):
            seen.add((code, frame.f_lineno))
            if len(seen) > count:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return len(seen) > count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "run",
    [
        run_engine,
        run_profiler,
        lambda: train(linear(), config(), steps=2),
        lambda: get_model_profile(linear(), (4, 8)),
    ],
)
def test_ctrl_c_at_any_line_leaves_no_profile_running(run):
    for count in itertools.count():
        if not interrupted(run, count):
            break
        assert_idle()
    assert count > 50


def test_a_profiler_that_is_dropped_while_running_stops():
    FlopsProfiler(linear()).start_profile()
    assert_idle()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        with_torchscript(lambda model: torch.jit.script(model)),
        with_torchscript(lambda model: torch.jit.trace(model, batch())),
        with_torchscript(lambda model: torch.jit.freeze(torch.jit.script(model.eval()))),
        lambda model: torch.export.export(model, (batch(),)).module(),
    ],
    ids=["scripted", "traced", "frozen", "exported"],
)
def test_models_that_are_not_eager_are_counted(convert):
    model = convert(nn.Sequential(linear(), nn.ReLU()))
    assert run_profiler(model) == 512
    assert get_model_profile(model, args=[batch()], as_string=False)[1] == 512


def test_names_stay_text(capsys):
    kind = type("\x1b[2JKind", (nn.Linear,), {"extra_repr": lambda self: "\x1b]0;title\x07"})
    get_model_profile(nn.Sequential(OrderedDict({"\x1b[31m\nred": kind(8, 8)})), (4, 8))
    report = capsys.readouterr().out
    assert report.replace("\n", "").isprintable()
    assert r"(\x1b[31m\nred): \x1b[2JKind(" in report


def test_a_report_to_an_open_stream_keeps_what_it_has(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("before", file=log, flush=True)
        get_model_profile(linear(), (4, 8), output_file=f"/dev/fd/{log.fileno()}")
        print("after", file=log)
    lines = (tmp_path / "log").read_text().splitlines()
    assert (lines[0], lines[3], lines[-1]) == ("before", "Profile Summary at step 1:", "after")


def test_a_huge_config_is_refused_unread(tmp_path):
    with open(tmp_path / "trace.json", "wb") as file:
        file.truncate(10**11)
    with pytest.raises(ValueError, match=r"trace\.json is over 1 MB"):
        from_config(linear(), tmp_path / "trace.json")


def test_the_profiler_module_has_all_of_deepspeeds_names():
    names = set(flopsx.deepspeed.__all__) - {"attach", "from_config"}
    assert names <= set(vars(flopsx.deepspeed.profiler))


def test_ending_a_profiler_leaves_another_profile_running():
    model = linear()
    stopped = FlopsProfiler(model)
    stopped.start_profile()
    stopped.stop_profile()
    with flopsx.profile(model) as running:
        stopped.end_profile()
        with pytest.raises(RuntimeError):
            FlopsProfiler(model).start_profile()
        model(batch())
    assert running.result().total.forward.macs == 512
