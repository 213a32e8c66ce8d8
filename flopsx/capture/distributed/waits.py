"""Times the waits for collectives that a program makes from Python."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_DDP = ("torch.nn.parallel.distributed", "DistributedDataParallel")


class Waits(Probe):
    def __init__(self, recording: "Recording") -> None:
        super().__init__(recording)
        self._awaited: weakref.WeakSet[object] = weakref.WeakSet()

    def patches(self) -> list[Patch]:
        if not dist.is_available():
            return []
        return [
            Patch("torch.distributed", "Work", "wait", self._wait),
            Patch("torch.distributed", "ProcessGroup", "_end_coalescing", _end_coalescing),
            Patch(*_DDP, "_distributed_broadcast_coalesced", _broadcast_buffers),
        ]

    @passes_through
    def _wait(self, wait: Method, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The extension forgets a Work at its first wait, and a second has nothing to wait for.
        token = native.enter_stream_wait() if work in self._awaited else native.enter_wait(work)
        try:
            self._awaited.add(work)
            return wait(work, *args, **kwargs)
        finally:
            native.leave(token)


@passes_through
def _end_coalescing(end: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Under NCCL, as in batch_isend_irecv(), the Work comes from here and from no op."""
    token = native.enter_coalesced()
    try:
        work = end(*args, **kwargs)
    finally:
        native.leave(token)
    if work is not None:
        native.note_coalesced(work)
    return work


@passes_through
def _broadcast_buffers(broadcast: Method, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first collective of a step, and so where the others wait for a rank with late data."""
    if torch.compiler.is_dynamo_compiling():
        return broadcast(ddp, *args, **kwargs)
    token = native.enter_broadcasts(ddp.process_group.size(), _name_of(ddp.process_group))
    try:
        return broadcast(ddp, *args, **kwargs)
    finally:
        native.leave(token)


def _name_of(group: Any) -> str:
    """torch raises for the name of a group that has no back end."""
    return group.group_name if group._device_types else ""
