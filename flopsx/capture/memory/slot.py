"""Makes way for torch's profilers, in the slot through which accelerators report allocations.

They refuse to start while it is taken. So flopsx leaves it, and then listens beside them.
"""

from typing import Any

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.memory.ledger import interface
from flopsx.capture.probe.patches import Method, Patch, Patches


@passes_through
def _make_way(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    interface.leave_slot()
    try:
        return method(*args, **kwargs)
    finally:
        interface.listen_on_this_thread()


patches = Patches(
    [
        Patch(f"torch.autograd.{module}", owner, method, _make_way)
        for module, owner, start in (
            ("profiler", "profile", "_start_trace"),
            ("profiler", "emit_nvtx", "__enter__"),
            ("profiler", "emit_itt", "__enter__"),
            ("profiler_legacy", "profile", "_start_trace"),
        )
        for method in (start, "__exit__")
    ]
)


def start_sharing() -> None:
    patches.undo()
    patches.apply()


def stop_sharing() -> None:
    """Another thread cannot be made to leave its slot, and may yet start a profiler."""
    if not interface.is_in_any_slot():
        patches.undo()
