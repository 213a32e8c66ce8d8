"""Has a running program's files written anew, every so often and on request."""

import _thread
import threading
from collections.abc import Callable

# So long is given to the program to end a step. Then it is idle or stuck, or its steps are long.
_PATIENCE_SECONDS = 1.0


class Rewriter:
    """Writing between two steps keeps it out of their times, so that is tried first."""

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
