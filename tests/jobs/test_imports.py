"""Under `flopsx run`, the program's imports and flopsx's do not meet."""

import pytest

import flopsx
from tests.jobs.programs import python

OUTPUTS = [f"-op.{suffix}" for suffix in ("json", "html", "csv", "md", "speedscope.json")]
# Those that torch can do without.
NAMES = ["html", "statistics", "fractions", "colorsys", "csv", "rich", "msgspec", "hjson", "wrapt"]
WORK = "torch.nn.Linear(8, 16, bias=False)(torch.ones(4, 8))"


def own_modules(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text(f"print('loading {name}')\nOWN = True\n")


def assert_runs_as_under_python(folder, script):
    expected = python(folder, script)
    actual = python(folder, "-m", "flopsx", "run", *OUTPUTS, script)
    assert (expected.returncode, actual.returncode) == (0, 0), expected.stderr + actual.stderr
    own_output, _, report = actual.stdout.partition("flopsx: 1 step")
    assert own_output == expected.stdout
    assert report, actual.stderr
    assert len(list(folder.glob("p.*"))) == len(OUTPUTS)
    assert flopsx.load(folder / "p.json")[""].forward.macs == 512


@pytest.mark.parametrize("place", ["src", "."])
def test_the_script_s_modules_may_have_the_names_of_libraries(place, tmp_path):
    own_modules(tmp_path / place, NAMES)
    (tmp_path / place / "job.py").write_text(
        f"import {', '.join(NAMES[::2])}, torch, {', '.join(NAMES[1::2])}\n"
        f"{WORK}\nimport {', '.join(NAMES)}\nprint({', '.join(f'{n}.OWN' for n in NAMES)})\n"
    )
    assert_runs_as_under_python(tmp_path, f"{place}/job.py")


def test_so_may_those_on_a_path_that_the_script_adds(tmp_path):
    own_modules(tmp_path / "lib", ["html", "statistics", "msgspec"])
    (tmp_path / "job.py").write_text(
        f"import sys, torch\nsys.path.insert(0, 'lib')\nimport html, statistics, msgspec\n{WORK}"
    )
    assert_runs_as_under_python(tmp_path, "job.py")


def test_the_path_may_hold_an_entry_that_is_no_string(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import pathlib, sys, torch\nsys.path.append(pathlib.Path('lib'))\n{WORK}"
    )
    assert_runs_as_under_python(tmp_path, "job.py")


def test_a_failure_to_load_flopsx_is_named_and_the_program_goes_on(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import sys, torch\nsys.modules['flopsx.capture.native'] = None\n{WORK}\nprint('done')"
    )
    run = python(tmp_path, "-m", "flopsx", "run", "job.py")
    assert (run.returncode, run.stdout) == (0, "done\n")
    assert "runs without profiling: import of flopsx.capture.native halted" in run.stderr


def test_libraries_that_flopsx_has_loaded_work_as_ever(tmp_path):
    (tmp_path / "job.py").write_text(
        "import html.parser, importlib, importlib.util, json.decoder, pathlib, pickle, signal\n"
        "print(json.decoder.JSONDecodeError is json.JSONDecodeError, json.__spec__.origin)\n"
        "print(pickle.loads(pickle.dumps([pathlib.Path('a'), signal.SIGINT])))\n"
        "print(importlib.reload(html).escape('<'), importlib.util.find_spec('csv').origin)\n"
    )
    actual = python(tmp_path, "-m", "flopsx", "run", "job.py")
    assert (actual.returncode, actual.stdout) == (0, python(tmp_path, "job.py").stdout)
    (tmp_path / "data").write_text("[1]")
    for module in (["json.tool", "data"], ["base64", "data"]):
        expected = python(tmp_path, "-m", *module).stdout
        assert python(tmp_path, "-m", "flopsx", "run", "-m", *module).stdout == expected != ""


@pytest.mark.parametrize(
    "imports",
    [
        "from flopsx import region",
        "import flopsx.deepspeed",
        "import threading\n"
        "thread = threading.Thread(target=__import__, args=['inner'])\n"
        "thread.start(); thread.join()",
        "import flopsx, threading\nthreading.Timer(0.1, lambda: flopsx.region).start()",
    ],
)
def test_any_order_of_imports_gives_a_profile(imports, tmp_path):
    (tmp_path / "inner.py").write_text("import torch.nn.functional")
    (tmp_path / "job.py").write_text(
        f"{imports}\nimport flopsx, torch\nwith flopsx.region('part'): {WORK}"
    )
    actual = python(tmp_path, "-m", "flopsx", "run", "-q", "-o", "p.json", "job.py")
    assert actual.stderr == f"flopsx: wrote {tmp_path / 'p.json'}\n"
    assert flopsx.load(tmp_path / "p.json")[""].forward.macs == 512
