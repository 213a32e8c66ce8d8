"""Calls a function before a process ends, in every way of ending that leaves time for it."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from flopsx.capture.native import native

_finish: Callable[[], None] | None = None


def before_exit(finish: Callable[[], None]) -> None:
    """A forked child calls nothing, until it has called this function itself."""
    global _finish
    _wrap_exits()
    _finish = finish
    native.delay_fatal_signals(_on_fatal_signal)


def poll_signals() -> None:
    """Another thread calls this now and then, since the main thread may be in native code."""
    if native.has_fatal_signal():
        _on_fatal_signal()


def _call() -> None:
    if _finish is not None:
        _finish()


def _on_fatal_signal() -> None:
    try:
        _call()
    finally:
        native.resume_fatal_signal()


def _forget() -> None:
    global _finish
    _finish = None


@functools.cache
def _wrap_exits() -> None:
    signals = vars(sys.modules["_signal"])
    exit_now, set_handler = os._exit, signals["signal"]

    # The workers of multiprocessing end in os._exit(), as do many programs.
    @functools.wraps(exit_now)
    def _exit(status: int) -> NoReturn:
        try:
            _call()
        finally:
            exit_now(status)

    # A server such as Uvicorn puts the default action back, and then raises the signal again.
    @functools.wraps(set_handler)
    def signal(*arguments: Any) -> Any:
        previous = set_handler(*arguments)
        if _finish is not None and not native.has_fatal_signal():
            native.delay_fatal_signals(_on_fatal_signal)
        return previous

    atexit.register(_call)
    os.register_at_fork(after_in_child=_forget)
    vars(os)["_exit"], signals["signal"] = _exit, signal
