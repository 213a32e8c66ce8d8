"""Signals under `flopsx run`."""

import os
import signal
import textwrap
import time

import pytest

import flopsx
from tests.jobs.programs import TRAINING, python, start

RUN = ["-m", "flopsx", "run", "-q", "-o", "p.json", "job.py"]
# Locking a mutex twice waits for good, and no signal interrupts it. PyDLL keeps the GIL meanwhile.
STUCK = """
import ctypes
library, mutex = ctypes.{}(None), ctypes.create_string_buffer(256)
library.pthread_mutex_lock(mutex)
print("stuck", flush=True)
library.pthread_mutex_lock(mutex)
"""


def status_after(number, folder, program):
    (folder / "job.py").write_text(program)
    with start(folder, *RUN) as job:
        assert "stuck\n" in iter(job.stdout.readline, "")
        time.sleep(0.3)
        job.send_signal(number)
        return job.wait(60)


@pytest.mark.parametrize(
    ("number", "before"),
    [
        (signal.SIGTERM, ""),
        (
            signal.SIGHUP,
            "import asyncio; asyncio.new_event_loop().add_signal_handler(signal.SIGUSR1, print)",
        ),
    ],
)
def test_a_program_in_native_code_dies_with_its_profile_saved(number, before, tmp_path):
    program = f"{TRAINING}work()\n{before}{STUCK.format('CDLL')}"
    assert status_after(number, tmp_path, program) == -number
    assert flopsx.load(tmp_path / "p.json")[""].forward.macs == 3 * 512


def test_native_code_that_holds_the_gil_is_ended_too(tmp_path):
    program = f"{TRAINING}work(){STUCK.format('PyDLL')}"
    assert status_after(signal.SIGTERM, tmp_path, program) == -signal.SIGTERM


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the launcher", "the whole group"])
def test_a_signal_reaches_the_program_once_whoever_gets_it(send, tmp_path):
    program = """
        import signal, time
        arrivals = []
        signal.signal(signal.SIGINT, lambda *_: arrivals.append(1))
        print("ready", flush=True)
        while not arrivals:
            time.sleep(0.01)
        time.sleep(0.5)
        raise SystemExit(len(arrivals))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    with start(tmp_path, *RUN) as job:
        job.stdout.readline()
        send(job.pid, signal.SIGINT)
        assert job.wait() == 1


def test_a_program_that_blocks_sigterm_is_never_killed(tmp_path):
    program = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
work()
print("stuck", flush=True)
sys.exit(signal.sigwait([signal.SIGTERM]))
"""
    assert status_after(signal.SIGTERM, tmp_path, TRAINING + program) == signal.SIGTERM


def test_the_program_s_handlers_wakeups_and_children_are_its_own(tmp_path):
    program = """
        import asyncio, os, signal, socket, threading, time

        reader, writer = socket.socketpair()
        writer.setblocking(False)
        print(signal.set_wakeup_fd(writer.fileno()), threading.active_count())
        signal.signal(signal.SIGHUP, lambda number, _: signal.signal(number, signal.SIG_DFL))
        signal.raise_signal(signal.SIGHUP)
        print(reader.recv(9), signal.set_wakeup_fd(-1) == writer.fileno())

        async def serve():
            asked = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
            os.kill(os.getpid(), signal.SIGTERM)
            await asked.wait()
        asyncio.run(serve())

        for _ in range(20):
            if not (child := os.fork()):
                time.sleep(60)
            os.kill(child, signal.SIGTERM)
            print(os.wait()[1])
        try:
            os.wait()
        except ChildProcessError:
            print("no more children")
        time.sleep(1)
        print(signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    actual = python(tmp_path, *RUN)
    assert (actual.returncode, actual.stdout) == (0, python(tmp_path, "job.py").stdout)
    assert "no more children" in actual.stdout
