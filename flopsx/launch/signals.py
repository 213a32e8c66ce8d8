"""Saves the profile before a signal kills the program, and makes sure that the program then dies.

Python runs a handler only once the main thread is back from native code, which in a collective may
be never. But it writes the signal's number to the wakeup descriptor at once. A thread listens
there, and passes each number on to the descriptor that the program has asked for.
"""

import _thread
import contextlib
import ctypes
import mmap
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from flopsx.launch import backstop

# These end Python at once, with no exception and no exit handlers.
_FATAL = (signal.SIGTERM, signal.SIGHUP)
_MAIN_THREAD_SECONDS = 0.5  # after which the main thread is taken to be stuck
_SAVING_SECONDS = 4.5
_BACKSTOP_SECONDS = 6.0

_ORIGINALS = {name: vars(signal)[name] for name in ("signal", "getsignal", "set_wakeup_fd")}
_set_handler = signal.signal
_get_handler = signal.getsignal
_set_wakeup = signal.set_wakeup_fd


class SignalHandler:
    """Calls `on_fatal` in place of a fatal signal's default action. It should end with `die()`.

    `on_fatal` may be called on any thread, and more than once. `signal.getsignal()` still shows the
    default action, because trainers call any handler that they find after their own, and this one
    would cut their orderly shutdown short.

    `on_request` replaces the default action of SIGUSR1 in the same way. It must not block.
    """

    def __init__(
        self, on_fatal: Callable[[int], None], on_request: Callable[[], None] | None = None
    ) -> None:
        self._on_request = on_request
        self._numbers = (*_FATAL, signal.SIGUSR1) if on_request else _FATAL
        self._takes_requests = False
        self._on_fatal = on_fatal
        self._handler = self._handle  # one bound method, so that `is` recognizes it
        self._reader, self._writer = socket.socketpair()
        self._is_fatal = mmap.mmap(-1, 256)  # by signal number; the backstop reads it
        self._lock = threading.RLock()
        self._program_wakeup = -1
        self._caught: int | None = None
        self._masks: dict[int, Any] = {}
        self._released = False

    def install(self) -> None:
        backstop.start(self._reader, self._is_fatal, _BACKSTOP_SECONDS)
        self._writer.setblocking(False)
        self._program_wakeup = self._take_wakeup()
        for number in self._numbers:
            if _get_handler(number) == signal.SIG_DFL:
                self._set_handler(number, signal.SIG_DFL)
        vars(signal).update(
            signal=self._set_handler,
            getsignal=lambda signalnum: self._disguised(_get_handler(signalnum)),
            set_wakeup_fd=self._set_wakeup,
        )
        # Until a child has closed the descriptor, a signal for it would look like the parent's.
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._release
        )
        _thread.start_new_thread(self._listen, ())  # which threading.enumerate() does not show

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number in _FATAL:
            self._on_fatal(number)

    def _disguised(self, found: Any) -> Any:
        return signal.SIG_DFL if found is self._handler else found

    def _set_handler(self, signalnum: Any, handler: Any) -> Any:
        if self._released or signalnum not in self._numbers:
            return _set_handler(signalnum, handler)
        with self._lock:
            self._relay()  # the signals so far were meant for the old handler
            is_default = handler == signal.SIG_DFL
            previous = _set_handler(signalnum, self._handler if is_default else handler)
            if signalnum in _FATAL:
                self._is_fatal[signalnum] = is_default
            else:
                self._takes_requests = is_default
        return self._disguised(previous)

    def _take_wakeup(self) -> int:
        return _set_wakeup(self._writer.fileno(), warn_on_full_buffer=False)

    def _set_wakeup(self, fd: int, /, **options: Any) -> int:
        if self._released:
            return _set_wakeup(fd, **options)
        with self._lock:
            _set_wakeup(fd, **options)  # so that it raises for a bad descriptor
            self._take_wakeup()
            self._relay()
            previous, self._program_wakeup = self._program_wakeup, fd
        return previous

    def _relay(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._caught is not None:
                return
            numbers = self._reader.recv(4096, socket.MSG_DONTWAIT)
            if self._on_request and self._takes_requests and signal.SIGUSR1 in numbers:
                numbers = numbers.replace(bytes([signal.SIGUSR1]), b"")
                self._on_request()
            self._caught = next((each for each in numbers if self._is_fatal[each]), None)
            if self._caught is not None:
                self._writer.send(
                    bytes([self._caught])
                )  # unread, for the listener and the backstop
            elif numbers and self._program_wakeup != -1:
                os.write(self._program_wakeup, numbers)

    def _listen(self) -> None:
        arrivals = select.poll()
        arrivals.register(self._reader, select.POLLIN)
        while self._caught is None:
            if arrivals.poll()[0][1] != select.POLLIN:
                return  # the program has closed the descriptors
            self._relay()
        time.sleep(_MAIN_THREAD_SECONDS)
        # On a thread of its own, since it may wait for a device, or for the main thread's lock.
        _thread.start_new_thread(self._on_fatal, (self._caught,))
        time.sleep(_SAVING_SECONDS)
        die(self._caught)

    def _block(self) -> None:
        self._masks[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.pop(_thread.get_ident()))

    def _release(self) -> None:
        if not self._released:
            self._released = True
            vars(signal).update(_ORIGINALS)
            for number in self._numbers:
                if _get_handler(number) is self._handler:
                    _set_handler(number, signal.SIG_DFL)
            _set_wakeup(-1)
            with contextlib.suppress(OSError, ValueError):  # the program may have closed it
                _set_wakeup(self._program_wakeup)
            self._reader.close()
            self._writer.close()
        self._unblock()


@contextlib.contextmanager
def ignoring_interrupts() -> Iterator[None]:
    """Ignore Ctrl-C in this block. Other threads than the main one never receive it."""
    if _thread.get_ident() != threading.main_thread().ident:
        yield
        return
    previous = _set_handler(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        _set_handler(signal.SIGINT, signal.SIG_DFL if previous is None else previous)


def die(number: int) -> None:
    # signal.signal() works only on the main thread.
    ctypes.pythonapi.PyOS_setsig(int(number), None)
    os.kill(os.getpid(), number)
