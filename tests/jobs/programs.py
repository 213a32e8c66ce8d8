"""Programs for `flopsx run`, and ways to start them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from tests.helpers import ROOT

TRAINING = """
import os, signal, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 16, bias=False)
def work(steps=3):
    for _ in range(steps):
        print(model(torch.randn(4, 8)).sum().item(), flush=True)
"""


@contextlib.contextmanager
def start(folder, *arguments, **variables):
    """The program gets a process group of its own, which is killed at the end."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_default_signals,
        start_new_session=True,
    ) as process:
        watchdog = threading.Timer(300, _kill_group, [process.pid])
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            _kill_group(process.pid)


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def python(folder, *arguments, **variables):
    with start(folder, *arguments, **variables) as process:
        output, errors = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def _default_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
