"""Rewrites the output files of a running program, periodically and on request."""

import _thread
import threading
from collections.abc import Callable

# How long to wait for a step to end. After that, the program is idle, stuck or in a long step.
_PATIENCE_SECONDS = 1.0


class Rewriter:
    """Prefers to write between two steps, which keeps the writing out of their times."""

    def __init__(self, write: Callable[[], None], every: float | None) -> None:
        self._write = write
        self._every = every
        self._asked = threading.Event()
        self._written = threading.Event()
        self._is_due = False
        self._writing = threading.Lock()

    def start(self) -> None:
        _thread.start_new_thread(self._keep_time, ())  # which threading.enumerate() does not show

    def ask(self) -> None:
        self._asked.set()

    def write_if_due(self) -> None:
        if self._is_due and self._writing.acquire(blocking=False):
            try:
                self._is_due = False
                self._write()
            finally:
                self._writing.release()
                self._written.set()

    def _keep_time(self) -> None:
        while True:
            self._asked.wait(self._every)
            self._asked.clear()
            self._written.clear()
            self._is_due = True
            while not self._written.wait(_PATIENCE_SECONDS):
                self.write_if_due()
