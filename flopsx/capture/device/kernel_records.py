"""Gives CUPTI up to any other tool that needs it, and reports missing kernel records."""

import os
from typing import Any

from torch.autograd import profiler as torch_profiler

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.probe.heap import instances_of
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.options import Options
from flopsx.result.caveat import KERNEL_RECORDS_ENDED, Kind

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
    KERNEL_RECORDS_ENDED,
    "Kernel records ended early, since {subject}. From then on, stream time stands in for kernel "
    "time, and the GPU's busy time is not known.",
)
_NONE = Kind("no kernel records", "CUPTI delivered no kernel records, so no kernel is timed.")
_LOST = Kind(
    "lost records", "Kernel records that were lost, or whose launch record was lost: {count:,}."
)
_INVALID = Kind(
    "invalid records",
    "Kernel records without times, such as those of unfinished kernels, are left out: {count:,}.",
)


class KernelRecords(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context, [Patch(*_PREPARE, self._prepare)])

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.uses_kernel_records

    def start(self) -> None:
        super().start()
        expect_accelerator(self.context.recording)
        if any(name in os.environ for name in _NSIGHT_VARIABLES):
            native.give_way(self.context.recording, _NSIGHT)
        elif self.patches.missing:
            native.give_way(
                self.context.recording, "flopsx could not tell when torch.profiler starts"
            )
        elif _is_torch_profiling():
            native.give_way(self.context.recording, _TORCH_PROFILER)

    def stop(self) -> None:
        super().stop()
        _guard_buffers()

    def contribute(self, draft: Draft) -> None:
        _guard_buffers()
        status = native.source_status(self.context.recording)
        has_records, reason, records, lost, invalid, _ = status
        if reason:
            draft.caveats.append((_MIXED if has_records else _EVENTS)(reason))
        elif has_records and not records:
            draft.caveats.append(_NONE())
        draft.add_counted((_LOST, lost), (_INVALID, invalid))

    @never_compiled
    def _prepare(self, prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
        native.give_way(self.context.recording, _TORCH_PROFILER)
        return prepare(*args, **kwargs)


def _is_torch_profiling() -> bool:
    """torch.profiler takes CUPTI during its warm-up already, and no flag shows that."""
    return any(
        getattr(each, "entered", False) and getattr(each, "kineto_results", None) is None
        for each in instances_of(torch_profiler.profile)
    )


@never_compiled
def _recall_and_prepare(prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
    native.recall_record_buffers()
    _guard.undo()
    return prepare(*args, **kwargs)


_guard = Patches([Patch(*_PREPARE, _recall_and_prepare)])


def _guard_buffers() -> None:
    """Keep a wrapper in place after the stop, for as long as CUPTI holds one of flopsx's buffers.

    That can last until result(), and torch.profiler's records would otherwise go into the buffer.
    """
    _guard.undo()
    if native.lent_record_buffers():
        _guard.apply()
