"""Keeps a stream's wait for another out of the ops' times. FSDP's waits are communication."""

import sys
from typing import Any

import torch

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch

_STREAMS = ("torch.cuda.streams", "torch.xpu.streams")


class StreamWaits(Probe):
    def patches(self) -> list[Patch]:
        # Stream.wait_stream() calls wait_event(), which may call either kind of event's wait().
        return [
            Patch(module, owner, method, around)
            for module in _STREAMS
            for owner, method, around in (
                ("Stream", "wait_event", _stream_waits),
                ("Event", "wait", _event_is_awaited),
            )
        ]


@passes_through
def _stream_waits(wait: Method, stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _enter(stream)
    try:
        return wait(stream, *args, **kwargs)
    finally:
        native.leave(token)


@passes_through
def _event_is_awaited(wait: Method, event: Any, /, stream: Any = None) -> Any:
    token = _enter(stream)
    try:
        return wait(event, stream)
    finally:
        native.leave(token)


@passes_through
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
