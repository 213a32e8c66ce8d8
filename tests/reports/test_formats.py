import csv
import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

import flopsx
from flopsx.reports.table.selection import select
from flopsx.reports.table.view import View
from tests.result.samples import AWKWARD, FORMAT_1, awkwardly_named, retimed


@pytest.fixture(scope="module")
def profile():
    return flopsx.load(FORMAT_1)


def rows(profile, view):
    return select(profile, view)[0]


def written(profile, path):
    profile.save(path)
    return path.read_text()


@pytest.mark.parametrize("by", ["module", "class", "op", "shape"])
@pytest.mark.parametrize("depth", [None, 0])
def test_flat_views_sum_to_the_total(profile, by, depth):
    # A step has 640 MACs forward and 768 backward.
    assert sum(row.cost.macs for row in rows(profile, View(by, depth))) == 2 * (640 + 768)
    assert sum(row.cost.macs for row in rows(profile, View(by, phases=("forward",)))) == 2 * 640


def test_views_group_sort_and_filter(profile):
    def seen(**view):
        return [(row.name, row.detail, row.cost.macs) for row in rows(profile, View(**view))]

    assert seen(by="class", sort="macs")[0] == ("Linear", "×3", 2816)
    assert seen(by="shape", sort="macs", phases=("forward",))[:2] == [
        ("aten::mm", "[4×8] [8×16] float32", 1024),
        ("aten::mm", "[4×16] [16×2] float32", 256),
    ]
    assert [name for name, *_ in seen(name="s*d")] == ["Calls", "second"]
    assert [name for name, *_ in seen(by="module", name="LINEAR", sort="name")] == [
        *("first", "second", "spare")
    ]


def test_the_text_tree_is_sorted_and_filtered(profile):
    def labels(**view):
        lines = profile.report(min_share=0, **view).splitlines()
        return [line.split()[1] for line in lines if line[:1] in ("├", "└")]

    assert labels(name="spare") == ["spare"]
    slow_second = retimed(profile, lambda op: 9.0 if op.module == "second" else 1.0)
    assert labels() == ["first", "second", "spare"]
    profile = slow_second
    assert labels(sort="time") == ["second", "first", "spare"]


@pytest.mark.parametrize("suffix", ["txt", "html", "csv", "md", "speedscope.json"])
def test_every_report_says_what_its_numbers_rest_on(profile, suffix, tmp_path):
    mystery = profile.ops[0]._replace(name="mystery", accuracy="uncounted", macs=0, flops=0)
    profile = replace(profile, ops=(mystery, *profile.ops[1:4]), dropped_timings=7)
    text = " ".join(written(retimed(profile, lambda op: 1.0), tmp_path / f"p.{suffix}").split())
    assert "MACs plus all other arithmetic" in text
    assert "float32 100G FLOP/s" in text
    assert "25.0% of the time" in text[text.index("Not counted") :]
    assert "7 device timings dropped" in text


def test_csv_has_exact_numbers_and_no_formulas(tmp_path):
    text = written(awkwardly_named(), tmp_path / "p.csv")
    table = {row["name"]: row for row in csv.DictReader(text.splitlines())}
    assert table["'" + AWKWARD[0]]["macs"] == "512"
    assert table["'@SUM(A1)"]["macs"] == "2048"
    assert not any(
        cell.startswith(tuple("=+-@")) for row in table.values() for cell in row.values()
    )
    assert "\x1b" not in text


def test_markdown_keeps_names_as_text(tmp_path):
    tokens = MarkdownIt().enable("table").parse(written(awkwardly_named(), tmp_path / "p.md"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {name.replace("\x1b", "\\x1b") for name in AWKWARD} <= {each.content for each in inline}


@pytest.mark.parametrize("by", ["module", "class", "op", "shape"])
def test_the_terminal_gets_no_escape_codes(by):
    profile = retimed(awkwardly_named(), lambda op: 9.0 if op.module == AWKWARD[2] else 1.0)
    text = profile.report(by=by) + str(flopsx.diff(profile, flopsx.load(FORMAT_1)))
    assert "\x1b" not in text
    assert "[bold]\\x1b[2J" in text


def test_speedscope_stacks_follow_the_tree(profile, tmp_path):
    document = json.loads(written(profile, tmp_path / "p.speedscope.json"))
    names = [frame["name"] for frame in document["shared"]["frames"]]
    graphs = {graph["name"]: graph for graph in document["profiles"]}
    parameters = graphs["parameters"]
    stacks = [tuple(names[index] for index in stack) for stack in parameters["samples"]]
    assert dict(zip(stacks, parameters["weights"], strict=True)) == {
        ("Calls", "first (Linear)"): 128,
        ("Calls", "second (Linear)"): 32,
        ("Calls", "spare (Linear)"): 3,
    }
    assert graphs["FLOPs"]["endValue"] == profile.total.all_phases.flops
    assert graphs["time"]["endValue"] == pytest.approx(profile.total.all_phases.seconds)
