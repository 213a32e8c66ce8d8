import contextlib
import copy
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flopsx
from tests.helpers import macs, observe


def half_precision(device):
    return torch.float16 if device == "cuda" else torch.float32


def test_large_matmuls_take_what_torch_profiler_says(device):
    size = 8192 if device == "cuda" else 512
    a = torch.randn(size, size, device=device, dtype=half_precision(device))
    for _ in range(20):
        a @ a
    with torch.profiler.profile() as theirs:
        # A backlog, so that no launch leaves the stream idle. It is a kernel of another op.
        torch.bmm(*[a.expand(8, -1, -1)] * 2)
        profile = observe(lambda: [a @ a for _ in range(30)])
    (event,) = (event for event in theirs.key_averages() if event.key == "aten::mm")
    cost = profile.total.forward
    assert (event.count, cost.macs) == (30, 30 * size**3)
    # A CPU's host runs the kernels itself, within torch.profiler's range.
    theirs = (event.device_time_total if device == "cuda" else event.cpu_time_total) / 1e6
    (row,) = profile.ops
    assert theirs > 0
    assert row.seconds == pytest.approx(theirs, rel=0.03 if device == "cuda" else 0.25)
    assert (cost.device_seconds is None) == (device == "cpu")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
)
def test_every_attention_back_end_counts_as_the_cpu_does(device, backend, causal):
    def counts(device, context):
        q, k, v = (
            torch.randn(2, 4, 128, 64, device=device, dtype=half_precision(device)).requires_grad_()
            for _ in range(3)
        )
        with context:
            profile = observe(
                lambda: scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward()
            )
        assert profile.uncounted == ()
        return macs(profile.total)[:2]

    if device == "cpu" and backend not in ("MATH", "FLASH_ATTENTION"):
        backend = "MATH"
    forward = 2 * 4 * 128 * 128 * 2 * 64
    assert counts(device, sdpa_kernel(getattr(SDPBackend, backend))) == (forward, 2 * forward)
    assert counts("cpu", contextlib.nullcontext()) == (forward, 2 * forward)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.RNN, {}), (nn.GRU, {"bidirectional": True}), (nn.LSTM, {}), (nn.LSTM, {"proj_size": 6})],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_count_as_the_cpu_does(device, kind, options):
    layers = kind(10, 20, num_layers=2, **options)

    def counts(device):
        model = copy.deepcopy(layers).to(device)
        x = torch.randn(5, 3, 10, device=device, requires_grad=True)
        # Fused kernels always give the initial state's gradient, so the plain path must too.
        state = torch.utils._pytree.tree_map(lambda h: h.detach().requires_grad_(), model(x)[1])
        profile = observe(lambda: model(x, state)[0].sum().backward(), model)
        assert profile.uncounted == ()
        return macs(profile.total)

    weights = sum(p.numel() for p in layers.parameters() if p.dim() == 2)
    assert counts(device) == counts("cpu") == (15 * weights, 30 * weights, 0)


def test_a_training_step_is_timed_in_every_phase(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout()).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(2, 3, 8, 8, device=device)
    profile = observe(lambda: (model(x).sum().backward(), optimizer.step()), model)
    assert (macs(profile["0"]), profile.uncounted) == ((15_552, 15_552, 0), ())
    for cost in (profile["0"].forward, profile["0"].backward, profile.total.optimizer):
        assert cost.seconds > 0
        assert (cost.device_seconds is None) == (device == "cpu")


def capture(function, device, meanwhile):
    """Returns the function's output, and a replay. A CPU has no graphs, and just runs it."""
    graph = torch.cuda.CUDAGraph() if device == "cuda" else None
    with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
        output = function()
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
    return output, graph.replay if graph else lambda: output.copy_(function())


@pytest.mark.parametrize("timing", ["events", "kernels"])
@pytest.mark.parametrize("detail", ["op", "module"])
@torch.no_grad()
def test_graph_capture_survives(device, detail, timing):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(100))).to(device)
    x = torch.randn(4, 64, device=device)
    with flopsx.profile(model, detail=detail, timing=timing) as profiler:
        model(x)  # leaves events for the other thread to read in the middle of the capture
        output, replay = capture(lambda: model(x), device, meanwhile=profiler.result)
        x.add_(1)
        replay()
    profile = profiler.result()
    torch.testing.assert_close(output, model(x))
    assert not any("turned off" in note for note in profile.notes)
    runs = 2 if device == "cuda" else 3  # a capture runs nothing
    assert profile["99"].calls == runs
    if detail == "op":
        assert (profile[""].forward.macs, profile.uncounted) == (runs * 100 * 4 * 64 * 64, ())


@torch.no_grad()
def test_each_replayed_kernel_has_its_module(device):
    width = 4096 if device == "cuda" else 64
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, width), nn.Linear(width, width), nn.Tanh())
    model, x = model.to(device), torch.randn(width, 8, device=device)
    model(x)
    with flopsx.profile(model, timing="kernels") as profiler:
        _, replay = capture(lambda: model(x), device, meanwhile=lambda: None)
        for _ in range(5):
            replay()
    profile = profiler.result()
    costs = [profile[name].forward for name in "0123"]
    assert [cost.kernel_seconds is not None for cost in costs] == [device == "cuda"] * 4
    assert min(cost.seconds for cost in costs) > 0
    if device == "cuda":  # a CPU's times are those of a shared machine
        assert costs[2].seconds > 2 * max(costs[0].seconds, costs[1].seconds, costs[3].seconds)


def test_torch_profiler_has_its_data_before_during_and_after_kernel_records(device):
    x = torch.randn(512, 512, device=device)

    def theirs():
        with torch.profiler.profile() as profiler:
            x @ x
        (event,) = (event for event in profiler.key_averages() if event.key == "aten::mm")
        return event.device_time_total if device == "cuda" else event.cpu_time_total

    times = [theirs()]
    alone = observe(lambda: x @ x, timing="kernels")
    beside = observe(lambda: times.append(theirs()), timing="kernels")
    assert min(*times, theirs(), alone.ops[0].seconds, beside.ops[0].seconds) > 0
    assert (alone.ops[0].kernel_seconds is not None) == (device == "cuda")


@pytest.mark.parametrize("workload", ["compute-bound", "launch-bound"])
def test_the_gpu_benchmark_runs(device, workload):
    # It forks, which this process cannot do once it has used the GPU.
    command = [sys.executable, "-m", "benchmarks.harness.paired", workload, "flopsx", device, "0"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    figures = json.loads(run.stdout)
    assert (figures["pairs"], figures["ops"] > 20) == (5, True)
