"""Figures for a logger, while the program runs."""

from collections import Counter

import torch

from flopsx.analysis.roofline import Roofline
from flopsx.analysis.summary import is_lower_bound
from flopsx.analysis.utilization import usage
from flopsx.capture.device.accelerator import accelerator_type
from flopsx.result.metrics import clock_of
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern

_TOP_MODULES = 5


def live_figures(window: ProfileData, peak: int | None) -> dict[str, float]:
    """Return the figures of a window under their logged names, without those that are unknown."""
    figures: dict[str, float | None] = {}
    if times := window.step_times:
        figures |= {
            "step_seconds": times.median,
            "step_seconds_p99": times.p99,
            "samples_per_second": times.samples_per_second,
            "tokens_per_second": times.tokens_per_second,
        }
    if window.steps and window.wall_seconds:
        used = usage(window, Roofline(window))
        if times and times.follows_device:
            # The host may have run ahead of the device, so that its wall time is too short.
            used = used._replace(seconds=max(window.wall_seconds, times.mean * window.steps))
        figures |= {
            "tflops": used.per_second(used.flops and used.flops / 1e12),
            "mfu": used.per_second(used.model_seconds),
            "hfu": used.per_second(used.hardware_seconds),
            "is_lower_bound": None if used.flops is None else is_lower_bound(window),
            **_shares(window),
        }
    if figures:
        figures["peak_memory_bytes"] = peak or _allocator_peak(window)
    return {f"flopsx/{name}": float(each) for name, each in figures.items() if each is not None}


def _shares(window: ProfileData) -> dict[str, float]:
    """Return the largest shares of time, by module's own time, with numbered blocks summed."""
    clock = clock_of(window.total.all_phases)
    own: Counter[str] = Counter()
    for node in window.modules:
        own[block_pattern(node.name) or node.type] += getattr(node.own.all_phases, clock) or 0
    whole = getattr(window.total.all_phases, clock)
    return {f"share/{name}": each / whole for name, each in own.most_common(_TOP_MODULES) if each}


def _allocator_peak(window: ProfileData) -> int | None:
    if accelerator_type() != window.environment.device_type:
        return None
    try:
        return torch.accelerator.max_memory_allocated() or None
    except RuntimeError:  # a back end whose allocator keeps no statistics
        return None
