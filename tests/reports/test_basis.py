"""Tables show one step of one rank, and the first lines say where that step's time goes."""

import csv
import re
from dataclasses import replace

import pytest
import torch

import flopsx
from flopsx.analysis.breakdown import breakdown
from flopsx.cli.main import main
from flopsx.result.ranks import Collective, Job
from flopsx.result.steps import Excess, RunTimes, SlowStep, WarmUp
from tests.helpers import report_text
from tests.result.samples import retimed


@pytest.fixture(scope="module")
def profile():
    """Four steps of 0.5 s. Forward has 1,024 MACs and takes 0.1 s, and backward takes 0.2 s."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False))
    found = flopsx.measure(model, torch.ones(4, 16), backward=True, repeat=4)
    seconds = {"forward": 0.4, "backward": 0.8}
    timed = retimed(found, lambda op: seconds[op.phase] if op.macs else 0.0)
    return replace(timed, wall_seconds=2.0, step_times=None, run=None, warm_up=None)


def cells(profile, **options):
    text = profile.report(columns=["macs", "time"], phases=["forward"], **options)
    return re.search(r"^Sequential +(\S+) +(\S+)$", text, re.MULTILINE).groups()


def test_a_table_has_one_step_unless_totals_are_asked_for(profile):
    assert cells(profile) == ("1.02k", "100ms")
    assert cells(profile, per="total") == ("4.10k", "400ms")
    assert "The tables show one step (the mean of 4)." in report_text(profile)
    assert "The tables show the total of 4 steps." in profile.report(per="total")
    assert profile.rows()[0]["forward_macs"] == 4096
    with pytest.raises(ValueError, match="per must be one of"):
        profile.report(per="token")


def test_a_jobs_table_has_one_rank(profile):
    job = replace(profile, job=Job(2, (0, 1), (), (), ()))
    assert cells(job) == ("512", "50.0ms")
    assert "one step (the mean of 4) of one rank (the mean of 2)." in report_text(job)


def test_one_step_leaves_out_the_warm_up(profile):
    excesses = tuple(Excess("0", "forward", op, 0.2, 0.0) for op in (None, "aten::mm"))
    warmed = replace(profile, warm_up=WarmUp(SlowStep(0, 0.65), 0.2, excesses=excesses))
    assert (cells(warmed)[1], cells(warmed, per="total")[1]) == ("50.0ms", "400ms")


@pytest.mark.parametrize(
    ("suffix", "per", "macs"),
    [
        ("md", "", "2.05k"),
        ("tex", "", "2.05k"),
        ("txt", "total", "8.19k"),
        ("csv", "", "8192"),
        ("csv", "step", "2048"),
    ],
)
def test_each_format_has_its_basis(profile, suffix, per, macs, tmp_path):
    profile.save(saved := tmp_path / "p.json")
    options = ["--columns", "macs", "--by", "op", *(["--per", per] if per else [])]
    assert main(["report", str(saved), "-o", f"{tmp_path}/p.{suffix}", *options]) == 0
    lines = (tmp_path / f"p.{suffix}").read_text().splitlines()
    assert macs in next(line for line in lines if re.match(r"\W*aten\W+mm", line))


def test_profiles_side_by_side_follow_the_basis(profile, tmp_path):
    paths = [str(tmp_path / f"{name}.json") for name in "ab"]
    for path in paths:
        profile.save(path)
    for per, macs in (("step", "2048"), ("total", "8192")):
        assert main(["report", *paths, "--per", per, "-o", f"{tmp_path}/p.csv"]) == 0
        total = next(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
        assert total["macs (a)"] == macs


def test_a_steps_parts_add_up_to_it(profile):
    wait = Collective("all_reduce", "0", "backward", 2, 4, 1024, 0.2, None)
    job = replace(profile, collectives=(wait,), run=RunTimes(1.5, 0.5, 0, 0, 0, 0))
    expected = {"forward": 0.1, "backward": 0.15, "optimizer": 0, "communication": 0.05}
    assert breakdown(job) == pytest.approx(
        expected | {"waiting for data": 0.125, "other code": 0.075}
    )
    parts = "20% forward, 30% backward, 10% communication, 25% waiting for data, 15% other code"
    assert f"A mean step takes 500ms: {parts}." in report_text(job)
