"""Kills a program that got a fatal signal, but is stuck in native code that holds the GIL.

No thread of that program can run then, so a small separate process does this.
"""

import contextlib
import mmap
import os
import select
import signal
import socket

_PAUSE_MS = 100


def start(signals: socket.socket, fatal: mmap.mmap, seconds: float) -> None:
    """Start a process that kills this one `seconds` after a signal that `fatal` marks arrives.

    That process only peeks at the `signals` socket, and exits when the other end is closed.
    """
    program = os.getpid()
    if program == 1:
        return  # a container's first process would adopt the helper, which cannot kill it
    # If no process can be started, the program runs without a backstop.
    with contextlib.suppress(OSError):
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            # A grandchild in its own session is hidden from wait() and from signals to the group.
            os.setsid()
            if os.fork() == 0:
                _watch(program, signals, fatal, seconds)
        finally:
            os._exit(0)


def _watch(program: int, signals: socket.socket, fatal: mmap.mmap, seconds: float) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends them to every process of a job
    os.closerange(0, signals.fileno())
    os.closerange(signals.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    arrivals, closing = select.poll(), select.poll()
    arrivals.register(signals, select.POLLIN)
    closing.register(signals, select.POLLHUP)
    while not closing.poll(_PAUSE_MS):
        arrivals.poll()
        before = fatal[:]  # the program may change its handlers at any moment
        with contextlib.suppress(BlockingIOError):
            numbers = signals.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if any(before[each] and fatal[each] for each in numbers):
                if not closing.poll(1000 * seconds):
                    os.kill(program, signal.SIGKILL)
                return
