"""Metrics that are declared in a copy of result/ reach every report, with no other change."""

import csv
import json
import shutil
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT
from tests.jobs.programs import python

DECLARED = """
        Metric("trial_bytes", "spilled", "bytes", "measured"),
        Metric("trial_seconds", "a long heading", "seconds", "measured"),
        Metric("trial_clock", "ticking", "seconds", "measured"),
"""
FIELDS = "".join(
    f"    trial_{name}: float | None = None\n" for name in ("bytes", "seconds", "clock")
)
PROGRAM = """
import flopsx
from flopsx.reports.formats import files
from flopsx.reports.table.view import View
from flopsx.result.cost import Cost, PhaseCosts, total_cost
from flopsx.result.op import Op

def node(name, ops, children=()):
    own = total_cost([Cost(), *(op.cost for op in ops if op.module == name)])
    whole = total_cost([own, *(child.forward for child in children)])
    costs = (whole, whole, Cost(), Cost())
    return flopsx.Node(*costs, name, "M", 1, 0, 0, 0, 0, PhaseCosts(own, own, *costs[2:]), children)

def profile(**metrics):
    blank = Op(*[None] * len(Op._fields))._replace(
        name="mm", phase="forward", device="cpu", accuracy="exact", calls=1, macs=4, flops=8,
        bytes=2, masked_macs=0, host_seconds=1.0,
    )
    ops = tuple(
        blank._replace(module=f"b{n}", **{key: each[n] for key, each in metrics.items()})
        for n in range(3)
    )
    model = node("", ops, tuple(node(op.module, ops) for op in ops))
    return flopsx.Profile(node("total", ops, (model,)), (), ops, (), 1, 9.0, 0)

having = profile(trial_bytes=[111, 777, 333], trial_seconds=[0.001, 0.002, 0.004])
clocked = profile(trial_clock=[7, 7, 7])
for name, each in {"has": having, "lacks": profile(), "clock": clocked}.items():
    for suffix in files.REPORTS.keys() - {".trace.json"}:
        each.save(name + suffix)
    for by in ("module", "class", "op", "shape"):
        files.write(each, f"{name}.{by}.txt", View(by))
    open(f"{name}.diff.txt", "w", encoding="utf-8").write(str(flopsx.diff(each, each)))
having.save("unfolded.html", fold=False)
files.write(having, "sorted.csv", View("module", sort="trial_bytes"))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    shutil.copytree(ROOT / "flopsx", folder / "flopsx", ignore=shutil.ignore_patterns("*.so"))
    for name, old, new in [
        ("metrics", "\n    )\n}", f"{DECLARED}    )\n}}"),
        ("metrics", "CLOCKS = (", 'CLOCKS = ("trial_clock", '),
        ("cost", "    @property", f"{FIELDS}    @property"),
        ("op", "    @property", f"{FIELDS}    @property"),
    ]:
        path = folder / "flopsx" / "result" / f"{name}.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
    run = python(folder, "-c", PROGRAM)
    assert run.returncode == 0, run.stderr
    return folder


def rows_named(name, path):
    return [line.split() for line in path.read_text().splitlines() if name in line]


def test_only_a_profile_that_has_it_shows_it(folder):
    for path in folder.glob("has.*"):
        words = ["trial_bytes", "trial_seconds"] if path.suffix == ".csv" else ["spilled", "a long"]
        lacking = path.with_name(path.name.replace("has", "lacks")).read_text()
        assert all(word in path.read_text() and word not in lacking for word in words), path.name


def test_text_fits_its_width_and_adds_it_up(folder):
    for path in folder.glob("*.txt"):
        assert max(map(len, path.read_text().splitlines())) <= 80
    assert rows_named("forward  ", folder / "has.txt")[0][-2:] == ["1.22k", "7.00ms"]
    folded = [cell for row in rows_named("b0..b2 ×3", folder / "has.txt") for cell in row]
    assert (folded.count("1.22k"), folded.count("7.00ms")) == (2, 2)
    assert rows_named("mm  ", folder / "has.op.txt")[0][-2:] == ["1.22k", "7.00ms"]


def test_it_sorts_and_follows_the_documented_columns(folder):
    table = list(csv.DictReader((folder / "sorted.csv").read_text().splitlines()))
    assert [row["trial_bytes"] for row in table] == ["1554", "666", "222", ""]  # of two phases
    assert list(table[0])[-3:] == ["notes", "trial_bytes", "trial_seconds"]


def test_it_has_a_flame_graph(folder):
    graphs = json.loads((folder / "has.speedscope.json").read_text())["profiles"]
    (graph,) = (each for each in graphs if each["name"] == "spilled")
    assert (graph["unit"], graph["weights"]) == ("bytes", [222, 1554, 666])


def test_a_truer_clock_names_the_time_and_is_shown_once(folder):
    header, forward = (rows_named(name, folder / "clock.txt")[0] for name in ("phase ", "forward "))
    assert (header.count("ticking"), header[3], forward[3]) == (1, "ticking", "21.0s")
    assert "trial_clock" in (folder / "clock.csv").read_text()


def test_the_page_draws_and_sorts_it(folder, show):
    page = show(SimpleNamespace(save=lambda path: shutil.copy(folder / "unfolded.html", path)))
    page.click("#sort-trial_bytes")
    assert page.locator("#rows .label").all_text_contents() == ["M", "b1", "b2", "b0"]
    cells = page.locator("#rows .row").first.get_by_role("cell")
    assert cells.all_text_contents()[-2:] == ["2.44k", "14.0ms"]
    assert cells.last.bounding_box()["y"] == cells.first.bounding_box()["y"]
    page.select_option("#size", "trial_bytes")
    assert page.locator("#flame > div").first.text_content().split() == ["all", "2.44k"]
