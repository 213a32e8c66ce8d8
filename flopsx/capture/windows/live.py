"""Figures for a logger, while the program runs."""

from collections import Counter
from collections.abc import Callable

import torch

from flopsx.analysis.roofline import Roofline
from flopsx.analysis.utilization import usage
from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.memory.ledger import STEPS, Summary
from flopsx.capture.options import Logger
from flopsx.capture.warning import warn
from flopsx.result.metrics import clock_of
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern

_TOP_MODULES = 5


class LiveLog:
    def __init__(self, logger: Logger, every: int) -> None:
        self._logger: Logger | None = logger
        self._every = every

    def is_due(self, steps: int) -> bool:
        return steps % self._every == 0 and self._logger is not None

    def send(
        self,
        steps: int,
        figures: Callable[[], dict[str, float]],
        run_unprofiled: Callable[[Callable[[], object]], object],
    ) -> None:
        """`run_unprofiled` keeps the logger's own work out of the steps."""
        try:
            if (logger := self._logger) is not None and (scalars := figures()):
                run_unprofiled(lambda: logger(scalars, steps))
        except Exception as error:
            self._logger = None
            warn(f"log is not called again, after {error!r}. The profile goes on.")


def live_figures(window: ProfileData, peak: int | None) -> dict[str, float]:
    """What is not known is left out."""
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
            # The host may have run ahead, of the device and so of the times that are in.
            used = used._replace(seconds=max(window.wall_seconds, times.mean * window.steps))
        figures |= {
            "tflops": used.per_second(used.flops and used.flops / 1e12),
            "mfu": used.per_second(used.model_seconds),
            "hfu": used.per_second(used.hardware_seconds),
            **_shares(window),
        }
    if figures:
        figures["peak_memory_bytes"] = peak or _allocator_peak(window)
    return {f"flopsx/{name}": float(each) for name, each in figures.items() if each is not None}


def peak_bytes(summary: Summary) -> int:
    """So far, on an accelerator if one has memory."""
    peaks = [(each.name != "cpu", each.marks[STEPS].bytes) for each in summary.devices]
    return max((each for each in peaks if each[1]), default=(False, 0))[1]


def _shares(window: ProfileData) -> dict[str, float]:
    """Of the time that has an owner. A module's own time counts, and blocks are taken together."""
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
