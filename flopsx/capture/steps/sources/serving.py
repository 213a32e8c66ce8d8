"""Takes a server's waits for requests out of its steps."""

import threading
import time

from flopsx.capture.native import native
from flopsx.capture.probe.context import Context

_LEAST_WAIT_SECONDS = 0.002
# A gap this long, and so many times as long as the work before it, is idle even if it polls.
_LEAST_POLLING_SECONDS, _POLLING_RATIO = 1.0, 20


class Serving:
    """A gap between two model calls is idle as far as the thread slept in it.

    The rest, such as sampling and detokenizing, stays in the step. So does a wait for a loader.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.restart()

    def restart(self) -> None:
        self._last = self._read()

    def _read(self) -> tuple[int, float, float, float]:
        run = self._context.run
        return threading.get_ident(), run.now(), time.thread_time(), run.data

    def on_model_call(self) -> None:
        before, now = self._last, self._read()
        self._last = now
        wall, busy, loading = (now[at] - before[at] for at in (1, 2, 3))
        recording = self._context.recording
        if wall < _LEAST_WAIT_SECONDS or native.has_run_backward(recording):
            return
        gap = min(wall, native.idle_seconds(recording)) - loading
        is_polling = gap > max(_LEAST_POLLING_SECONDS, _POLLING_RATIO * (wall - gap))
        idle = gap if is_polling or now[0] != before[0] else min(gap, wall - busy - loading)
        if idle >= _LEAST_WAIT_SECONDS and self._context.clock.is_running:
            self._context.run.add_idle(idle)
