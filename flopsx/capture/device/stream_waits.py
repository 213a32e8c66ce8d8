"""Keeps one stream's wait for another out of op times. FSDP's waits count as communication."""

import sys
from typing import Any

import torch

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Patch, scoped

_STREAMS = ("torch.cuda.streams", "torch.xpu.streams")


class StreamWaits(Probe):
    def __init__(self, context: Context) -> None:
        # Stream.wait_stream() calls wait_event(), which may call either kind of event's wait().
        waits = (
            ("Stream", "wait_event", scoped(lambda stream, *_, **__: _enter(stream))),
            ("Event", "wait", scoped(lambda event, stream=None: _enter(stream))),
        )
        super().__init__(context, [Patch(module, *each) for module in _STREAMS for each in waits])


@only_callees_compiled
def _enter(stream: Any) -> int:
    caller: Any = sys._getframe()
    while caller and caller.f_globals.get("__name__", "").startswith(("flopsx.", *_STREAMS)):
        caller = caller.f_back
    by_fsdp = caller and caller.f_globals.get("__name__", "").startswith("torch.distributed.fsdp")
    # FSDP also has its side streams wait for the computation, which holds up no op.
    if by_fsdp and (stream is None or _is_current(stream)):
        return native.enter_wait_in_scope()
    return native.enter_stream_wait()


def _is_current(stream: Any) -> bool:
    backend = getattr(torch, stream.device.type)
    return bool(stream == backend.current_stream(stream.device))
