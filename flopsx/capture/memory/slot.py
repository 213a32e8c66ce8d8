"""Shares torch's profiler slot, through which accelerators report allocations.

torch's profilers refuse to start while a thread's slot is taken. So flopsx leaves the slot when one
of them starts, and then receives a copy of that profiler's reports.
"""

from typing import Any

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.options import Options


@only_callees_compiled
def _make_way(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    native.memory.leave_slot()
    try:
        return method(*args, **kwargs)
    finally:
        native.memory.listen_on_this_thread()


# All sessions share these, since they can outlive the session that applied them.
_patches = Patches(
    Patch(f"torch.autograd.{module}", owner, method, _make_way)
    for module, owner, start in (
        ("profiler", "profile", "_start_trace"),
        ("profiler", "emit_nvtx", "__enter__"),
        ("profiler", "emit_itt", "__enter__"),
        ("profiler_legacy", "profile", "_start_trace"),
    )
    for method in (start, "__exit__")
)


class ProfilerSlot(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.patches = _patches

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def stop(self) -> None:
        # Another thread cannot be made to leave its slot, and may yet start a torch profiler.
        if not native.memory.is_in_any_slot():
            super().stop()
