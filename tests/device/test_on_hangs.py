"""Hangs of a device, whose host has run ahead."""

import math
import time

import pytest
import torch
import torch.testing._internal.distributed.fake_pg
from torch import distributed as dist
from torch import nn

import flopsx
from tests.device.common import batch, layer
from tests.helpers import Calls


def awaited(profiler, has_hang):
    deadline = time.monotonic() + 60
    while ((profile := profiler.result()).hang is not None) != has_hang:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return profile


@pytest.fixture(autouse=True)
def impatient(monkeypatch, sim):
    monkeypatch.setattr("flopsx.capture.device.waiting.PATIENCE_SECONDS", 0.05)
    sim.complete_late()


@pytest.mark.parametrize("timing", ["events", "kernels"])
def test_a_stuck_kernel_is_named_though_the_host_is_steps_ahead(sim, capfd, timing):
    sim.set_cupti(refuse=1)  # so that events take over from kernel records
    model = nn.Sequential(layer(sim), nn.Tanh(), Calls(lambda _, x: x.sum()))
    with flopsx.profile(model, hang_after=0.2, timing=timing) as profiler:
        for step in range(4):
            sim.kernels_take(tanh=math.inf if step == 2 else 1)
            model(batch(sim))
            profiler.step()
        sim.host_takes(1000)
        time.sleep(1)
        profile = awaited(profiler, True)
    hang = profile.hang
    assert (hang.cause, hang.module, hang.phase) == ("device", "1", "forward")
    assert profile.report().startswith("Hang: the program has a stuck GPU stream in aten::tanh")
    assert "flopsx: Hang: the program has a stuck GPU stream" in capfd.readouterr().err


def test_a_merge_names_the_rank_whose_stream_has_not_reached_a_collective(sim):
    def profile_of(rank):
        """Both hosts launch all their steps. The stream of rank 1 stops in the third."""
        sim.reset()
        sim.complete_late()
        dist.init_process_group(f"{sim.kind}:fake", rank=rank, world_size=2, store=dist.HashStore())
        model = nn.Sequential(nn.Identity(), nn.Tanh())
        try:
            with flopsx.profile(model, hang_after=0.2) as profiler:
                for step in range(5):
                    sim.kernels_take(tanh=math.inf if (rank, step) == (1, 2) else 1)
                    dist.all_reduce(model(batch(sim)))
                    sim.launch_unseen(math.inf if step == 2 else 1)  # as NCCL's kernel waits
                    profiler.step()
                sim.host_takes(1000)
                time.sleep(1)
                return awaited(profiler, True)
        finally:
            dist.destroy_process_group()

    job = flopsx.merge([profile_of(0), profile_of(1)])
    assert job.report().startswith("Hang: rank 1 has a stuck GPU stream in aten::tanh")
    assert (job.hang.waiting_ranks, job.hang.collective) == ((0,), "all_reduce")


def test_a_device_that_has_finished_leaves_a_server_idle(sim):
    model = layer(sim)
    with flopsx.profile(model, hang_after=0.1) as profiler, torch.no_grad():
        model(batch(sim))
        sim.idle(0)
        time.sleep(0.5)
        profile = profiler.result()
    assert (profile.hang, profile.state.activity) == (None, "idle")
