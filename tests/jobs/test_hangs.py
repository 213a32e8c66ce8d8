"""Hangs that are planted in gloo ranks under `flopsx run`."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

import flopsx
from tests.jobs.programs import TRAINING, start

PLANTED = Path(__file__).with_name("planted.py")
HOLD = next(n for n, line in enumerate(PLANTED.read_text().split("\n"), 1) if "of the hold" in line)
RUN = ["-m", "flopsx", "run", "--hang-after", "1", "-o", "p.json", "-o", "p.txt", "-o", "p.md"]
GONE_ON = "flopsx: the job is making progress again\n"


@contextlib.contextmanager
def planted(folder, ranks, *faults):
    with start(folder, *RUN, PLANTED, str(ranks), *faults, TMPDIR=str(folder)) as job:
        yield job


def next_hang(job, folder):
    """Returns the sentence and the saved hang, and checks that each report begins with it."""
    said = next(line for line in job.stderr if line.startswith("flopsx: "))
    assert said.startswith("flopsx: Hang: ")
    next(line for line in job.stderr if "p.md; the job is left running" in line)
    cause = said.removeprefix("flopsx: ")[:24]
    assert cause in (folder / "p.txt").read_text().partition("\n")[0]
    assert cause in (folder / "p.md").read_text().partition("\n")[0]
    assert job.poll() is None
    return said, flopsx.load(folder / "p.json").hang


def release(job, folder, fault):
    (folder / fault).touch()
    assert job.stderr.readline() == GONE_ON
    (folder / f"{fault}.over").touch()


def test_a_rank_that_never_arrives_is_named_with_its_place_until_it_goes_on(tmp_path):
    with planted(tmp_path, 4, "forward", "backward", "loader") as job:
        said, hang = next_hang(job, tmp_path)
        assert said.startswith("flopsx: Hang: rank 3 never arrived")
        assert "Ranks 0-1 wait in all_reduce of group 0. Rank 2 waits in other groups." in said
        assert (hang.rank, hang.module, hang.phase) == (3, "1", "forward")
        assert (hang.file, hang.line, hang.waiting_ranks) == (str(PLANTED), HOLD, (0, 1, 2))
        assert hang.seconds >= 1
        release(job, tmp_path, "forward")

        _, hang = next_hang(job, tmp_path)
        assert (hang.rank, hang.phase, hang.line) == (3, "backward", HOLD)
        release(job, tmp_path, "backward")

        said, hang = next_hang(job, tmp_path)
        assert said.startswith("flopsx: Hang: rank 3 is stuck in its data loader")
        assert (hang.module, hang.line) == (None, HOLD)
        release(job, tmp_path, "loader")
        assert job.wait() == 0
    profile = flopsx.load(tmp_path / "p.json")
    assert (profile.hang, profile.steps, profile.job.world_size) == (None, 12, 4)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            "mismatch",
            "ranks called different collectives of group 0: "
            "rank 1 called broadcast, but rank 0 called all_reduce.",
        ),
        ("death", "rank 1 died. Rank 0 waits in all_reduce of group 0."),
        ("lock", "rank 1 does not answer. Rank 0 waits in all_reduce of group 0."),
    ],
    ids=["mismatch", "death", "lock"],
)
def test_a_hang_that_lasts_is_still_in_the_files_when_the_job_is_ended(fault, cause, tmp_path):
    with planted(tmp_path, 2, fault) as job:
        said, hang = next_hang(job, tmp_path)
        assert said.startswith(f"flopsx: Hang: {cause}")
        assert (hang.rank, hang.waiting_ranks) == (1, (0,))
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait() == -signal.SIGTERM
    last = flopsx.load(tmp_path / "p.json").hang
    assert (last.cause, last.rank, last.waiting_ranks) == (hang.cause, 1, (0,))


def test_waiting_for_a_rank_that_saves_evaluates_or_compiles_is_no_hang(tmp_path):
    with planted(tmp_path, 2, "saving", "evaluation", "compiling") as job:
        assert "Hang" not in job.stderr.read()
        assert job.wait() == 0
    assert flopsx.load(tmp_path / "p.json").steps == 12


def test_the_time_of_a_save_does_not_count_toward_a_hang_that_follows_it(tmp_path):
    program = """
import time
class Checkpoint:
    def __reduce__(self):
        time.sleep(0.9)
        return list, ()
model(torch.ones(1, model.in_features)).sum().backward()
torch.save(Checkpoint(), "checkpoint")
time.sleep(60)
"""
    (tmp_path / "job.py").write_text(TRAINING + program)
    with start(tmp_path, *RUN, "job.py", TMPDIR=str(tmp_path)) as job:
        _, hang = next_hang(job, tmp_path)
    assert (hang.cause, hang.line) == ("running", TRAINING.count("\n") + 9)
    assert hang.seconds >= 1.4  # the save until the last look at it, and then the whole limit


def test_an_idle_server_is_no_hang_but_one_that_is_stuck_in_its_model_is(tmp_path):
    program = """
import time
work()
time.sleep(3)
model.register_forward_pre_hook(lambda *_: time.sleep(60))
work()
"""
    (tmp_path / "job.py").write_text(TRAINING + program)
    with start(tmp_path, *RUN, "job.py", TMPDIR=str(tmp_path)) as job:
        said, hang = next_hang(job, tmp_path)
    assert said.startswith("flopsx: Hang: the program is stuck")
    assert (hang.rank, hang.module, hang.line) == (None, "", TRAINING.count("\n") + 5)
