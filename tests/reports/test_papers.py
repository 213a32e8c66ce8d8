"""Chosen columns, LaTeX, and several profiles side by side."""

import csv
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import flopsx
from flopsx.cli.main import main
from tests.helpers import batch, linear, observe
from tests.result.samples import AWKWARD, FORMAT_1

NAMES = [*AWKWARD, r"\input{x}", "50%_a&b#c$d", "^^M~{", "*star", "a--b<c>", "é層", "`'"]


def stack(blocks, steps):
    """A block has 64 parameters and 256 MACs a step, and the head 16 and 64."""
    layers = nn.Sequential(*(linear(8, 8) for _ in range(blocks)))
    model = nn.Sequential()
    model.layers, model.head = layers, linear(8, 2)
    return flopsx.measure(model, batch(), repeat=steps)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stack(2, steps=3).save("small.json")
    stack(5, steps=1).save("large.json")
    return tmp_path


def report(arguments, output):
    assert main(["report", *arguments.split(), "-o", output]) == 0
    with open(output, encoding="utf-8") as file:
        return file.read()


def cells(text, start):
    (line,) = (line for line in text.splitlines() if line.lstrip("│├└| ").startswith(start))
    return [cell for cell in re.split(r" *[|&] *|  +| \\\\", line.lstrip("│├└ ")) if cell]


def test_columns_come_in_the_order_given_in_every_format(folder):
    options = "large.json --columns macs,shape,params"
    for suffix in ("txt", "md"):
        text = report(options, f"t.{suffix}").replace("\\", "")
        assert cells(text, "head")[1:] == ["64", "[4×2]", "16"]
    assert r"head & 64 & [4$\times$2] & 16 \\" in report(options, "t.tex")
    table = list(csv.reader(report(options, "t.csv").splitlines()))
    assert table[0] == ["name", "macs", "output_shapes", "params"]
    assert ["head", "64", "[4×2]", "16"] in table


def test_columns_may_be_typed_as_their_headings(tmp_path):
    profile = stack(1, 1)
    plain = profile.report(columns=["output_shapes", "macs", "bytes"])
    assert profile.report(columns="name, Output shapes,MACs ,traffic,macs,") == plain
    profile.save(tmp_path / "t.txt", columns=("output", "macs", "traffic"))
    assert (tmp_path / "t.txt").read_text("utf-8") == plain + "\n"


@pytest.mark.parametrize(
    ("columns", "message"),
    [("macs,flaps", "no column is named 'flaps': choose from"), ([], "no columns"), (3, "names")],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        flopsx.load(FORMAT_1).report(columns=columns)


def test_a_column_without_figures_is_left_out_with_a_word():
    text = flopsx.load(FORMAT_1).report(columns="shape,params,memory")
    assert cells(text, "module") == ["module", "params"]
    assert "no row has a figure: output, memory." in text


def test_blocks_with_different_outputs_claim_no_shape():
    model = nn.Sequential(*(nn.AvgPool1d(2) for _ in range(3)))
    text = flopsx.measure(model, batch()).report(columns="shape", min_share=0)
    assert cells(text, "0..2")[1:] == ["various"]


def test_trainable_parameters_of_a_row_without_its_children():
    model = nn.Sequential(linear(8, 4).requires_grad_(False), linear(4, 2))
    text = flopsx.measure(model, batch()).report(by="module", columns="trainable", min_share=0)
    assert [cells(text, name)[-1] for name in ("Sequential  ", "0 ", "1 ")] == ["0", "0", "8"]


def test_latex_says_in_the_table_which_steps_it_shows(folder):
    assert "module, in one step (the mean of 3) & " in report("small.json", "t.tex")
    assert "\nmodule & " in report("large.json", "t.tex")


@pytest.fixture
def awkward(tmp_path):
    model = nn.ModuleDict({name: linear() for name in NAMES})
    observe(lambda: [part(batch()) for part in model.values()], model).save(tmp_path / "a_%.json")
    return str(tmp_path / "a_%.json")


def test_names_stay_text_in_latex(awkward, tmp_path):
    text = report(f"{awkward} --by module --columns macs --all", str(tmp_path / "t.tex"))
    assert r"\textbackslash{}input\{x\} & 512 \\" in text
    assert r"50\%\_a\&b\#c\$d & 512 \\" in text
    assert "\n{}*star & " in text
    assert "\n{}[bold]" in text
    assert "\x1b" not in text
    assert "^^" not in text.partition(r"\begin")[2]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_without_packages(awkward, tmp_path):
    views = ["", "--by module --columns shape,class,rate", "--by shape", "--filter nothing"]
    views += [f"{FORMAT_1}", f"{FORMAT_1} --depth 0"]
    for number, view in enumerate(views):
        report(f"{awkward} {view} --all", str(tmp_path / f"t{number}.tex"))
    tables = "\n\n".join(rf"\input{{t{number}}}" for number in range(len(views)))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False, timeout=120)
    assert run.returncode == 0, run.stdout[-2000:]


def test_profiles_stand_side_by_side_per_step_with_their_blocks_folded(folder):
    options = "small.json large.json --columns params,macs"
    for suffix in ("txt", "md", "tex"):
        text = report(options, f"t.{suffix}")
        assert cells(text, "total")[1:] == ["144", "336", "576", "1.34k"]
    assert cells(report(options, "t.txt"), "* ×2/5")[1:] == ["128", "320", "512", "1.28k"]
    flat = report(f"{options} --by module", "t.txt")
    assert cells(flat, "layers.* ×2/5")[1:] == ["128", "320", "512", "1.28k"]
    assert cells(report(f"{options} --by op", "t.txt"), "aten::mm")[1:] == ["576", "1.34k"]
    assert cells(report("small.json large.json --by op", "t.txt"), "total")[1:3] == ["3", "6"]
    assert cells(report(f"{options} --by class", "t.txt"), "Linear")[1:3] == ["144", "336"]


def test_side_by_side_csv_has_every_row_and_exact_numbers(folder):
    text = report("small.json large.json --columns macs", "t.csv")
    table = {row.pop("name"): row for row in csv.DictReader(text.splitlines())}
    assert list(table["total"])[:2] == ["macs (small)", "macs (large)"]
    assert list(table["total"].values())[:2] == ["576", "1344"]
    assert list(table["layers.4"].values())[:2] == ["", "256"]
    assert list(table).index("layers.4") < list(table).index("head")


def test_depth_0_has_a_row_for_each_profile(folder):
    text = report("small.json large.json --depth 0 --columns params,macs,shape", "t.md")
    assert "| small | 144 | 576 | \\[4×2\\] |\n| large | 336 | 1.34k | \\[4×2\\] |" in text


def test_files_of_one_name_are_told_apart_and_long_names_keep_one_table(folder):
    for name in ("a-long-run-with-bfloat16", "a-long-run-with-float32"):
        (folder / name).mkdir()
        shutil.copy("small.json", folder / name / "p.json")
    text = report("a-long-run-with-bfloat16/p.json a-long-run-with-float32/p.json", "t.txt")
    assert "#1 is a-long-run-with-bfloat16, #2 is a-long-run-with-float32." in text
    assert len(cells(text, "total")) == 7
    assert "macs (small#2)" in report("small.json small.json", "t.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("small.json large.json -o t.md -o t.html", "must end in .csv, .md, .tex, .txt"),
        ("small.json gone.json -o t.md", "gone.json: No such file"),
        ("small.json " * 65, "room for 64 profiles"),
        ("small.json --columns flaps -o t.md", "no column is named 'flaps'"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(arguments, message, folder, capsys):
    assert main(["report", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "t.md").exists()


def test_predicted_times_stand_in_for_times():
    with torch.device("meta"):
        model = nn.Sequential(linear(512, 512), linear(512, 8192))
    profile = flopsx.measure(model, input_shape=(4096, 512)).with_peaks("H100 SXM")
    text = profile.report(by="module", sort="time")
    assert "predicted" in cells(text, "module")
    assert text.index("\n1 (Linear)") < text.index("\n0 (Linear)")
