"""A step on the meta device against the same step on a real one: memory within 5%, time 20%."""

import statistics
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import flopsx
from benchmarks.harness.decoder import Decoder
from tests.memory.allocator import recorded_peak, storage_bytes, torch_profiler

JOBS = ["decoder", "encoder", "convolutions", "perceptron", "generation"]


def model_and_inputs(name, is_large):
    width, batch, length = (2048, 8, 1024) if is_large else (64, 4, 64)
    if name in ("decoder", "generation"):
        model = Decoder(8 if is_large else 2, width, max(2, width // 128), 8 * width)
        return model, torch.zeros(batch, length, dtype=torch.long)
    if name == "encoder":
        layer = {"nhead": max(2, width // 128), "dim_feedforward": 4 * width, "dropout": 0.0}
        layers = (nn.TransformerEncoderLayer(width, **layer, batch_first=True) for _ in range(4))
        return nn.Sequential(*layers), torch.randn(batch, length, width)
    if name == "perceptron":
        layers = (nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU()) for _ in range(8))
        return nn.Sequential(*layers), torch.randn(batch * length, 2 * width)
    channels, side = (128, 56) if is_large else (8, 16)
    blocks = (
        nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(1, channels))
        for _ in range(24)
    )
    return nn.Sequential(*blocks), torch.randn(batch * (8 if is_large else 1), channels, side, side)


def job(name, device, is_large):
    """The model, a step, and a function that lists what stays between steps."""
    with torch.device(device):
        model, inputs = model_and_inputs(name, is_large)
    dtype = torch.bfloat16 if is_large else torch.float32
    model, inputs = model.to(dtype), inputs.to(dtype) if inputs.is_floating_point() else inputs
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, foreach=True)

    @torch.no_grad()
    def generate():
        caches = model(inputs)[1]
        for _ in range(8):
            caches = model(inputs[:, :1], caches)[1]

    def train():
        if name == "decoder":
            F.cross_entropy(model(inputs)[0].flatten(0, 1), inputs.flatten()).backward()
        else:
            model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def held():
        state = (each for values in optimizer.state.values() for each in values.values())
        return [*model.parameters(), inputs, *state]

    return model, generate if name == "generation" else train, held


def planned(name, is_large):
    with flopsx.profile(memory=True, skip=1) as profiler:
        _, step, _ = job(name, "meta", is_large)
        for _ in range(2):
            step()
            profiler.step()
    return profiler.result()


@pytest.mark.parametrize("name", JOBS)
def test_memory_is_within_5_percent(name, device):
    _, step, held = job(name, device, is_large=device != "cpu")
    step()
    if device == "cpu":
        with torch_profiler() as profiler:
            step()
        rise = recorded_peak(profiler)
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        rise = torch.cuda.max_memory_allocated() - before
    real = storage_bytes(held()) + rise
    assert planned(name, device != "cpu").memory.peak_bytes == pytest.approx(real, rel=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU's is in benchmarks/prediction.py")
@pytest.mark.parametrize("peaks", ["measure", "listed"])
@pytest.mark.parametrize("name", JOBS)
def test_time_is_within_20_percent(name, peaks):
    profile = planned(name, is_large=True)
    try:
        profile = profile.with_peaks(torch.cuda.get_device_name() if peaks == "listed" else peaks)
    except ValueError as error:
        if peaks == "listed":
            pytest.skip(str(error))
        raise
    _, step, _ = job(name, "cuda", is_large=True)
    times = []
    for _ in range(25):
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    predicted, real = profile.analysis.predicted_seconds, statistics.median(times[5:])
    assert predicted == pytest.approx(real, rel=0.2)
