"""benchmarks/gpu, as far as it can be checked without a GPU."""

import json
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

import flopsx
from benchmarks.gpu import class_times, hooks
from benchmarks.gpu.trial import Figures
from benchmarks.gpu.verdicts import ResultTables, passes, summary
from benchmarks.gpu.workloads import WORKLOADS, build
from tests.helpers import ROOT


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_model_has_its_published_size(name):
    workload = WORKLOADS[name]
    with torch.device("meta"):
        model = workload.model(False)
    assert sum(each.numel() for each in model.parameters()) == workload.published_parameters


def recorded(name):
    model, step = build(name, "cpu", small=True)
    step()
    with class_times.module_ranges(model), torch.profiler.profile(with_flops=True) as theirs:
        step()
    return model, step, theirs.events()


@pytest.mark.parametrize("name", ["llama-train", "llama-decode", "gpt2-train"])
def test_the_reference_gives_each_op_to_the_class_that_flopsx_does(name):
    model, step, events = recorded(name)
    with flopsx.profile(model) as ours:
        step()
    profile = ours.result()
    kinds = {None: class_times.OUTSIDE} | {each.name: each.type for each in profile.modules}
    names = ["mm", "addmm", "bmm", "silu_backward", "rsqrt", "embedding_dense_backward", "neg"]
    names += ["native_layer_norm_backward", "nll_loss_backward", "argmax", "_fused_adamw_"]
    for op in (f"aten::{each}" for each in names):
        expected = Counter()
        for row in (each for each in profile.ops if each.name == op):
            kind = class_times.OPTIMIZER if row.phase == "optimizer" else kinds[row.module]
            expected[kind, row.phase == "forward"] += row.calls
        assert +class_times.by_ops(events, lambda event, op=op: event.name == op) == expected, op
    assert class_times.by_flopsx(profile, "flops").total() == profile.total.all_phases.flops


def test_a_kernel_counts_once_and_one_without_an_op_is_shown():
    *_, events = recorded("llama-decode")
    with pytest.raises(RuntimeError, match="recorded no kernel"):
        class_times.by_torch_profiler(events, on_gpu=True)

    def on_device(is_range):
        interval = torch.autograd.profiler_util.Interval(0, 1000)
        return SimpleNamespace(
            device_type=DeviceType.CUDA, is_user_annotation=is_range, time_range=interval
        )

    for event in events:
        if event.name in ("aten::silu", "module SiLU"):
            event.append_kernel("kernel", 0, 1000)
    events = [*events, on_device(True), *(on_device(False) for _ in range(5))]
    assert +class_times.by_torch_profiler(events, on_gpu=True) == pytest.approx(
        {("SiLU", True): 0.004, (class_times.UNLINKED, False): 0.001}
    )


def test_hooks_give_a_class_its_own_time(monkeypatch):
    ticks = iter([0, 1, 3, 4, 8, 16])
    monkeypatch.setattr(hooks, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
    with hooks.Hooks(model, hooks.Reading) as hooked:
        model(torch.ones(1))
    model(torch.ones(1))
    hooked.end_step(), hooked.end_step()
    assert hooked.times == {("ReLU", True): 6, ("Sequential", True): 10}


@pytest.mark.parametrize(
    ("workload", "ratios", "linear", "missed"),
    [
        ("llama-train", {}, 1.029, []),
        ("llama-train", {}, 0.969, ["Linear"]),
        ("llama-train", {"kernels": 1.019}, 1, []),
        ("llama-train", {"kernels": 1.021}, 1, ["kernels: 1.02"]),
        ("llama-train", {"kernels": None}, 1, ["kernels: 1.02"]),
        ("llama-train", {"kernels, stopped": 1.021}, 1, ["kernels, stopped: 1.02"]),
        ("llama-decode", {"kernels": 1.149}, 1, []),
        ("llama-decode", {"kernels": 1.151}, 1, ["kernels: 1.15"]),
        (
            "llama-decode",
            {"kernels": 1.11, "torch.profiler": 1.2},
            1,
            ["kernels: under half of what torch.profiler adds"],
        ),
    ],
)
def test_each_figure_is_held_against_its_target(workload, ratios, linear, missed):
    usual = dict.fromkeys(["events", "events, stopped", "kernels", "kernels, stopped"], 1.0)
    ratios = usual | {"torch.profiler": 1.5} | ratios
    figures = Figures(workload, ratios={name: [each] * 5 for name, each in ratios.items() if each})
    for name, seconds in {"torch.profiler": 1, "events": 3, "kernels": linear}.items():
        figures.times[name] = [("Linear", True, seconds / 4), ("Linear", False, seconds * 3 / 4)]
    tables = ResultTables(figures)
    found = [(each.source, each.subject) for each in tables.verdicts if not each.is_met]
    assert sorted(found) == [("events", "Linear"), *(("kernels", each) for each in missed)]
    assert (tables.text.count("MISS"), passes(tables.verdicts)) == (len(found), not missed)
    assert "| events | 0 of 1, MISS |" in summary(tables.verdicts)


def test_a_rehearsal_needs_only_torch_and_a_crash_loses_only_its_own_part(tmp_path):
    program = f"""
import os, sys
sys.modules |= dict.fromkeys(["transformers", "torchvision", "msgspec", "rich", "hjson", "pytest"])
from benchmarks.gpu import __main__, worker
start = worker.Job.start
def start_or_fail(job, observer):
    if job._workload == "bert-train":
        assert observer != "event hooks", "a mistake"
        observer == "kernels" and os._exit(9)
    start(job, observer)
worker.Job.start = start_or_fail
workloads = ["--workloads", "bert-train", "resnet50-train"]
sys.exit(__main__.main(["--device=cpu", "--output", {str(tmp_path)!r}, *workloads]))
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, "Saved in" in run.stdout) == (1, True), run.stderr
    bert, resnet = json.loads((tmp_path / "gpu.json").read_text())["workloads"]
    assert (resnet["failures"], len(resnet["ratios"]), len(resnet["times"])) == ({}, 7, 6)
    assert set(bert["ratios"]) == {
        "synchronizing hooks",
        "events",
        "events, stopped",
        "torch.profiler",
    }
    assert bert["failures"]["kernels, times"] == "its process ended with status 9"
    assert "a mistake" in (tmp_path / "gpu.md").read_text()
