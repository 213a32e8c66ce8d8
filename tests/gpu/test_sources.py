"""What the two sources of GPU time assume about CUDA and CUPTI, which only a card can confirm."""

import time

import pytest
import torch
from torch import nn

import flopsx
from flopsx.capture.device import waiting
from tests.gpu.conftest import needs_gpu
from tests.helpers import Calls, observe

pytestmark = [needs_gpu, pytest.mark.parametrize("device", ["cuda"])]
CYCLES_PER_SECOND = 1.5e9  # of torch.cuda._sleep, roughly


def by_torch_profiler(function):
    with torch.profiler.profile() as profiler:
        function()
        torch.cuda.synchronize()
    on_gpu = (each for each in profiler.events() if each.device_type.name == "CUDA")
    return sum(each.device_time for each in on_gpu) / 1e6


@pytest.fixture
def product(device):
    x = torch.randn(8192, 8192, device=device, dtype=torch.float16)
    for _ in range(20):
        x @ x
    return lambda: x @ x


def test_kernel_records_have_their_ops_and_true_times_after_torch_profiler(product):
    theirs = by_torch_profiler(lambda: [product() for _ in range(20)])
    profile = observe(lambda: [product() for _ in range(20)], timing="kernels")
    assert ([op.name for op in profile.ops], profile.dropped_timings) == (["aten::mm"], 0)
    assert profile.ops[0].kernel_seconds == pytest.approx(theirs, rel=0.03)


def test_a_graph_from_a_skipped_step_has_records_in_sampled_steps(product):
    graph, theirs = torch.cuda.CUDAGraph(), by_torch_profiler(product)
    with flopsx.profile(timing="kernels", skip=1, every=2) as profiler:
        with torch.cuda.graph(graph):
            product()
        for _ in range(7):
            profiler.step()
            graph.replay()
    profile = profiler.result()
    (row,) = (op for op in profile.ops if op.name == "aten::mm")
    assert (row.calls, row.kernel_seconds) == (4, pytest.approx(4 * theirs, rel=0.1))


def test_events_bound_the_time_of_short_kernels_and_give_them_no_rate(device):
    x = torch.randn(64, device=device)

    def run():
        for _ in range(2000):
            x.tanh()

    run()
    theirs = by_torch_profiler(run)
    cost = observe(run, timing="events").total.forward
    assert cost.seconds <= 1.5 * theirs
    assert cost.seconds + cost.launch_seconds >= theirs
    assert cost.flops_per_second is None


@pytest.mark.parametrize("timing", ["events", "kernels"])
def test_a_kernel_that_bypasses_the_dispatcher_has_its_module(device, timing):
    direct = Calls(lambda _, x: torch.cuda._sleep(int(0.002 * CYCLES_PER_SECOND)) or x)
    model = nn.Sequential(nn.Tanh(), direct, nn.Tanh())
    x = torch.randn(64, device=device)
    theirs = by_torch_profiler(lambda: [direct(x) for _ in range(10)])
    profile = observe(lambda: [model(x) for _ in range(10)], model, timing=timing)
    assert profile["1"].forward.seconds == pytest.approx(theirs, rel=0.05)
    assert profile.analysis.is_lower_bound


def test_no_op_waits_for_the_host_behind_a_backlog(device):
    x = torch.randn(1 << 22, device=device)
    x.tanh()
    torch.cuda._sleep(int(0.5 * CYCLES_PER_SECOND))
    cost = observe(lambda: [x.tanh_() for _ in range(200)], timing="events").total.forward
    assert cost.device_wait_seconds < 0.05 * cost.seconds


@pytest.mark.parametrize("timing", ["events", "kernels"])
def test_the_result_does_not_wait_for_a_stuck_stream(device, timing, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0.2)
    x = torch.randn(64, device=device).tanh()
    with flopsx.profile(timing=timing) as profiler:
        torch.cuda._sleep(int(4 * CYCLES_PER_SECOND))
        x.tanh_()
        began = time.monotonic()
    profile = profiler.result()
    waited = time.monotonic() - began
    torch.cuda.synchronize()
    assert waited < 2
    assert "stuck device" in [each.kind for each in profile.caveats]
