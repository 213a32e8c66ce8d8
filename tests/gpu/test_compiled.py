"""Triton kernels and CUDA graphs. On a CPU the same tests run Inductor's C++ kernels."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import flopsx
from benchmarks.harness.decoder import Decoder
from tests.compiled.common import assert_like_eager, fused, own_macs, trained
from tests.helpers import Calls, macs, observe

# Compiling takes long, but a machine with a GPU is there to run them.
pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(shape_padding=False):
        yield


def decoder(device):
    model, tokens = Decoder(2, 128, 2, 256).to(device), torch.randint(256, (2, 64), device=device)
    return model, lambda run: run(tokens)[0].sum()


def test_a_decoder_has_eagers_macs_and_every_kernel_has_time(device):
    model, loss = decoder(device)
    compiled = torch.compile(model)
    loss(compiled).backward()
    profile = trained(model, lambda: loss(compiled))
    assert_like_eager(profile, trained(model, lambda: loss(model)))
    prefix = "inductor::triton_" if device == "cuda" else "inductor::cpp_"
    assert {op.name[: len(prefix)] for op in fused(profile)} == {prefix}
    assert all(op.device == device and op.seconds > 0 for op in fused(profile) if op.bytes)


@pytest.mark.parametrize("captured_first", [False, True])
def test_reduce_overhead_counts_each_replay(device, captured_first):
    model, loss = decoder(device)
    eager = observe(lambda: [loss(model).backward() for _ in range(3)], model)
    compiled = torch.compile(model, mode="reduce-overhead")

    def step():
        model.zero_grad()
        loss(compiled).backward()

    for _ in range(4 * captured_first):
        step()
    with flopsx.profile(model, skip=4) as profiler:
        for _ in range(7):
            step()
            profiler.step()
    profile = profiler.result()
    assert (own_macs(profile), profile.uncounted) == (own_macs(eager), ())
    replays = sum(op.calls for op in profile.ops if op.name == "graph::replay")
    assert replays == (6 if device == "cuda" else 0)
    assert profile["blocks.1.norms.0"].forward.bytes > 0


def test_triton_templates_have_their_products(device):
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).to(device)
    x = torch.randn(128, 256, device=device, requires_grad=True)
    backends = "TRITON" if device == "cuda" else "ATEN"
    options = {"max_autotune": True, "max_autotune_gemm_backends": backends}
    profile = trained(model, lambda: torch.compile(model, options=options)(x).sum())
    product = 128 * 256 * 512
    assert [macs(profile[name]) for name in "02"] == [(product, 2 * product, 0)] * 2
    assert sum(op.macs for op in fused(profile)) == (6 * product if device == "cuda" else 0)


def test_flex_attention(device):
    trains = device == "cuda"  # it has no backward pass on a CPU
    attend = Calls(lambda _, *qkv: flex_attention(*qkv))
    model = Calls(lambda self, *qkv: self.attend(*qkv), attend=attend)
    qkv = [torch.randn(1, 2, 256, 64, device=device, requires_grad=trains) for _ in range(3)]
    with flopsx.profile(model) as profiler:
        output = torch.compile(model)(*qkv)
        if trains:
            output.sum().backward()
    scores = 2 * 256 * 256 * 64
    assert macs(profiler.result()["attend"]) == (2 * scores, 4 * scores * trains, scores * trains)
