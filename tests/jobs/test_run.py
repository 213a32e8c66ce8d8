"""`flopsx run`, each time beside what plain Python does with the same program."""

import signal
import textwrap

import pytest

import flopsx
from tests.jobs.programs import TRAINING, python

PLAIN = """
import pickle, sys, neighbour
class Thing: pass
pickle.dumps(Thing())
print(__name__, __file__, __package__, sys.argv, sys.path, "torch" in sys.modules)
raise KeyError("the end")
"""


def run(folder, ending, *options):
    (folder / "job.py").write_text(TRAINING + textwrap.dedent(ending))
    return python(folder, "-m", "flopsx", "run", "-o", "p.json", *options, "job.py")


@pytest.mark.parametrize("program", [["package/job.py"], ["-m", "package.job"], ["package"]])
def test_the_program_sees_what_it_would_under_python(program, tmp_path):
    program = list(program)
    (tmp_path / "package").mkdir()
    for name, text in {"job": PLAIN, "__main__": PLAIN, "neighbour": ""}.items():
        (tmp_path / "package" / f"{name}.py").write_text(text)
    if "-m" in program:
        (tmp_path / "neighbour.py").write_text("")
    program += ["--steps", "5", "-o", "--", "-h", "two words"]
    expected = python(tmp_path, *program)
    actual = python(tmp_path, "-m", "flopsx", "run", *program)
    assert "'two words'" in expected.stdout
    assert (actual.returncode, actual.stdout) == (1, expected.stdout)
    assert actual.stderr.startswith(f"{expected.stderr}flopsx: there is no profile: no process ran")


def test_the_report_follows_the_program_s_unchanged_output(tmp_path):
    ending = """
        import threading
        os.chdir("/")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        threading.Thread(target=lambda: (threading.main_thread().join(), work(5))).start()
    """
    actual = run(tmp_path, ending, "--skip", "1", "--every", "2", "--peaks", "fp32=1G")
    own_output, report = actual.stdout.split("flopsx: ", 1)
    assert (actual.returncode, own_output) == (0, python(tmp_path, "job.py").stdout)
    assert report.startswith("2 steps")
    assert "; MFU" in report
    assert flopsx.load(tmp_path / "p.json")[""].forward.macs == 2 * 512


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("model(torch.ones(3))", 1),
        ("sys.exit(7)", 7),
        ("os._exit(9)", 9),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_the_profile_is_saved_however_the_program_ends(ending, status, tmp_path):
    actual = run(tmp_path, f"work()\n{ending}\nprint('survived')")
    assert actual.returncode == status
    assert "survived" not in actual.stdout
    assert "The tables show one step" in actual.stdout
    assert flopsx.load(tmp_path / "p.json")[""].forward.macs == 3 * 512


def test_the_program_s_own_signal_handler_finds_the_default_in_place(tmp_path):
    ending = """
        def on_term(number, frame):
            print("before it:", previous.name, flush=True)
            signal.signal(number, previous)
            os.kill(os.getpid(), number)
        previous = signal.signal(signal.SIGTERM, on_term)
        work()
        signal.raise_signal(signal.SIGTERM)
    """
    actual = run(tmp_path, ending)
    assert actual.returncode == -signal.SIGTERM
    assert "before it: SIG_DFL" in actual.stdout
    assert flopsx.load(tmp_path / "p.json").steps == 3


def test_steps_saves_at_once_and_lets_the_program_go_on(tmp_path):
    ending = "work(5)\nwhile not os.path.exists('p.json'): pass"
    actual = run(tmp_path, ending, "--steps", "2", "-q")
    assert len(actual.stdout.splitlines()) == 5
    assert flopsx.load(tmp_path / "p.json").steps == 2


def test_a_profile_is_kept_when_its_folder_vanishes(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    actual = run(tmp_path, "work()\nos.rmdir('gone')", "-q", "-o", "gone/p.json")
    (spare,) = tmp_path.glob("flopsx-*.json")
    assert str(spare) in actual.stderr
    assert (actual.returncode, flopsx.load(spare).steps) == (0, 3)
    assert "totals" not in actual.stdout


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_after_an_abrupt_end_the_last_handover_is_written_and_said_to_be_one(number, tmp_path):
    ending = f"""
        import glob, resource, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        work()
        while not glob.glob(os.environ["FLOPSX_JOB"] + "/*.json"):
            time.sleep(0.1)
        time.sleep(0.3)
        work()
        os.kill(os.getpid(), {number})
    """
    actual = run(tmp_path, ending)
    profile = flopsx.load(tmp_path / "p.json")
    assert (actual.returncode, profile[""].forward.macs) == (-number, 3 * 512)
    assert "ended abruptly" in actual.stderr
    assert "ended abruptly" in profile.notes[0]
