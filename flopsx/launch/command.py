"""Starts a command so that it runs as it would by itself, and passes signals on to it."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# These reach the launcher in the program's place. Those that stop a process stop both.
FORWARDED = frozenset(
    signal.Signals[f"SIG{name}"] for name in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM"]
)
_WITHOUT_AGENT = ("-E", "-I", "-S")
# The witness blocks the forwarded signals, and removes the job's folder when its input ends.
_WITNESS = "import os, sys; os.read(0, 1); import shutil; shutil.rmtree(sys.argv[1], True)"
_SENDER_SECONDS = 0.05  # in which a scheduler signals the other processes of a job


def arguments_for(program: Sequence[str], is_module: bool) -> list[str]:
    """A script, a folder or a zip file runs in this Python, with the flags that it was given."""
    own = sys.orig_argv[1 : sys.orig_argv.index("-m")] if "-m" in sys.orig_argv[:-1] else []
    is_own = sys.orig_argv[len(own) + 2 : len(own) + 3] == ["flopsx"]
    python = [sys.executable, *(each for each in own if is_own and each not in _WITHOUT_AGENT)]
    if is_module:
        return [*python, "-m", *program]
    target = Path(program[0])
    if (target / "__main__.py").is_file():
        return [*python, *program]
    if target.is_file():
        with target.open("rb") as file:
            head = file.readline(256)
        is_foreign = head.startswith((b"#!", b"\x7fELF")) and b"python" not in head
        if target.suffix == ".py" or not (is_foreign or target.suffix == ".sh"):
            return [*python, *program]
        if not (is_foreign and os.access(target, os.X_OK)):
            return [*(os.fsdecode(head[2:]).split() if is_foreign else ["sh"]), *program]
        return [os.path.join(os.curdir, target), *program[1:]]
    # A launcher such as torchrun lies beside this Python, even if its environment is not active.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if found := shutil.which(program[0], path=path):
        return [found, *program[1:]]
    raise FileNotFoundError(errno.ENOENT, "No such file or command", program[0])


class Command:
    """The launcher and the program share a process group, so a terminal signals both.

    A third process in that group, the witness, tells such a signal from one that only the launcher
    got. Call `close()` at the end, which also removes `folder`.
    """

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str], folder: str) -> None:
        self._folder = folder
        self.status: int | None = None
        self.is_terminated = False  # whether SIGTERM has come, for the launcher or for the group
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
        self._input, self._lifeline = os.pipe()
        self._witness = self._start_witness()
        try:
            self.pid = os.posix_spawn(
                shutil.which(arguments[0]) or arguments[0],
                list(arguments),
                os.environ | dict(variables),
                setsigmask=self._mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except BaseException:
            self.close()
            raise

    def _start_witness(self) -> int:
        arguments = [sys.executable, "-I", "-S", "-c", _WITNESS, self._folder]
        streams = [(os.POSIX_SPAWN_DUP2, self._input, 0), (os.POSIX_SPAWN_CLOSE, 1)]
        return os.posix_spawn(sys.executable, arguments, os.environ, file_actions=streams)

    def wait(self, seconds: float) -> Iterator[int]:
        """Wait for the program's end, at most so long. Yield the signals that it has not had."""
        arrival = signal.sigtimedwait({*FORWARDED, signal.SIGCHLD}, seconds)
        if arrival and arrival.si_signo != signal.SIGCHLD:
            self.is_terminated |= arrival.si_signo == signal.SIGTERM
            time.sleep(_SENDER_SECONDS)
            if _has(self._witness, "ShdPnd", arrival.si_signo):
                os.kill(self._witness, signal.SIGKILL)  # only a new one has no signal pending
                os.waitpid(self._witness, 0)
                self._witness = self._start_witness()
            else:
                yield arrival.si_signo
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self.status = os.waitstatus_to_exitcode(status)

    def handles(self, number: int) -> bool:
        return _has(self.pid, "SigCgt", number)

    def close(self) -> None:
        os.close(self._lifeline)
        os.close(self._input)
        os.waitpid(self._witness, 0)
        while signal.sigtimedwait(FORWARDED, 0):
            pass  # such as a second Ctrl-C, which came while the files were written
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def is_alive(pid: int) -> bool:
    return _field(pid, "State")[:1] not in ("", "Z", "X")


def exit_as(status: int) -> int:
    """Return the status, or die of the signal that ended the program."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the useful one
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _has(pid: int, signals: str, number: int) -> bool:
    return bool(int(_field(pid, signals) or "0", 16) >> (number - 1) & 1)


def _field(pid: int, name: str) -> str:
    try:
        text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return ""
    return text.partition(f"\n{name}:")[2].partition("\n")[0].strip()
