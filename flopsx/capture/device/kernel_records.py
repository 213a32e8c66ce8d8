"""Leaves CUPTI to any other tool that needs it, and says how the kernel records went."""

import gc
import os
from collections.abc import Iterator
from typing import Any

from torch.autograd import profiler as torch_profiler

from flopsx.capture.compile.uncompiled import never_compiled
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.result.caveat import Caveat, Kind

_TORCH_PROFILER = "torch.profiler is using CUPTI"
_NSIGHT = "an NVIDIA tool, such as Nsight, is attached"
_NSIGHT_VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
)
_PREPARE = (torch_profiler.__name__, "profile", "_prepare_trace")

_EVENTS = Kind("no kernel records", "Device times come from events, since {subject}.")
_MIXED = Kind(
    "kernel records ended",
    "Kernel records ended early, since {subject}. From then on, stream time stands in for kernel "
    "time, and the GPU's busy time is not known.",
)
_NONE = Kind("no kernel records", "No kernel record came, so no kernel is timed.")
_LOST = Kind("lost records", "Kernel records that were lost, or whose launch was: {count:,}.")
_INVALID = Kind(
    "invalid records",
    "Kernel records without times, as of unfinished work, are left out: {count:,}.",
)


class KernelRecords(Probe):
    def patches(self) -> list[Patch]:
        return [Patch(*_PREPARE, self._prepare)]

    def start(self) -> None:
        super().start()
        expect_accelerator(self._recording)
        if any(name in os.environ for name in _NSIGHT_VARIABLES):
            native.give_way(self._recording, _NSIGHT)
        elif self._patches.missing:
            native.give_way(self._recording, "flopsx could not tell when torch.profiler starts")
        elif _is_torch_profiling():
            native.give_way(self._recording, _TORCH_PROFILER)

    def stop(self) -> None:
        super().stop()
        _guard_buffers()

    def caveats(self) -> Iterator[Caveat]:
        _guard_buffers()
        has_records, reason, records, lost, invalid = native.source_status(self._recording)
        if reason:
            yield (_MIXED if has_records else _EVENTS)(reason)
        elif has_records and not records:
            yield _NONE()
        yield from (kind(count=n) for kind, n in ((_LOST, lost), (_INVALID, invalid)) if n)

    @never_compiled
    def _prepare(self, prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
        native.give_way(self._recording, _TORCH_PROFILER)
        return prepare(*args, **kwargs)


def _is_torch_profiling() -> bool:
    """It takes CUPTI in its warm-up already, of which no flag tells."""
    return any(
        isinstance(each, torch_profiler.profile)
        and getattr(each, "entered", False)
        and getattr(each, "kineto_results", None) is None
        for kind in (torch_profiler.profile, *torch_profiler.profile.__subclasses__())
        for each in gc.get_referrers(kind)
    )


@never_compiled
def _recall_and_prepare(prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
    native.recall_record_buffers()
    _guard.undo()
    return prepare(*args, **kwargs)


_guard = Patches([Patch(*_PREPARE, _recall_and_prepare)])


def _guard_buffers() -> None:
    """Until result(), CUPTI may hold a buffer of ours, into which others' records would go."""
    _guard.undo()
    if native.lent_record_buffers():
        _guard.apply()
