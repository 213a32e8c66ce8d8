"""Ends a program that was told to, but is stuck in native code that holds the interpreter's lock.

No thread of that program can act then, so this is a small process beside it.
"""

import contextlib
import mmap
import os
import select
import signal
import socket

_PAUSE_MS = 100


def start(signals: socket.socket, fatal: mmap.mmap, seconds: float) -> None:
    """Kills this process `seconds` after a signal's number in `signals` is one that `fatal` marks.

    It takes nothing out of the socket, and ends when the other end is closed.
    """
    program = os.getpid()
    if program == 1:
        return  # a container's first process would adopt it, and cannot be killed from within
    # Where no process can be had, the program runs without it.
    with contextlib.suppress(OSError):
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            # A grandchild, which the program's wait() does not meet, nor a signal to its group.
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
