"""A job that never ends, or is killed, still leaves a profile."""

import signal
import time

import pytest

import flopsx
from flopsx.cli.main import main
from tests.jobs.programs import TRAINING, start

# It idles in native code, where Python runs no handler.
SERVER = f"""{TRAINING}
import ctypes
assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
work()
print("ready", flush=True)
library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
library.pthread_mutex_lock(mutex)
library.pthread_mutex_lock(mutex)
"""
ENDLESS = f"""{TRAINING}
import time
print("ready", flush=True)
while True:
    model(torch.ones(4, 8))
    time.sleep(0.01)
"""


def awaited(path, steps):
    deadline = time.monotonic() + 120
    while not path.exists() or flopsx.load(path).steps < steps:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return flopsx.load(path)


@pytest.mark.parametrize("program", [SERVER, ENDLESS], ids=["on a signal", "every so often"])
def test_the_files_are_written_while_the_program_runs(program, tmp_path):
    (tmp_path / "job.py").write_text(program)
    options = ["--save-every", "0.1"] * (program is ENDLESS)
    command = ["-m", "flopsx", "run", *options, "-o", "p.json", "job.py"]
    with start(tmp_path, *command, TMPDIR=str(tmp_path)) as job:
        assert "ready\n" in iter(job.stdout.readline, "")
        if program is SERVER:
            job.send_signal(signal.SIGUSR1)
        profile = awaited(tmp_path / "p.json", 3)
        if program is ENDLESS:
            profile = awaited(tmp_path / "p.json", profile.steps + 3)
        assert job.poll() is None
    assert profile[""].forward.macs == 512 * profile.steps == 128 * profile.samples
    assert profile.step_times.count == profile.steps


def test_saving_every_so_often_needs_a_file(capsys):
    assert main(["run", "--save-every", "5", __file__]) != 0
    assert "give one with -o" in capsys.readouterr().err
