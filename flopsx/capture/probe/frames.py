"""Follows a running call of a function from its frame, without wrapping the function.

Nothing here reads `f_locals`, which would keep the function's tensors alive before Python 3.13.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from flopsx.capture.probe.dynamo import never_compiled


def calling_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class _Tracer:
    """Sits in a frame's `f_trace`, and so is freed with it. A debugger still gets its events."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._inner is not None:
            self._inner = self._inner(frame, event, argument) or self._inner
        return self


class RunningCall:
    """Calls `on_end` when a frame is freed, or else when Python exits.

    After a return that is at once, and `on_end` gets True. After an error the traceback holds the
    frame, so `on_end` comes later, perhaps on another thread, and gets False.
    """

    def __init__(self, frame: FrameType, on_end: Callable[[bool], None]) -> None:
        self._on_end = on_end
        self._called_at = _position(frame.f_back)
        frame.f_trace = tracer = _Tracer(frame.f_trace)
        self._tracer = weakref.ref(tracer)
        self._finalizer = weakref.finalize(tracer, self._end)

    def instruction(self) -> int | None:
        """Return where in its code the call is, or None if it is not on this thread's stack."""
        tracer = self._tracer()
        frames = () if tracer is None else calling_frames()
        return next((each.f_lasti for each in frames if each.f_trace is tracer), None)

    def cancel(self) -> None:
        self._finalizer.detach()

    @never_compiled
    def _end(self) -> None:
        self._on_end(self._called_at in map(_position, calling_frames()))


def _position(frame: FrameType | None) -> tuple[int, int] | None:
    return None if frame is None else (id(frame), frame.f_lasti)
