"""Measures this machine's peaks with large matmuls and copies, and its op rates."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from flopsx.calibrate.efficiencies import launch_seconds, measure_rates
from flopsx.capture import session
from flopsx.capture.assemble.environment import device_name, has_tf32
from flopsx.hardware.cards import with_listed_links
from flopsx.result.environment import Environment
from flopsx.result.hardware import Hardware
from flopsx.result.profile import ProfileData

_DTYPES = ("float64", "float32", "bfloat16", "float16")
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.025  # no larger product is tried after one that took this long
_SAMPLING_SECONDS = 0.1
_COPY_BYTES = 2**28  # source and target together exceed a processor's caches


def measure_device(profile: ProfileData) -> Hardware:
    """Measures the peaks of the profile's device, and the rates of the kinds of op that it ran."""
    session.require_idle()
    device = _find_device(profile.environment)
    with (
        _threads(profile.environment.cpu_threads),
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        peaks = _measure_peaks(device)
        measured = replace(
            peaks,
            memory_bytes=_memory_of(device),
            launch_seconds=launch_seconds(device),
            has_queue=device.type != "cpu",
            curves=measure_rates(profile.ops, device, peaks),
        )
    return with_listed_links(measured, device_name(device))


def default_device() -> torch.device:
    """Returns the device that is measured for a profile from the meta device."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _measure_peaks(device: torch.device) -> Hardware:
    with _float32_as("ieee"):
        rates = {name: _product_rate(device, getattr(torch, name)) for name in _DTYPES}
    if device.type == "cuda" and has_tf32(device):
        with _float32_as("tf32"):
            rates["tf32"] = _product_rate(device, torch.float32)
    source = torch.ones(_COPY_BYTES // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * _COPY_BYTES / _fastest(lambda: target.copy_(source), device)
    threads = f", threads: {torch.get_num_threads()}" if device.type == "cpu" else ""
    flops = tuple((name, rate) for name, rate in rates.items() if rate)
    return Hardware(f"measured on {device_name(device)}{threads}", flops, bandwidth)


def _memory_of(device: torch.device) -> int | None:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    properties = getattr(getattr(torch, device.type), "get_device_properties", None)
    return int(properties(device).total_memory) if properties else None


def _find_device(environment: Environment) -> torch.device:
    if environment.device_type == "meta":
        return default_device()
    kind = environment.device_type or "cpu"
    backend: Any = getattr(torch, kind, None)
    count = backend.device_count() if hasattr(backend, "device_count") else 0
    # The current device comes first: another process may own the others.
    devices = [torch.device(kind), *(torch.device(kind, i) for i in range(count))] if count else []
    for device in devices:
        if environment.device_name in (None, device_name(device)):
            return device
    raise ValueError(
        f"the profile was taken on {environment.device_name or kind}, which this machine does not "
        "have, so its peaks cannot be measured here"
    )


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best FLOP/s of a matrix multiplication, or 0 if the dtype is not supported."""
    best = 0.0
    with contextlib.suppress(RuntimeError, TypeError):
        for side in _SIDES:
            seconds = _product_seconds(side, device, dtype)
            best = max(best, 2 * side**3 / seconds)
            if seconds > _LONG_ENOUGH_SECONDS:
                break
    return best


def _product_seconds(side: int, device: torch.device, dtype: torch.dtype) -> float:
    # Varied values draw as much power as real data. A sine leaves the random state alone.
    values = torch.arange(side * side, dtype=torch.float32, device=device).sin_()
    left = values.view(side, side).to(dtype)
    right, result = left.clone().T, torch.empty_like(left)
    return _fastest(lambda: torch.mm(left, right, out=result), device)


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _SAMPLING_SECONDS:
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _float32_as(precision: str) -> Iterator[None]:
    settings: Any = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = before
