import csv
import shutil

import pytest

import flopsx
from flopsx.cli.main import main
from tests.helpers import run_python
from tests.result.samples import FORMAT_1, retimed, small

SAMPLE = str(FORMAT_1)


def test_report_and_diff_need_no_torch_and_no_unicode(tmp_path):
    outputs = [f"-o{tmp_path}/p.{suffix}" for suffix in ("html", "csv", "md", "speedscope.json")]
    run = run_python(
        f"""
        import sys
        sys.modules["torch"] = None
        from flopsx.cli.main import main
        assert main(["report", {SAMPLE!r}, "--peaks", "A100 40GB"]) == 0
        assert main(["report", {SAMPLE!r}, *{outputs!r}]) == 0
        assert main(["diff", {SAMPLE!r}, {SAMPLE!r}, "--fail-above", "0"]) == 0
        """,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert "\\u251c first" in run.stdout
    assert "listed for A100 40GB" in run.stdout
    assert len(list(tmp_path.iterdir())) == 4


def test_the_options_reach_the_report(tmp_path):
    options = ["--by", "module", "--sort", "macs", "--phase", "backward", "--filter", "Linear"]
    assert main(["report", SAMPLE, "-o", f"{tmp_path}/p.csv", *options]) == 0
    table = csv.DictReader((tmp_path / "p.csv").read_text().splitlines())
    expected = [("first", "1024"), ("second", "512"), ("spare", "0")]
    assert [(row["name"], row["macs"]) for row in table] == expected


def test_depth_hides_modules(capsys):
    main(["report", SAMPLE, "--depth", "0"])
    assert "3 small or deep modules hidden" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "missing.json"], "missing.json: No such file"),
        (["report", "cut.json"], "cut.json is truncated"),
        (["diff", "p.json", "."], "Is a directory"),
        (["report", "p.json", "-o", "out.pdf"], "must end in"),
        (["report", "p.json", "-o", "p.json"], "would be overwritten"),
        (["report", "p.json", "--peaks", "H900"], "no card is named"),
        (["run", "-o", "nowhere/p.json", "job.py"], "its folder does not exist"),
        (["run", "-o", "folder.json", "job.py"], "it is a folder"),
        (["run", "missing.py"], "missing.py: No such file"),
        (["run"], "needs a script"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE, "p.json")
    (tmp_path / "cut.json").write_bytes(FORMAT_1.read_bytes()[:-99])
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "job.py").write_text("print('ran')")
    assert main(arguments) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert printed.out == ""


@pytest.mark.parametrize(
    ("threshold", "status"),
    [("macs=24%", 1), ("macs=25%", 0), ("time=1", 0), ("24", 1), ("30%", 0)],
)
def test_diff_fails_above_a_threshold(threshold, status, tmp_path, capsys):
    paths = [f"{tmp_path}/{width}.json" for width in (16, 20)]
    for path, width in zip(paths, (16, 20), strict=True):
        retimed(small(width), lambda op: 1.0).save(path)
    assert main(["diff", *paths, "--fail-above", threshold]) == status
    assert ("macs per step is over the limit" in capsys.readouterr().err) == status
    assert main(["diff", *reversed(paths), "--fail-above", threshold]) == 0


def test_a_threshold_on_what_was_not_measured_does_not_pass(tmp_path, capsys):
    with flopsx.profile(detail="module") as profiler:
        pass
    profiler.result().save(tmp_path / "p.json")
    assert main(["diff", SAMPLE, f"{tmp_path}/p.json", "--fail-above", "flops=5"]) == 2
    assert "needs flops" in capsys.readouterr().err


def test_a_wrong_argument_is_shown_as_text(capsys):
    with pytest.raises(SystemExit):
        main(["report", SAMPLE, "\x1b[2J"])
    assert "unrecognized arguments: \\x1b[2J" in capsys.readouterr().err
