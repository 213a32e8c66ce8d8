"""Times the waits for collectives that a program makes from Python."""

import weakref
from typing import Any

import torch.distributed as dist

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, scoped

_DDP = ("torch.nn.parallel.distributed", "DistributedDataParallel")


class Waits(Probe):
    def __init__(self, context: Context) -> None:
        patches = [
            Patch("torch.distributed", "Work", "wait", scoped(self._enter_wait)),
            Patch("torch.distributed", "ProcessGroup", "_end_coalescing", _end_coalescing),
            Patch(*_DDP, "_distributed_broadcast_coalesced", scoped(_enter_buffer_broadcast)),
        ]
        super().__init__(context, patches if dist.is_available() else ())
        self._awaited: weakref.WeakSet[object] = weakref.WeakSet()

    def _enter_wait(self, work: Any, /, *_: Any, **__: Any) -> int:
        # The extension forgets a Work at its first wait, and a second has nothing to wait for.
        if work in self._awaited:
            return native.enter_stream_wait()
        self._awaited.add(work)
        return native.enter_wait(work)


@only_callees_compiled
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


def _enter_buffer_broadcast(ddp: Any, /, *_: Any, **__: Any) -> int:
    """This is a step's first collective, so here the other ranks wait for one with late data."""
    group = ddp.process_group
    name = group.group_name if group._device_types else ""  # it raises without a back end
    return native.enter_broadcasts(group.size(), name)
