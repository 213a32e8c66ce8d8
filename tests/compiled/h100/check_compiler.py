"""The state that a graph was compiled in, and the tuning in a kernel's first launch."""

import importlib
import time
from unittest import mock

import pytest
import torch
import triton
from torch import nn
from torch._inductor.codecache import PyCodeCache

from tests.compiled.common import caveat_kinds, fused
from tests.compiled.h100 import card
from tests.compiled.h100.common import profiled
from tests.helpers import Calls, observe


def test_a_bare_device_name_means_the_callers_device():
    offsets = Calls(lambda _, x: x + torch.arange(64, device="cuda"))
    model = nn.Sequential(offsets, nn.Tanh())
    with torch.cuda._DeviceGuard(1):
        x = card.tensor(8, 64, dtype=torch.float32)
        profile = profiled(model, lambda: torch.compile(model)(x), trains=False)
    assert (x.device.index, profile["1"].forward.flops) == (1, 8 * 64)


@pytest.mark.slow
def test_random_numbers_from_eager_kernels_keep_their_modules():
    model = nn.Sequential(nn.Dropout(), nn.Tanh(), nn.Dropout(), nn.Sigmoid())
    x, compiled = card.tensor(8, 64), torch.compile(model, options={"fallback_random": True})
    profile = profiled(model, lambda: compiled(x), trains=False)
    assert sorted(op.module for op in profile.ops if op.name.startswith("aten::")) == ["0", "2"]
    assert sorted((op.module, op.bytes) for op in fused(profile)) == [("1", 2048), ("3", 2048)]


class Benchmarks:
    """Stands for timing one configuration of a kernel. It leaves MACs wherever it is charged."""

    def __init__(self):
        self.count = 0

    def __call__(self, *args, **kwargs):
        self.count += 1
        torch.ones(4, 4) @ torch.ones(4, 4)
        time.sleep(0.1 * (self.count == 1))
        return float(self.count)


def assert_not_charged(benchmarks, profile):
    assert (benchmarks.count > 1, profile.total.forward.macs) == (True, 0)
    (seconds,) = (each.subject for each in profile.caveats if each.kind == "compiling")
    assert float(seconds.removesuffix(" s")) >= 0.1


@pytest.mark.parametrize("descends", [False, True])
def test_inductors_tuning_of_a_kernel_is_compile_time(monkeypatch, descends):
    model, x, benchmarks = nn.Sequential(nn.Tanh()), card.tensor(64, 256), Benchmarks()
    compiled = torch.compile(model, options={"coordinate_descent_tuning": descends})
    compiled(x)

    def launcher(config):
        return mock.Mock(config=config, store_cubin=False, n_regs=8, n_spills=0, shared=0)

    def launch(name, source, *args, **kwargs):
        """Runs Inductor's own autotuner, without what needs a card."""
        tuner = getattr(PyCodeCache.load(source), name)
        tuner.launchers = [launcher(tuner.configs[0]) for _ in range(1 if descends else 2)]
        tuner.bench, tuner.save_cache_hook = benchmarks, None
        tuner._precompile_config = lambda config: mock.Mock(make_launcher=lambda: launcher(config))
        tuner._ensure_kernel_loaded = lambda: None
        tuner.run(*args, **kwargs)

    monkeypatch.setattr(card, "launch", launch)
    monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None)
    profile = observe(lambda: compiled(x), model)
    assert_not_charged(benchmarks, profile)
    assert [(op.module, op.calls, op.flops) for op in fused(profile)] == [("0", 1, 64 * 256)]


def test_every_method_that_is_wrapped_for_tuning_is_there():
    importlib.import_module("torch._inductor.runtime.triton_heuristics")
    importlib.import_module("torch._inductor.codegen.multi_kernel")
    assert caveat_kinds(observe(lambda: None)) <= {"device fault"}  # the card has no events


def test_tritons_tuning_of_a_users_kernel_is_compile_time():
    @triton.jit
    def kernel(block: triton.language.constexpr):
        pass

    benchmarks, configs = Benchmarks(), [triton.Config({"block": size}) for size in (16, 32)]
    tuned = triton.autotune(configs, key=[], do_bench=benchmarks)(kernel)
    kernel.run = lambda *args, **kwargs: None
    model = Calls(lambda _: tuned[(1,)]())
    assert_not_charged(benchmarks, observe(model, model))
